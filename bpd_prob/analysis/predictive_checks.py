"""Prior and posterior predictive checks: do simulated labels look like the real ones?"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bpd_inference import sample_prior
from bpd_models.backend import Parameters
from bpd_prob.data import counted
from bpd_prob.estimators.arviz import fit_weights, label_names, replicates
from bpd_prob.estimators.base import as_seed, fitted
from bpd_prob.estimators.fitted import FittedModel
from bpd_prob.summary import Findings

# The least p-value that 200 replicates can give is just under this.
_SURPRISING = 0.01
# A value that this share of the labels has, such as zero, gets a statistic of its own.
_COMMON = 0.1
_MOST_CORRELATED = 6
_PURPOSE = "a predictive check"


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """The training labels [n], `replicated` sets of them [draws, n], and a `table` of statistics.

    The table has each statistic's `observed` value, its `median` and central 90% over the
    replicates, and a two-sided `p_value`. Labels count by the `weights` [n] they had in the fit.
    """

    observed: np.ndarray
    replicated: np.ndarray
    table: Findings
    weights: np.ndarray

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def prior_predictive(model: Any, draws: int = 200, random_state: Any = 0) -> PredictiveCheck:
    """Labels for the training inputs from parameters drawn from their priors.

    The model must be fitted, because its landmarks, units and label prior come from the data.
    """
    fit = fitted(model)
    seed = as_seed(random_state)
    parameters = sample_prior(model.program, fit.problem(_PURPOSE).data, _count(draws), seed)
    return _check(fit, parameters, seed, "prior")


def posterior_predictive(model: Any, draws: int = 200, random_state: Any = 0) -> PredictiveCheck:
    """Labels for the training inputs from the posterior. A point estimate is used repeatedly."""
    fit = fitted(model)
    thinned = fit.posterior.thinned(_count(draws))
    parameters = {name: values[np.arange(draws) % len(values)] for name, values in thinned.items()}
    return _check(fit, parameters, as_seed(random_state), "posterior")


def _count(draws: int) -> int:
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}")
    return draws


def _check(fit: FittedModel, parameters: Parameters, seed: int, source: str) -> PredictiveCheck:
    fit.training_data(_PURPOSE).require_exact(_PURPOSE)
    sets = replicates(fit, parameters, _PURPOSE, seed)
    weights = fit_weights(fit.training_data(_PURPOSE))
    used, shares = sets[:, weights > 0], weights[weights > 0] / weights.sum()
    if sets.ndim == 2:
        statistics = _statistics(used, shares)
    else:
        statistics = _vector_statistics(used, shares, label_names(fit))
    table = pd.DataFrame(
        [_row(v[0], v[1:]) for v in statistics.values()], pd.Index(statistics, name="statistic")
    )
    odd = table.index[table["p_value"] <= _SURPRISING]
    verdict = (
        f"The {source} hardly ever gives labels with the observed {', '.join(odd)}."
        if len(odd)
        else f"The observed labels look like those that the {source} gives."
    )
    unused = len(weights) - len(shares)
    notes = [f"The statistics leave out {counted(unused, 'label')} of no weight in the fit."]
    findings = Findings.of(table, notes * bool(unused) + [verdict], verdict=verdict)
    return PredictiveCheck(sets[0], sets[1:], findings, weights)


def _statistics(sets: np.ndarray, shares: np.ndarray) -> dict[str, np.ndarray]:
    """Of each set of labels [sets, n], of which the first is the observed one."""
    values, codes = np.unique(sets[0], return_inverse=True)
    masses = np.bincount(codes, shares) * (np.bincount(codes) > 1)
    common = values[masses >= max(masses.max(), _COMMON)][:1]
    statistics = {f"share of {v:.6g}": np.isclose(sets, v, 1e-9, 0) @ shares for v in common}
    mean, sd, z = _moments(sets, shares)
    names = "minimum", "10% quantile", "median", "90% quantile", "maximum"
    quantiles = np.quantile(sets, [0.1, 0.5, 0.9], axis=1, weights=shares, method="inverted_cdf")
    ordered = dict(zip(names, (sets.min(axis=1), *quantiles, sets.max(axis=1)), strict=True))
    return {"mean": mean, "sd": sd, "skewness": z * z * z @ shares} | ordered | statistics


def _vector_statistics(
    sets: np.ndarray, shares: np.ndarray, names: list[str]
) -> dict[str, np.ndarray]:
    """Each label's statistics, and the correlations among the first few, from [sets, n, D]."""
    statistics = {
        f"{name} {statistic}": values
        for d, name in enumerate(names)
        for statistic, values in _statistics(sets[..., d], shares).items()
    }
    z = {name: _moments(sets[..., d], shares)[2] for d, name in enumerate(names[:_MOST_CORRELATED])}
    pairs = combinations(z, 2)
    return statistics | {f"correlation of {a} and {b}": z[a] * z[b] @ shares for a, b in pairs}


def _moments(sets: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each set's mean and standard deviation, and its standardised labels."""
    mean = sets @ shares
    centred = np.where(np.ptp(sets, axis=1, keepdims=True) > 0, sets - mean[:, None], 0.0)
    sd = np.sqrt(centred**2 @ shares)
    return mean, sd, centred / np.where(sd > 0, sd, 1.0)[:, None]


def _row(observed: float, replicated: np.ndarray) -> dict[str, float]:
    lower, median, upper = np.quantile(replicated, [0.05, 0.5, 0.95])
    # Statistics of whole numbers tie, and a tie counts for both sides whatever the rounding.
    tied = np.isclose(replicated, observed, 1e-12, 0)
    rarer = min(np.sum(tied | (replicated < observed)), np.sum(tied | (replicated > observed)))
    return {
        "observed": observed,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p_value": min(1.0, 2 * (rarer + 1) / (len(replicated) + 1)),
    }
