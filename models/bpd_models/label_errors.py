"""The distribution of true labels, from labels that were measured with known normal errors."""

import numpy as np

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.priors import Binned
from bpd_models.programs.closed_form import even_levels

# Further rounds would begin to fit the noise, as deconvolution does when it is left to converge.
_ROUNDS, _MOST_LABELS = 6, 4000
# The errors are never taken to explain more of the labels' variance than this.
_MOST_EXPLAINED = 0.95


def true_labels(
    y: np.ndarray, errors: np.ndarray | None, weights: np.ndarray, bounds: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Labels that are distributed as the true ones are, and their weights, for fitting a prior.

    `errors` have the shape of `y`. A measured label may lie outside the `bounds`; these do not.

    >>> y = np.random.default_rng(0).normal(0, 5, 2000)
    >>> round(true_labels(y, np.full(2000, 3.0), np.ones(2000), None)[0].std())
    4
    """
    if errors is None or not np.ptp(y, axis=0).all():
        return y, weights
    if y.ndim == 2:
        moved = np.where(errors > 0, _with_true_covariance(y, errors, weights), y)
        return _reflected(moved, bounds), weights
    some = np.lexsort([weights, errors, y])[:: -(-len(y) // _MOST_LABELS)]
    y, errors, weights, noisy = y[some], errors[some], weights[some], errors[some] > 0
    # Stochastic EM: draw each true label given its measurement, and fit a prior to the draws.
    drawn, levels = _reflected(y, bounds), even_levels(noisy.sum())
    for _ in range(_ROUNDS if noisy.any() else 0):
        prior = Binned.fit(drawn, weights=weights, bounds=bounds).spread()
        drawn = drawn.copy()
        drawn[noisy] = Shifted(NUMPY, y[noisy], errors[noisy], prior).on_cells.quantile(levels)
        drawn = _reflected(drawn, bounds)
    return drawn, weights


def _with_true_covariance(y: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Vector labels [n, D], moved linearly so that their covariance loses the errors'."""
    mean = np.average(y, axis=0, weights=weights)
    unit = np.sqrt(np.average((y - mean) ** 2, axis=0, weights=weights))
    z = (y - mean) / unit
    values, axes = np.linalg.eigh(np.cov(z.T, aweights=weights, ddof=0))
    root = axes * np.sqrt(np.maximum(values, 1e-12))
    whiten = np.linalg.inv(root).T
    noise = np.average((errors / unit) ** 2, axis=0, weights=weights)
    explained, axes = np.linalg.eigh(whiten.T * noise @ whiten)
    shrink = axes * np.sqrt(1 - np.minimum(explained, _MOST_EXPLAINED)) @ axes.T
    return mean + unit * (z @ whiten @ shrink @ root.T)


def _reflected(y: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    """Labels mirrored into the bounds. Clipping alone would pile them up there, as an atom."""
    return y if bounds is None else np.clip(2 * np.clip(y, *bounds) - y, *bounds)
