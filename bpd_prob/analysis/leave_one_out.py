"""Leave-one-out predictive densities from one fit, by Pareto-smoothed importance sampling."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bpd_prob.analysis.findings import Findings
from bpd_prob.estimators.base import fitted

FEWEST_DRAWS = 100


def loo(model: Any, *, draws: int = 1000, max_rows: int | None = None) -> Findings:
    """log p(y_i | the other labels) for each training example, or for a fixed `max_rows` of them.

        p(y_i | y_−i) ≈ Σ_s w_s p(y_i | θ_s),    w_s ∝ 1 / p(y_i | θ_s), smoothed in the tail

    An estimate is unreliable where `pareto_k` exceeds `attrs["good_k"]`. Only the program's
    parameters forget the label: `attrs["given"]` names what was learned from it beforehand.
    """
    fit = fitted(model)
    parameters, training = fit.posterior.thinned(draws), fit.training_data("LOO")
    if (count := len(next(iter(parameters.values())))) < FEWEST_DRAWS:
        raise ValueError(
            f"LOO reweights posterior draws and needs at least {FEWEST_DRAWS}, but has {count}: "
            "use model.refit('laplace'), or cross_predict"
        )
    at = np.sort(np.random.default_rng(0).permutation(len(training.index))[:max_rows])
    y = training.rows["y"][at]
    log_density, k = _psis(
        np.concatenate([each.log_prob(y) for each in fit.likelihoods(parameters, "LOO", at)])
    )
    log_density -= np.sum(np.log(model.labels_.scale))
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
    if model.fitted_.has_first_stage:
        return "first stage, label prior"
    options = model.get_params(deep=False)
    unset = {name for name, value in options.items() if value is None}
    closed_form = model.posterior_.diagnostics.engine == "closed form"
    learned = {
        "kernel": options.get("learn")
        or ("length_scale" in unset and isinstance(model.kernel, str)),
        "shrinkage": unset & {"eta", "within_scale"},
        "noise and weight scale": "penalty" in options
        or (closed_form and unset & {"noise", "weight_scale"}),
        "label prior": "label_prior" in model.fitted_.constants,
    }
    return ", ".join(name for name, chosen in learned.items() if chosen) or "the labels' units"


def _psis(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [draws, rows]. A row that every draw fits alike needs no weights, and has no tail."""
    from arviz_stats.base import array_stats

    log_density, k = log_likelihood[0].copy(), np.zeros(log_likelihood.shape[1])
    varies = np.ptp(log_likelihood, axis=0) > 1e-9
    if varies.any():
        rows = log_likelihood.T[varies]
        log_weights, k[varies] = array_stats.psislw(rows)
        log_density[varies] = special.logsumexp(log_weights + rows, axis=1)
    return log_density, k
