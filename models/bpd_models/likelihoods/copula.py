"""The Gaussian copula, for labels whose level F(y) may be known only between two ends.

An exact label of a continuous marginal has one level. An atom spans the jump of the cdf, a censored
label the mass between its limits, and a blank all of (0, 1). `levels` are [2, ..., D].
"""

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN

_POINTS, _SWEEPS = 32, 24


def log_copula(correlation: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The log of the copula's mean density [...] between the levels.

    Where any differ, the coordinates are integrated in turn, the narrowest first, by the simulator
    of Geweke, Hajivassiliou and Keane on fixed quasi-random points.
    """
    z, dim = special.ndtri(np.clip(levels, 1e-12, 1 - 1e-12)), len(correlation)
    excess = np.linalg.inv(correlation) - np.eye(dim)
    found = -0.5 * (np.sum(z[1] @ excess * z[1], axis=-1) + np.linalg.slogdet(correlation)[1])
    if (at := np.any(z[1] - z[0] > 1e-6, axis=-1)).any():
        order = np.argsort((levels[1] - levels[0])[at], axis=-1, kind="stable")
        low, high = (np.take_along_axis(each[at], order, axis=-1) for each in z)
        root = np.linalg.cholesky(correlation[order[:, :, None], order[:, None]])
        found[at] = _in_turn(root, low, np.maximum(high, low + 1e-6))
    return found


def fit_correlation(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation [D, D] of the normal scores of rows [n] with these weights.

    It is found by stochastic EM: each score is drawn between its ends, given the row's others.
    """
    low, high = special.ndtri(np.clip(levels, 1e-4, 1 - 1e-4))
    rng, is_open, count = np.random.default_rng(0), np.any(high > low, axis=0), weights.sum()
    z, found = _between(low, high, rng.random(low.shape)), []
    for _ in range(_SWEEPS if is_open.any() else 1):
        # One more example, without any correlation, keeps the matrix invertible.
        covariance = count * np.cov(z.T, aweights=weights) + np.eye(z.shape[1])
        sd = np.sqrt(np.diag(covariance))
        found.append(covariance / np.outer(sd, sd))
        precision = np.linalg.inv(found[-1])
        for d in np.flatnonzero(is_open):
            mean, spread = z[:, d] - z @ precision[d] / precision[d, d], precision[d, d] ** -0.5
            ends = [(each[:, d] - mean) / spread for each in (low, high)]
            z[:, d] = mean + spread * _between(ends[0], ends[1], rng.random(len(z)))
    return np.mean(found[len(found) // 2 :], axis=0)


def quasi_random(count: int, dim: int) -> np.ndarray:
    """Fixed points [count, dim] that cover the unit cube evenly."""
    from scipy.stats import qmc

    return qmc.Halton(dim, rng=0).random(count)


def _in_turn(root: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For boxes [n, D] of normal scores whose correlations have the Cholesky factors [n, D, D]."""
    errors, logs = np.zeros((_POINTS, *low.shape)), np.zeros((_POINTS, len(low)))
    for d, shares in enumerate(quasi_random(_POINTS, low.shape[1]).T):
        mean = np.vecdot(errors, root[:, d])
        ends = [(each[:, d] - mean) / root[:, d, d] for each in (low, high)]
        logs += GAUSSIAN.log_mass(NUMPY, *ends) - GAUSSIAN.log_mass(NUMPY, low[:, d], high[:, d])
        errors[..., d] = _between(ends[0], ends[1], shares[:, None])
    return NUMPY.logsumexp(logs, 0) - np.log(_POINTS)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The standard normal's quantile between two finite ends, taken in its lower tail."""
    side = np.where(low + high > 0, -1.0, 1.0)
    first, last = special.ndtr(side * low), special.ndtr(side * high)
    return np.clip(side * special.ndtri(first + share * (last - first)), low, high)
