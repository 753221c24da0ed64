"""Evidence times a prior of several parts is a mixture: its cdf, moments and samples.

Normal evidence times a Gaussian mixture is a Gaussian mixture.
Component k has weight ∝ φ_k Normal(loc; μ_k, Σ_k + S), mean μ_k + G_k (loc − μ_k) and covariance
G_k S, where S is the evidence's covariance and G_k = Σ_k (Σ_k + S)⁻¹. All of this is NumPy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.cells import draw_cell, mixture_moments, pick
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.priors import Atoms, GaussianMixture
from bpd_models.priors.atoms import log_atom_overlaps
from bpd_models.priors.mixture import gaussian_product

# With an sd of this many steps, rounding changes it by under 1%.
_FEW_STEPS = 2.5
# A difference of two normal cdfs loses its digits below this share of them, and underflows near
# this mass.
_LEAST_KEPT, _LEAST_MASS = 1e-4, 1e-200


@dataclass(frozen=True)
class _MixtureProduct:
    loc: Array
    scale: Array
    prior: GaussianMixture

    @property
    def width(self) -> int:
        return len(self.prior.weights)

    @cached_property
    def _log_overlaps(self) -> Array:
        return self.prior.log_overlaps(NUMPY, self.loc, self.scale)

    @cached_property
    def log_normaliser(self) -> Array:
        return NUMPY.logsumexp(self._log_overlaps, -1)

    @cached_property
    def weights(self) -> Array:
        """[..., n, K]"""
        return special.softmax(self._log_overlaps, axis=-1)


class ScalarMixture(_MixtureProduct):
    """Scalar labels, truncated to the prior's bounds if it has any."""

    @cached_property
    def _components(self) -> tuple[Array, Array]:
        means, variances = self.prior.means[:, 0], self.prior.variances[:, 0]
        return gaussian_product(self.loc, self.scale**2, means, variances)

    @cached_property
    def _limits(self) -> list[Array]:
        mean, sd = self._components
        ends = self.prior.ends()
        return [(end - mean) / sd for end in ((-np.inf, np.inf) if ends is None else ends)]

    @cached_property
    def _log_kept(self) -> Array:
        return GAUSSIAN.log_mass(NUMPY, *self._limits)

    @cached_property
    def _lines(self) -> tuple[Array, Array, Array, Array] | None:
        """(a, b, c, d) such that the cdf within the bounds is Σ_k c_k (Φ(a_k y + b_k) − d_k).

        A component whose mean is below the bounds is mirrored, so that the two terms are small
        and do not cancel. None if some component that matters has too little mass within them.
        """
        (mean, sd), (low, high) = self._components, self._limits
        side = np.where(low > 0, -1.0, 1.0)
        start = special.ndtr(side * low)
        kept = side * (special.ndtr(side * high) - start)
        is_lost = kept <= np.maximum(_LEAST_KEPT * start, _LEAST_MASS)
        if np.any(is_lost & (self.weights > _LEAST_MASS)):
            return None
        factor = side * self.weights / np.where(is_lost, np.inf, kept)
        return side / sd, -side * mean / sd, factor, start

    def cdf(self, y: Array) -> Array:
        if self._lines is None:
            return self._cdf_in_logs(y)
        slope, offset, factor, start = self._lines
        ends = self.prior.ends()
        inside = y if ends is None else np.clip(y, *ends)
        terms = special.ndtr(slope * inside[..., None] + offset) - start
        below = np.clip(np.einsum("...k,...k->...", factor, terms), 0.0, 1.0)
        return below if ends is None else np.where(y <= ends[0], 0.0, below)

    def _cdf_in_logs(self, y: Array) -> Array:
        """Accurate however far the evidence is from the bounds, at four times the cost."""
        mean, sd = self._components
        z = np.clip((y[..., None] - mean) / sd, *self._limits)
        part = GAUSSIAN.log_mass(NUMPY, self._limits[0], z)
        below = np.exp(np.minimum(part - self._log_kept, 0.0))
        return np.minimum(np.sum(self.weights * below, axis=-1), 1.0)

    def moments(self) -> tuple[Array, Array]:
        mean, sd = self._components
        shift, spread = 0.0, 1.0
        if self.prior.bounds is not None:
            shift, spread = GAUSSIAN.truncated_moments(*self._limits)
        return mixture_moments(self.weights, mean + sd * shift, sd**2 * spread)

    def sample(self, rng: np.random.Generator) -> Array:
        k = draw_cell(self.weights, rng)
        mean, sd, low, high = (pick(part, k) for part in (*self._components, *self._limits))
        return mean + sd * GAUSSIAN.truncated_quantile(low, high, rng.random(k.shape))


