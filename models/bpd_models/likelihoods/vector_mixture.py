"""Normal evidence times a Gaussian mixture on vector labels, which is a Gaussian mixture.

Component k has weight ∝ φ_k Normal(loc; μ_k, Σ_k + S), mean μ_k + G_k (loc − μ_k) and covariance
G_k S, where S is the evidence's covariance and G_k = Σ_k (Σ_k + S)⁻¹.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import Array, Ops
from bpd_models.marginals import NormalMixture
from bpd_models.priors import GaussianMixture
from bpd_models.priors.mixture import component_terms


@dataclass(frozen=True)
class VectorMixture:
    """`loc` is [..., n, D], and `covariance` broadcasts against [..., n, D, D]."""

    ops: Ops
    loc: Array
    covariance: Array
    prior: GaussianMixture

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "covariance")

    @property
    def width(self) -> int:
        return self.prior.means.size

    def log_prob(self, y: Array) -> Array:
        ops, origin = self.ops, self.ops.xp.zeros_like(self.prior.means[:1])
        evidence = component_terms(ops, y - self.loc, self.covariance, origin, 0.0)[..., 0]
        return evidence + self.prior.log_prob(y, ops) - self.log_normaliser

    @cached_property
    def _log_overlaps(self) -> Array:
        ops, prior = self.ops, self.prior
        terms = component_terms(ops, self.loc, self.covariance, prior.means, prior.covariances)
        return ops.xp.log(prior.weights) + terms

    @cached_property
    def log_normaliser(self) -> Array:
        return self.ops.logsumexp(self._log_overlaps, -1)

    @cached_property
    def weights(self) -> Array:
        """[..., n, K]"""
        return self.ops.xp.exp(self._log_overlaps - self.log_normaliser[..., None])

    @cached_property
    def _gains(self) -> Array:
        """[..., n or 1, K, D, D]"""
        xp, own = self.ops.xp, self.prior.covariances
        total = own + self.covariance[..., None, :, :]
        return xp.linalg.solve(total, xp.broadcast_to(own, total.shape)).mT

    def _pulled(self, start: Array, towards: Array) -> Array:
        return start + (self._gains @ (towards[..., None, :] - start)[..., None])[..., 0]

    @cached_property
    def _components(self) -> list[Array]:
        """Each coordinate's means, variances and weights, [K, ..., n, D]."""
        xp = self.ops.xp
        variances = xp.linalg.diagonal(self._gains @ self.covariance[..., None, :, :])
        parts = self._pulled(self.prior.means, self.loc), variances, self.weights[..., None]
        return [xp.moveaxis(each, -2, 0) for each in xp.broadcast_arrays(*parts)]

    @property
    def marginals(self) -> tuple[NormalMixture, ...]:
        """NumPy only."""
        columns = (each.reshape(-1, *self.loc.shape[-2:]) for each in self._components)
        means, variances, weights = (np.moveaxis(each, -1, 0) for each in columns)
        return tuple(map(NormalMixture, means, np.sqrt(variances), weights))

    def moments(self) -> tuple[Array, Array]:
        xp, (means, variances, weights) = self.ops.xp, self._components
        mean = xp.sum(weights * means, axis=0)
        return mean, xp.sum(weights * (variances + (means - mean) ** 2), axis=0)

    def sample(self, rng: np.random.Generator) -> Array:
        batch = self.weights.shape[:-1]
        return self.from_noise(rng.random(batch), *rng.standard_normal((2, *batch, self.prior.dim)))

    def from_noise(self, choice: Array, of_prior: Array, of_evidence: Array) -> Array:
        """Labels from a uniform [...] and two standard normals [..., D].

        By Matheron's rule, a draw from a component is pulled towards a draw from the evidence.
        """
        xp = self.ops.xp
        chosen, start = component_draws(self.ops, self.prior, self.weights, choice, of_prior)
        towards = self.loc + (xp.linalg.cholesky(self.covariance) @ of_evidence[..., None])[..., 0]
        return xp.sum(chosen * self._pulled(start, towards), axis=-2)


def component_draws(
    ops: Ops, prior: GaussianMixture, weights: Array, choice: Array, noise: Array
) -> tuple[Array, Array]:
    """Which component [..., K, 1] a uniform `choice` picks, and a draw [..., K, D] from each."""
    xp = ops.xp
    reached = xp.cumulative_sum(weights, axis=-1, include_initial=True)
    level = choice[..., None] * reached[..., -1:]
    chosen = (reached[..., :-1] < level) & (level <= reached[..., 1:])
    steps = xp.sqrt(prior.variances) * noise[..., None, :]
    return chosen[..., None], prior.means + (prior.axes @ steps[..., None])[..., 0]
