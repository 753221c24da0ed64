"""Shrinkage of mean embeddings, in the basis where it is diagonal."""

from dataclasses import dataclass, replace
from typing import Self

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
