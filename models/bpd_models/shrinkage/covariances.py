"""The two covariances of the shrinkage model: Σ within bags, and the prior's R between them."""

from typing import Any

import numpy as np
from scipy import linalg

from bpd_models.backend import Array

PRIOR_COVARIANCES = ("estimated", "rbf", "convolved")

# Bags of one sample say nothing of Σ. It then falls to this share of the total covariance: all
# of it would declare the features pure noise, and cap the variance that a model can explain.
_SHARE_OF_TOTAL = 0.01
# Relative to Σ's mean eigenvalue, and above the rounding of single-precision embeddings.
_RIDGE = 1e-8
_SCORING_STEPS = 5


def pooled_covariance(
    xp: Any, features: Array, embeddings: Array, bag: Array, shares: Array, sizes: Array
) -> Array:
    """Σ [L, L], the covariance of φ(x) within a bag, pooled over bags and positive definite.

    `features` [m, L] are those of any subsample, whose rows belong to `bag` [m] and hold `shares`
    [m] of its weight. `embeddings` [n, L] and effective `sizes` [n] are those of the whole bags.
    A deviation from the bag's own mean has covariance (1 − 1/N) Σ, which gives the divisor.
    """
    weights = shares * sizes[bag]
    deviations = features - embeddings[bag]
    scatter = deviations.T @ (weights[:, None] * deviations)
    freedom = xp.sum(weights * (1.0 - 1.0 / sizes[bag]))
    centred = embeddings - xp.mean(embeddings, axis=0)
    total = centred.T @ centred / embeddings.shape[0]
    within = (scatter + _SHARE_OF_TOTAL * total) / (freedom + 1.0)
    ridge = _RIDGE * xp.mean(xp.linalg.diagonal(within)) + 1e-16
    return within + ridge * xp.eye(within.shape[0], dtype=within.dtype, device=within.device)


def kernel_covariance(xp: Any, kind: str, points: Array) -> Array:
    """R at points [L, p] already divided by the length scale, with a unit diagonal.

    "rbf" is exp(−r²/2). "convolved" is that kernel's convolution with itself, exp(−r²/4), whose
    draws lie in the RBF kernel's Hilbert space, as a mean embedding does.
    """
    centred = points - xp.mean(points, axis=0)
    norms = xp.sum(centred**2, axis=1)
    squared = norms[:, None] + norms - 2.0 * centred @ centred.T
    return xp.exp(-squared / (2.0 if kind == "rbf" else 4.0))


def estimated_covariance(
    deviations: np.ndarray, sizes: np.ndarray, within: np.ndarray
) -> np.ndarray:
    """R by maximum likelihood, from deviations μ̂_i − m0 ~ Normal(0, R + Σ/N_i), [n, L].

    Each Fisher-scoring step is a weighted moment in the basis that makes R and Σ diagonal, so
    small bags count for little in the directions where they are mostly noise. Eigenvalues are
    kept above their standard error at zero: the data cannot rule out that much.
    """
    lower = np.linalg.cholesky(within)
    rotated = linalg.solve_triangular(lower, deviations.T, lower=True).T
    noise, floor = 1.0 / sizes[:, None], np.sqrt(2.0 / np.sum(sizes**2.0))
    factor, spectrum = lower, np.ones(len(within))
    for _ in range(_SCORING_STEPS):
        precision = 1.0 / (spectrum + noise)
        weighted = precision * rotated
        moment = weighted.T @ weighted - np.diag(np.sum(precision**2 * noise, axis=0))
        values, vectors = np.linalg.eigh(moment / (precision.T @ precision))
        rotated, factor, spectrum = rotated @ vectors, factor @ vectors, np.maximum(values, floor)
    return (factor * spectrum) @ factor.T
