"""Prior and posterior predictive checks: do simulated labels look like the real ones?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpd_inference import sample_prior
from bpd_models.backend import Parameters
from bpd_prob.analysis.findings import Findings
from bpd_prob.estimators.base import as_seed, fitted
from bpd_prob.estimators.fitted import FittedModel

# The least p-value that 200 replicates can give is just under this.
_SURPRISING = 0.01
_PURPOSE = "a predictive check"


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """The training labels [n], `replicated` sets of them [draws, n], and a `table` of statistics.

    The table has each statistic's `observed` value, its `median` and central 90% over the
    replicates, and a two-sided `p_value`.
    """

    observed: np.ndarray
    replicated: np.ndarray
    table: Findings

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
    rng, labels = np.random.default_rng(seed), fit.labels
    simulated = [likelihood.sample(rng) for likelihood in fit.likelihoods(parameters, _PURPOSE)]
    sets = labels.shift + labels.scale * np.concatenate(
        [fit.training_data(_PURPOSE).rows["y"][None], *simulated]
    )
    statistics = _statistics(sets)
    if sets.ndim == 3:
        names = enumerate(labels.names or [f"y{d}" for d in range(sets.shape[2])])
        statistics = {f"{y} {k}": v[:, d] for d, y in names for k, v in statistics.items()}
    table = pd.DataFrame(
        [_row(v[0], v[1:]) for v in statistics.values()], pd.Index(statistics, name="statistic")
    )
    odd = table.index[table["p_value"] <= _SURPRISING]
    verdict = (
        f"The {source} hardly ever gives labels with the observed {', '.join(odd)}."
        if len(odd)
        else f"The observed labels look like those that the {source} gives."
    )
    notes = ["These are the training labels, with isolated ones clipped as in the fit.", verdict]
    return PredictiveCheck(sets[0], sets[1:], Findings.of(table, notes, verdict=verdict))


def _statistics(sets: np.ndarray) -> dict[str, np.ndarray]:
    """Of each set of labels [sets, n, ...]."""
    mean, sd = sets.mean(axis=1, keepdims=True), sets.std(axis=1, keepdims=True)
    z = (sets - mean) / np.where(sd > 0, sd, 1.0)
    quantiles = np.quantile(sets, [0, 0.1, 0.5, 0.9, 1], axis=1)
    return {
        "mean": mean[:, 0],
        "sd": sd[:, 0],
        "skewness": np.mean(z * z * z, axis=1),
        **dict(
            zip(
                ("minimum", "10% quantile", "median", "90% quantile", "maximum"),
                quantiles,
                strict=True,
            )
        ),
    }


def _row(observed: float, replicated: np.ndarray) -> dict[str, float]:
    lower, median, upper = np.quantile(replicated, [0.05, 0.5, 0.95])
    rarer = min(np.sum(replicated <= observed), np.sum(replicated >= observed))
    p_value = min(1.0, 2 * (rarer + 1) / (len(replicated) + 1))
    return {
        "observed": observed,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p_value": p_value,
    }
