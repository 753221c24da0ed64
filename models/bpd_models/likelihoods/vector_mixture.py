"""Normal evidence times a Gaussian mixture on vector labels, which is a Gaussian mixture.

Component k has weight ∝ φ_k Normal(loc; μ_k, Σ_k + S), mean μ_k + G_k (loc − μ_k) and covariance
G_k S, where S is the evidence's covariance and G_k = Σ_k (Σ_k + S)⁻¹. All of this is NumPy.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.cells import pick
from bpd_models.marginals import NormalMixture, mixed_moments
from bpd_models.priors import GaussianMixture


@dataclass(frozen=True)
class VectorMixture:
    """`loc` is [..., n, D], and `scale` broadcasts against it."""

    loc: Array
    scale: Array
    prior: GaussianMixture

    @cached_property
    def weights(self) -> Array:
        """[..., n, K]"""
        return special.softmax(self.prior.log_overlaps(NUMPY, self.loc, self.scale), axis=-1)

    @cached_property
    def _noise_variance(self) -> Array:
        return self.scale**2 * np.ones(self.prior.dim)

    @cached_property
    def _gains(self) -> Array:
        """[..., n or 1, K, D, D]"""
        noise = self._noise_variance[..., None, None, :] * np.eye(self.prior.dim)
        return np.linalg.solve(self.prior.covariances + noise, self.prior.covariances).mT

    def _pulled(self, start: Array, towards: Array) -> Array:
        return start + (self._gains @ (towards[..., None, :] - start)[..., None])[..., 0]

    @cached_property
    def _components(self) -> list[Array]:
        """Each coordinate's means, variances and weights, [K, ..., n, D]."""
        variances = np.linalg.diagonal(self._gains) * self._noise_variance[..., None, :]
        parts = self._pulled(self.prior.means, self.loc), variances, self.weights[..., None]
        return [np.moveaxis(each, -2, 0) for each in np.broadcast_arrays(*parts)]

    @property
    def marginals(self) -> tuple[NormalMixture, ...]:
        columns = (each.reshape(-1, *self.loc.shape[-2:]) for each in self._components)
        means, variances, weights = (np.moveaxis(each, -1, 0) for each in columns)
        return tuple(map(NormalMixture, means, np.sqrt(variances), weights))

    def moments(self) -> tuple[Array, Array]:
        return mixed_moments(*self._components)

    def sample(self, rng: np.random.Generator) -> Array:
        # Matheron's rule: a draw from the component, pulled towards a draw from the evidence.
        k = rng.multinomial(1, self.weights).argmax(axis=-1)
        shape = (*k.shape, self.prior.dim)
        steps = np.sqrt(self.prior.variances) * rng.standard_normal(shape)[..., None, :]
        start = self.prior.means + (self.prior.axes @ steps[..., None])[..., 0]
        drawn = self._pulled(start, self.loc + self.scale * rng.standard_normal(shape))
        return pick(drawn.mT, k[..., None])