class VectorMixture(_MixtureProduct):
    """Vector labels: `cdf` and `moments` are those of each coordinate."""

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
    def _marginals(self) -> tuple[Array, Array]:
        """Means and variances [..., n, D, K]."""
        variances = np.linalg.diagonal(self._gains) * self._noise_variance[..., None, :]
        return self._pulled(self.prior.means, self.loc).mT, variances.mT

    def cdf(self, y: Array) -> Array:
        means, variances = self._marginals
        below = special.ndtr((y[..., None] - means) / np.sqrt(variances))
        return np.minimum(np.sum(self.weights[..., None, :] * below, axis=-1), 1.0)

    def moments(self) -> tuple[Array, Array]:
        return mixture_moments(self.weights[..., None, :], *self._marginals)

    def sample(self, rng: np.random.Generator) -> Array:
        # Matheron's rule: a draw from the component, pulled towards a draw from the evidence.
        k = draw_cell(self.weights, rng)
        shape = (*k.shape, self.prior.dim)
        steps = np.sqrt(self.prior.variances) * rng.standard_normal(shape)[..., None, :]
        start = self.prior.means + (self.prior.axes @ steps[..., None])[..., 0]
        drawn = self._pulled(start, self.loc + self.scale * rng.standard_normal(shape))
        return pick(drawn.mT, k[..., None])


@dataclass(frozen=True)
class WithAtoms:
    """Evidence × a prior with atoms. `continuous` is the product with its continuous part.

    A listed atom is weighed by the evidence at it, and a lattice point of the continuous part by
    the mean of the evidence over its step.
    """

    loc: Array
    scale: Array
    atoms: Atoms
    continuous: Any
    family: Family

    @property
    def width(self) -> int:
        return len(self.atoms.values) + (self.continuous.width if self.atoms.rest else 1)

    @cached_property
    def weights(self) -> Array:
        """[..., n, A + 1], with the continuous part last."""
        listed = log_atom_overlaps(NUMPY, self.atoms, self.loc, self.scale, self.family)
        rest = np.full(listed.shape[:-1], -np.inf)
        if self.atoms.rest:
            rest = np.log(self.atoms.rest) + self.continuous.log_normaliser
        return special.softmax(np.concatenate([listed, rest[..., None]], axis=-1), axis=-1)

    @cached_property
    def _below(self) -> Array:
        return np.cumsum(self.weights, axis=-1) - self.weights

    def cdf(self, y: Array) -> Array:
        below = pick(self._below, self.atoms.count_up_to(y))
        if self.atoms.rest:
            below = below + self.weights[..., -1] * self.continuous.cdf(self.atoms.edge_above(y))
        return np.clip(below, 0.0, 1.0)

    def moments(self) -> tuple[Array, Array]:
        listed, rest, points = self.weights[..., :-1], self.weights[..., -1], self.atoms.points
        own, variance = self._rounded_moments() if self.atoms.rest else (0.0, 0.0)
        mean = listed @ points + rest * own
        spread = np.sum(listed * (points - mean[..., None]) ** 2, axis=-1)
        return mean, spread + rest * (variance + (own - mean) ** 2)

    def sample(self, rng: np.random.Generator) -> Array:
        drawn = np.r_[self.atoms.points, np.nan][draw_cell(self.weights, rng)]
        if not self.atoms.rest:
            return drawn
        return np.where(np.isnan(drawn), self.atoms.rounded(self.continuous.sample(rng)), drawn)

    def _rounded_moments(self) -> tuple[Array, Array]:
        """Rounding matters to a distribution that spans few steps, which is summed over them."""
        (mean, variance), step = self.continuous.moments(), self.atoms.spacing
        is_narrow = variance < (_FEW_STEPS * step) ** 2
        if not is_narrow.any():
            return mean, variance
        centre = self.atoms.rounded(mean)
        first, second = np.zeros((2, *mean.shape))
        for j in np.arange(1 + 5 * np.sqrt(variance[is_narrow].max()) / step) + 0.5:
            low, high = (
                self.continuous.cdf(centre - j * step),
                self.continuous.cdf(centre + j * step),
            )
            first += 1 - high - low
            second += 2 * j * (1 - high + low)
        exact = centre + step * first, step**2 * np.maximum(second - first**2, 0.0)
        return np.where(is_narrow, exact[0], mean), np.where(is_narrow, exact[1], variance)


@dataclass(frozen=True)
class IndependentColumns:
    """Vector labels whose coordinates have a scalar distribution each."""

    parts: tuple[Any, ...]

    @property
    def width(self) -> int:
        return max(getattr(part, "width", 1) for part in self.parts)

    def cdf(self, y: Array) -> Array:
        return np.stack([part.cdf(y[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.stack([part.moments() for part in self.parts], axis=-1)
        return mean, variance

    def sample(self, rng: np.random.Generator) -> Array:
        return np.stack([part.sample(rng) for part in self.parts], axis=-1)
