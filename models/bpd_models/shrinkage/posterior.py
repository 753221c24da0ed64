"""Shrinkage of mean embeddings: the covariances within and between bags, and the posterior."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg

from bpd_models.backend import Array


@dataclass(frozen=True, eq=False)
class EmbeddingPosterior:
    """μ(z) given μ̂(u), where μ ~ GP(m0, R) and μ̂(u) ~ Normal(μ(u), Σ/N). The dense form is

        mean = m0(z) + R_z (R + Σ/N)⁻¹ (μ̂ − m0(u)),    covariance = R_zz − R_z (R + Σ/N)⁻¹ R_zᵀ.

    Write μ = m0 + F t with t standard normal, and rotate t so that VᵀF_u = diag(√λ), VᵀΣV = I.
    Then c = Vᵀ(μ̂ − m0(u)) sees each t_k separately, and with G = F_z,

        mean = m0(z) + G (c √λ / (λ + 1/N)),            covariance = G diag(1 / (1 + Nλ)) Gᵀ.

    That needs no matrix per bag, no inverse of R and no subtraction. What the landmarks cannot
    see of μ(z) has λ = 0. With L landmarks, S representer points and K components, `directions`
    V is [L, K], `spectrum` λ is [K] and `loadings` G is [S, K].
    """

    landmark_mean: np.ndarray
    representer_mean: np.ndarray
    directions: np.ndarray
    spectrum: np.ndarray
    loadings: np.ndarray

    @classmethod
    def fit(cls, mean: np.ndarray, covariance: np.ndarray, within: np.ndarray) -> Self:
        """From m0, R and the positive definite Σ [L, L].

        m0 and R are given at u alone if z = u, and otherwise at u followed by z.

        >>> posterior = EmbeddingPosterior.fit(np.zeros(1), np.eye(1), 4 * np.eye(1))
        >>> posterior.mean(np.ones((2, 1)), sizes=np.array([4, 36])).ravel()
        array([0.5, 0.9])
        """
        n_landmarks = len(within)
        u, z = slice(n_landmarks), slice(n_landmarks if len(mean) > n_landmarks else 0, None)
        values, vectors = np.linalg.eigh(covariance)
        factor = vectors * np.sqrt(np.maximum(values, 0.0))
        lower = np.linalg.cholesky(within)
        whitened = linalg.solve_triangular(lower, factor[u], lower=True)
        left, singular, right = linalg.svd(whitened, lapack_driver="gesvd")
        unseen = (0, len(mean) - n_landmarks)
        directions = np.pad(linalg.solve_triangular(lower.T, left), ((0, 0), unseen))
        return cls(mean[u], mean[z], directions, np.pad(singular**2, unseen), factor[z] @ right.T)

    def scaled(self, eta: float, within_scale: float) -> Self:
        """The posterior with η R in place of R, and `within_scale` · Σ in place of Σ."""
        return replace(
            self,
            directions=self.directions / np.sqrt(within_scale),
            spectrum=self.spectrum * eta / within_scale,
            loadings=self.loadings * np.sqrt(eta),
        )

    def mean(self, embeddings: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """E[μ(z)], [n, S], for empirical embeddings [n, L] of bags with `sizes` samples."""
        seen = (embeddings - self.landmark_mean) @ self.directions
        gain = np.sqrt(self.spectrum) / (self.spectrum + 1.0 / sizes[:, None])
        return self.representer_mean + (seen * gain) @ self.loadings.T


def remaining_variance(spectrum: Array, sizes: Array) -> Array:
    """1 / (1 + Nλ), [n, K]: the share of each component's prior variance that N samples leave."""
    return 1.0 / (1.0 + sizes[:, None] * spectrum)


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
    deviations: np.ndarray,
    sizes: np.ndarray,
    within: np.ndarray,
    weights: np.ndarray | float = 1.0,
) -> np.ndarray:
    """R by maximum likelihood, from deviations μ̂_i − m0 ~ Normal(0, R + Σ/N_i), [n, L].

    Each Fisher-scoring step is a weighted moment in the basis that makes R and Σ diagonal, so
    small bags count for little in the directions where they are mostly noise. Eigenvalues are
    kept above their standard error at zero: the data cannot rule out that much. `weights` [n]
    multiply the bags' log likelihoods.
    """
    lower = np.linalg.cholesky(within)
    rotated = linalg.solve_triangular(lower, deviations.T, lower=True).T
    noise, floor = 1.0 / sizes[:, None], np.sqrt(2.0 / np.sum(weights * sizes**2.0))
    root = np.sqrt(np.reshape(weights, (-1, 1)))
    factor, spectrum = lower, np.ones(len(within))
    for _ in range(_SCORING_STEPS):
        precision = root / (spectrum + noise)
        weighted = precision * rotated
        moment = weighted.T @ weighted - np.diag(np.sum(precision**2 * noise, axis=0))
        values, vectors = np.linalg.eigh(moment / (precision.T @ precision))
        rotated, factor, spectrum = rotated @ vectors, factor @ vectors, np.maximum(values, floor)
    return (factor * spectrum) @ factor.T
