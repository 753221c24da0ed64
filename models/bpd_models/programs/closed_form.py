"""Draws from the linear program's posterior, and around a point estimate, without an engine.

Given σ and ρ the intercept and the weights are normal, and their integral has a closed form. So the
posterior of the two scales is tabulated on a grid, and everything else is drawn exactly.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import special

from bpd_models.backend import Data, map_arrays
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD, LinearPriors
from bpd_models.ridge import LEAST_NOISE, MarginalLikelihood, Ridge

_GRID, _MOST_ZOOMS = 48, 12
# The grid leaves out scales whose log posterior is this far below the greatest.
_NEGLIGIBLE = 10.0
_GOLDEN = (np.sqrt(5) - 1) / 2


def even_levels(count: int) -> np.ndarray:
    """Probabilities [count], of which any first few are spread evenly over (0, 1)."""
    return (0.5 + _GOLDEN * np.arange(count)) % 1


def exact_draws(data: Data, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """An even `count` of draws [count, ...] of every site, for labels without known errors.

    Draws come in antithetic pairs that share their scales, so a few give an accurate mean.
    """
    y, priors = data["y"], data["priors"]
    weights = data.get("weight", np.ones(len(y)))
    basis, marginals = MarginalLikelihood.of(data["features"], y, np.ones(len(y)), weights)
    columns = []
    for d, marginal in enumerate(marginals):
        own = map_arrays(partial(np.take, indices=d), priors)
        noise, scale = np.repeat(_draw_scales(marginal, own, count // 2, rng), 2, axis=1)
        white = _antithetic(rng, count, len(basis.values) + 1)
        precision = marginal.count / noise**2 + own.intercept_std**-2.0
        pull = (own.intercept_mean - marginal.mean) / (own.intercept_std**2 * precision)
        prior_precision = own.weights_std(scale[:, None]) ** -2.0
        variance = 1.0 / (basis.values / noise[:, None] ** 2 + prior_precision)
        rotated = variance * marginal.moments / noise[:, None] ** 2 + variance**0.5 * white[:, 1:]
        drawn = rotated @ basis.vectors.T
        spread = np.sqrt(data["basis"].values + prior_precision)
        columns.append(
            {
                "intercept": marginal.mean + pull + white[:, 0] / np.sqrt(precision),
                "noise": noise,
                "weight_scale": scale,
                "weights": drawn,
                "weights_raw": drawn @ data["basis"].vectors * spread,
            }
        )
    return _stacked(columns, y)


def estimation_errors(
    data: Data, variance: np.ndarray, weight_scale: np.ndarray, count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draws [count, ...] of how far the truth may be from a point estimate.

    "intercept" and "weights" are differences, and "scale" multiplies the labels' sd. They are
    those of a ridge regression on labels with the fitted `variance`, whose level is unknown.
    """
    features, y = data["features"], data["y"]
    weights, columns = data.get("weight", np.ones(len(y))), []
    scales = np.ravel(data["priors"].weights_std(weight_scale))
    for own, scale in zip(variance.reshape(len(y), -1).T, scales, strict=True):
        options = {"row_weights": weights, "noise": 1.0, "weight_scale": scale}
        ridge = Ridge.fit(features, np.zeros(len(y)), 1.0 / own, **options)
        factor = scale_errors(weights.sum() - 1 - ridge.basis.values @ ridge.spectrum, count)
        white = factor[:, None] * _antithetic(rng, count, features.shape[1] + 1)
        drawn = (white[:, 1:] * np.sqrt(ridge.spectrum)) @ ridge.basis.vectors.T
        intercept = white[:, 0] / np.sqrt(ridge.total_precision) - drawn @ ridge.basis.centre
        columns.append({"intercept": intercept, "weights": drawn, "scale": factor})
    return _stacked(columns, y)


def scale_errors(freedom: float, count: int) -> np.ndarray:
    """Pairs of a true sd over its estimate [count], which make a normal into Student's t."""
    # With fewer degrees of freedom the predictive would have no variance.
    freedom = max(freedom, 3.0)
    chi_squared = 2 * special.gammaincinv(freedom / 2, even_levels(count // 2))
    return np.repeat(np.sqrt(freedom / chi_squared), 2)


def _draw_scales(
    marginal: MarginalLikelihood, priors: LinearPriors, count: int, rng: np.random.Generator
) -> np.ndarray:
    """σ and ρ [2, count], from a grid in their logarithms that closes in on the posterior."""

    def log_posterior(noise: np.ndarray, scale: np.ndarray) -> np.ndarray:
        spread = np.sqrt(priors.intercept_std**2 + noise**2 / marginal.count)
        return (
            marginal.at(noise, priors.weights_std(scale))
            - (np.log(spread) + ((marginal.mean - priors.intercept_mean) / spread) ** 2 / 2)
            + (np.log(noise) - (noise / priors.noise_scale) ** 2 / 2)
            - (np.log(scale / priors.weight_scale_median) / WEIGHT_SCALE_SPREAD) ** 2 / 2
        )

    reach = 10.0 * max(np.sqrt(marginal.square), 1.0)
    ranges = (LEAST_NOISE, reach), priors.weight_scale_median * np.exp([-16.0, 24.0])
    fixed = priors.noise, priors.weight_scale
    box = np.log([ends if v is None else (v, v) for ends, v in zip(ranges, fixed, strict=True)])
    for _ in range(_MOST_ZOOMS):
        axes = [np.linspace(low, high, _GRID if high > low else 1) for low, high in box]
        logs = log_posterior(np.exp(axes[0])[:, None], np.exp(axes[1]))
        steps = np.ptp(box, axis=1) / (_GRID - 1)
        kept = zip(axes, np.nonzero(logs > logs.max() - _NEGLIGIBLE), steps, strict=True)
        inner = [(axis[at.min()] - step, axis[at.max()] + step) for axis, at, step in kept]
        if np.all(np.ptp(inner, axis=1) >= 0.7 * np.ptp(box, axis=1)):
            break
        box = np.array(inner)
        box[0, 0] = box[0, 0] if priors.noise else max(box[0, 0], np.log(LEAST_NOISE))
    cumulative = np.cumsum(np.exp(logs - logs.max()))
    cells = np.searchsorted(cumulative, cumulative[-1] * even_levels(count))
    places = zip(axes, np.unravel_index(cells, logs.shape), strict=True)
    centres = np.array([axis[at] for axis, at in places])
    return np.exp(centres + steps[:, None] * rng.uniform(-0.5, 0.5, centres.shape))


def _antithetic(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    signs = np.resize([1.0, -1.0], count)[:, None]
    return signs * np.repeat(rng.standard_normal((count // 2, size)), 2, axis=0)


def _stacked(columns: list[dict[str, Any]], y: np.ndarray) -> dict[str, np.ndarray]:
    """Each label column's draws, along a last axis if the labels are vectors."""
    if y.ndim == 1:
        return columns[0]
    return {name: np.stack([each[name] for each in columns], axis=-1) for name in columns[0]}
