"""Leave-one-out predictive densities from one fit, by Pareto-smoothed importance sampling."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bpd_prob.estimators.arviz import POINT_ESTIMATE, fit_weights, log_likelihood
from bpd_prob.estimators.base import TableModel, fitted
from bpd_prob.summary import Findings

FEWEST_DRAWS = 100


def loo(model: Any, *, draws: int = 1000, max_rows: int | None = None) -> Findings:
    """log p(y_i | the other labels) for each training example, or for a fixed `max_rows` of them.

        p(y_i | y_−i) ≈ Σ_s w_s p(y_i | θ_s),    w_s ∝ p(y_i | θ_s)^−weight_i, smoothed in the tail

    p is the program's likelihood: a probability at an atom, and otherwise a density.
    An estimate is unreliable where `pareto_k` exceeds `attrs["good_k"]`. Only the program's
    parameters forget the label: `attrs["given"]` names what was learned from it beforehand.
    """
    fit = fitted(model)
    if fit.n_draws == 1:
        raise ValueError(POINT_ESTIMATE)
    parameters, training = fit.posterior.thinned(draws), fit.training_data("LOO")
    if (count := len(next(iter(parameters.values())))) < FEWEST_DRAWS:
        raise ValueError(
            f"LOO reweights posterior draws and needs at least {FEWEST_DRAWS}, but has {count}: "
            "ask for more draws, or use cross_predict"
        )
    at = np.sort(np.random.default_rng(0).permutation(len(training.index))[:max_rows])
    weights = fit_weights(training)[at]
    log_density, k = _psis(log_likelihood(fit, parameters, "LOO", at), weights)
    good, given = min(1 - 1 / np.log10(count), 0.7), learned_beforehand(model)
    notes = [
        f"LOO is conditional on what was learned from all the labels: {given}.",
        f"LOO NLL is {-log_density.mean():.4g}. Pareto k is above {good:.2f}, and the estimate "
        f"unreliable, for {np.sum(k > good):,} of {len(k):,} examples.",
    ]
    table = pd.DataFrame({"log_density": log_density, "pareto_k": k}, training.index[at])
    return Findings.of(table, notes, good_k=good, given=given)


def learned_beforehand(model: Any) -> str:
    """What the program holds fixed although it was chosen with the training labels in view."""
    if stated := model.fitted_.learned_beforehand:
        return stated
    options = model.get_params(deep=False)
    unset = {name for name, value in options.items() if value is None}
    learned = {
        "kernel": options.get("learn")
        or ("length_scale" in unset and isinstance(model.kernel, str)),
        "shrinkage": unset & {"eta", "within_scale"},
        "noise and weight scale": "penalty" in options,
        "label prior": isinstance(model, TableModel),
    }
    return ", ".join(name for name, chosen in learned.items() if chosen) or "the labels' units"


def _psis(logs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From log likelihoods [draws, rows], and the weights that the rows had in the fit."""
    from arviz_stats.base import array_stats

    contributions = weights * np.where(weights > 0, logs, 0.0)
    log_weights, k = np.full(logs.T.shape, -np.log(len(logs))), np.zeros(len(weights))
    # A row that adds the same to every draw's density needs no reweighting, and has no tail.
    if (varies := np.ptp(contributions, axis=0) > 1e-9).any():
        log_weights[varies], k[varies] = array_stats.psislw(contributions.T[varies])
    return special.logsumexp(log_weights + logs.T, axis=1), k
