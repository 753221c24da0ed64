"""A fit for ArviZ, and what it shares with LOO and the predictive checks.

That is the log likelihood and the replicates of each training label under each posterior draw, in
the label's own units.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from bpd_inference import Posterior, log_prior, to_datatree
from bpd_models.backend import Parameters
from bpd_prob.data import notify
from bpd_prob.estimators.fitted import FittedModel, TrainingData

POINT_ESTIMATE = (
    "LOO reweights posterior draws, and this model is a point estimate, which has only one: use "
    "model.refit('laplace') or model.refit('nuts'), or cross-validate with analysis.cross_predict"
)


def label_names(fit: FittedModel) -> list[str]:
    """A name for each label dimension, whether or not the user gave any."""
    scale = fit.labels.scale
    numbered = [f"y{d}" for d in range(np.size(scale))] if np.ndim(scale) else ["label"]
    return list(fit.labels.names or numbered)


def fit_weights(training: TrainingData) -> np.ndarray:
    """The weight that each training row had in the fit."""
    return training.rows.get("weight", np.ones(len(training.index)))


def log_likelihood(
    fit: FittedModel, draws: Parameters, purpose: str, at: Any = slice(None)
) -> np.ndarray:
    """log p(y | θ) [draws, rows] of the training labels `at`: a mass or else a density."""
    training = fit.training_data(purpose)
    logs = fit.for_training_rows(lambda each, z, _: each.log_prob(z), draws, purpose, at)
    z, is_censored = training.rows["y"][at], training.is_censored[at]
    return logs - fit.program_units(purpose).log_jacobian(z, is_censored)


def replicates(fit: FittedModel, draws: Parameters, purpose: str, seed: int) -> np.ndarray:
    """The training labels, followed by a simulated set for each draw: [1 + draws, rows, ...]."""
    simulated = fit.for_training_rows(
        lambda each, _, block: each.sample(np.random.default_rng([seed, 1 + block])), draws, purpose
    )
    z = fit.training_data(purpose).rows["y"]
    return fit.program_units(purpose).restore(np.concatenate([z[None], simulated]))


def to_arviz(fit: FittedModel, draws: int | None) -> Any:
    """The posterior and, if the training data are here, the groups that describe them."""
    model = fit if draws is None else replace(fit, posterior=_thinned(fit.posterior, draws))
    posterior, dims, coords = model.reported_posterior(), fit.program.dims, dict(fit.coords)
    is_vector = np.ndim(fit.labels.scale) > 0
    if is_vector:
        names = label_names(fit)
        coords = {"label": names, "output": names} | coords
    if fit.training is None:
        return to_datatree(posterior, dims, coords=coords)
    if fit.n_draws == 1:
        notify(f"ArviZ's loo and loo_pit will fail on this tree. {POINT_ESTIMATE}.")
    shape = next(iter(posterior.draws.values())).shape[:2]
    every = model.posterior.thinned(model.n_draws)
    labels = replicates(fit, every, "to_arviz", fit.seed)
    tree = to_datatree(
        posterior,
        dims,
        coords=coords | {"row": fit.training.index.to_flat_index()},
        observed=np.where(fit.training.is_censored, np.nan, labels[0]),
        log_likelihood=log_likelihood(fit, every, "to_arviz").reshape(*shape, -1),
        posterior_predictive=labels[1:].reshape(shape + labels.shape[1:]),
        log_prior=_log_prior(model),
    )
    return _with_each_label(tree, names) if is_vector else tree


def _log_prior(fit: FittedModel) -> dict[str, np.ndarray] | None:
    """None for a posterior that was found without the program, and so lacks some of its sites."""
    try:
        return log_prior(fit.program, fit.problem().data, fit.posterior.draws)
    except ValueError:
        if fit.posterior.diagnostics.engine != "closed form":
            raise
        return None


def _with_each_label(tree: Any, names: list[str]) -> Any:
    """The tree with a variable for each label of a vector, as `loo_pit` needs.

    `loo_pit` looks up a log likelihood of the same name and shape as each observed variable, and
    leaving out a row takes the joint one. Those copies are coordinates, so that `loo` and `psense`
    still find one variable. The whole vector "y" stays as a coordinate of the other two groups.
    """
    keys = [re.sub(r"\W", "_", f"y_{name}") for name in names]
    if len(set(keys)) < len(keys):
        keys = [f"y_{d}" for d in range(len(keys))]
    for group in ("observed_data", "posterior_predictive"):
        data = tree[group].to_dataset()
        columns = {key: data["y"].isel(label=d, drop=True) for d, key in enumerate(keys)}
        tree[group] = data.assign(columns).set_coords("y")
    data = tree["log_likelihood"].to_dataset()
    tree["log_likelihood"] = data.assign_coords(dict.fromkeys(keys, data["y"].variable))
    return tree


def _thinned(posterior: Posterior, draws: int) -> Posterior:
    """About `draws` in all, still in chains. Only Markov chains gain from spacing them out."""
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}")
    chains, length = next(iter(posterior.draws.values())).shape[:2]
    kept = np.arange(min(-(-draws // chains), length))
    kept = kept * length // len(kept) if posterior.sample_stats else kept
    return replace(
        posterior,
        draws={name: values[:, kept] for name, values in posterior.draws.items()},
        sample_stats={name: values[:, kept] for name, values in posterior.sample_stats.items()},
    )
