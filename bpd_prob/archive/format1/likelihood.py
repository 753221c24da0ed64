"""The likelihood of format 1's score model: warped Huber evidence, times a prior on cells.

The warp g is taken as linear on each cell, so the evidence is integrated over it in closed form.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import find_cell, mixture_moments, pick
from bpd_models.likelihoods.families import Family

_ROOT_HALF_PI = math.sqrt(math.pi / 2)
# This likelihood has no atoms, so a target's become cells of this width, in label sds.
_ATOM_WIDTH = 1e-3


@dataclass(frozen=True)
class HuberFamily(Family):
    """f(z) ∝ exp(−z²/2) within ±k, with exponential tails: an outlier's pull is bounded."""

    k: float

    @property
    def variance(self) -> float:
        return float(self.tail_moments(np.zeros(()))[1])

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        inner = ops.xp.clip(z, -self.k, self.k)
        return inner * (0.5 * inner - z) - math.log(self._total)

    def log_tail(self, ops: Ops, z: Array) -> Array:
        inner = ops.xp.clip(z, max=self.k)
        return ops.xp.log(self._area(ops, inner, 1 / self._total)) - self.k * (z - inner)

    def tail_moments(self, z: Array) -> tuple[Array, Array]:
        k, inner = self.k, np.minimum(z, self.k)
        area, height, knee = self._area(NUMPY, inner), np.exp(-0.5 * inner**2), self._knee
        beyond = np.maximum(z, k) + 1 / k
        first = height - knee + knee / k * beyond
        second = inner * height - k * knee + area + knee / k * (beyond**2 + 1 / k**2 - 1)
        return first / area, second / area

    def tail_quantile(self, log_tail: Array) -> Array:
        excess = np.maximum(self.log_tail(NUMPY, np.array(self.k)) - log_tail, 0.0)
        area = np.exp(log_tail + excess) * self._total
        inner = special.erfcinv((area - self._extra) / _ROOT_HALF_PI) * math.sqrt(2)
        return inner + excess / self.k

    def _area(self, ops: Ops, z: Array, factor: float = 1.0) -> Array:
        """`factor` times the unnormalised mass above z, for z within ±k."""
        return factor * _ROOT_HALF_PI * ops.erfc(z * math.sqrt(0.5)) + factor * self._extra

    @property
    def _knee(self) -> float:
        return math.exp(-0.5 * self.k**2)

    @property
    def _extra(self) -> float:
        """How much more an exponential tail holds than the normal one that it replaces."""
        return self._knee / self.k - _ROOT_HALF_PI * math.erfc(self.k * math.sqrt(0.5))

    @property
    def _total(self) -> float:
        return 2 * (_ROOT_HALF_PI + self._extra)


@dataclass(frozen=True)
class WarpedEvidence:
    """What is fixed in the likelihood: g's knots, Huber's `k`, and the label prior on cells."""

    knots: Array
    softness: Array
    k: float
    edges: Array
    log_density: Array

    def warp(self, ops: Ops, x: Array, bends: Array) -> Array:
        """The function at x [..., n] whose log slope changes by `bends` [..., K] at the knots."""
        xp = ops.xp
        log_slopes = xp.cumulative_sum(bends, axis=-1, include_initial=True)
        slopes = xp.exp(log_slopes - xp.mean(log_slopes, axis=-1, keepdims=True))
        hinges = ops.softplus((x[..., None] - self.knots) / self.softness)
        hinges = self.softness * (hinges - ops.softplus(-self.knots / self.softness))
        turns = (slopes[..., 1:] - slopes[..., :-1])[..., None]
        return slopes[..., :1] * x + (hinges @ turns)[..., 0]

    def under(self, prior: Any) -> Self:
        """With another standardised prior, on cells fine enough for g to be linear on each."""
        (coarse, log_density), step = _cells(prior.to_binned()), 0.6 * self.softness
        grid = np.arange(self.knots[0] - 7 * step, self.knots[-1] + 7 * step, step)
        grid = grid[(grid > coarse[0]) & (grid < coarse[-1])]
        clearance = np.abs(grid[:, None] - coarse).min(axis=1)
        edges = np.union1d(coarse, grid[clearance > 0.45 * step])
        log_density = log_density[np.searchsorted(coarse, edges[:-1], side="right") - 1]
        return replace(self, edges=edges, log_density=log_density)


def _cells(prior: Any) -> tuple[np.ndarray, np.ndarray]:
    """The edges and log densities of a binned prior, with a narrow cell for each of its atoms."""
    if (atoms := prior.atoms) is None:
        return prior.edges, prior.log_density
    edges = np.unique(
        np.r_[prior.edges, atoms.points - _ATOM_WIDTH / 2, atoms.points + _ATOM_WIDTH / 2]
    )
    centres = (edges[1:] + edges[:-1]) / 2
    smooth = np.r_[0.0, np.exp(prior.log_density), 0.0][np.searchsorted(prior.edges, centres)]
    spikes = (np.abs(centres[:, None] - atoms.points) < _ATOM_WIDTH / 2) @ atoms.masses
    with np.errstate(divide="ignore"):
        return edges, np.log(atoms.rest * smooth + spikes / _ATOM_WIDTH)


@dataclass(frozen=True)
class WarpedLikelihood:
    """`loc` and `scale` are [..., n], and `bends` [..., K] shape g."""

    ops: Ops
    loc: Array
    scale: Array
    bends: Array
    evidence: WarpedEvidence

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return self.evidence.edges.shape[0]

    @property
    def _family(self) -> HuberFamily:
        return HuberFamily(self.evidence.k)

    @cached_property
    def _warped(self) -> Array:
        return self.evidence.warp(self.ops, self.evidence.edges, self.bends)

    @cached_property
    def _slopes(self) -> Array:
        edges, warped = self.evidence.edges, self._warped
        return (warped[..., 1:] - warped[..., :-1]) / (edges[1:] - edges[:-1])

    @cached_property
    def _z(self) -> Array:
        """The standardised edges [..., n, G + 1]."""
        return (self._warped[..., None, :] - self.loc[..., None]) / self.scale[..., None]

    @cached_property
    def _log_heights(self) -> Array:
        """The prior's log density for each unit of g, [..., 1, G]."""
        return (self.evidence.log_density - self.ops.xp.log(self._slopes))[..., None, :]

    @cached_property
    def _log_weights(self) -> Array:
        return self._family.log_masses(self.ops, self._z) + self._log_heights

    @cached_property
    def _log_normaliser(self) -> Array:
        return self.ops.logsumexp(self._log_weights, -1)

    @cached_property
    def _masses(self) -> Array:
        return np.exp(self._log_weights - self._log_normaliser[..., None])

    @cached_property
    def _below(self) -> Array:
        return np.cumsum(self._masses, axis=-1) - self._masses

    def _locate(self, y: Array) -> tuple[Array, Array]:
        """Each label's cell, and its standardised value."""
        edges = self.evidence.edges
        cell = find_cell(self.ops, edges, y)
        warped = self._warped[..., cell] + self._slopes[..., cell] * (y - edges[cell])
        return cell, (warped - self.loc) / self.scale

    def log_prob(self, y: Array) -> Array:
        xp, prior, (cell, z) = self.ops.xp, self.evidence, self._locate(y)
        evidence = self._family.log_pdf(self.ops, z) - xp.log(self.scale)
        inside = (y >= prior.edges[0]) & (y <= prior.edges[-1])
        return xp.where(inside, evidence + prior.log_density[cell] - self._log_normaliser, -xp.inf)

    def cdf(self, y: Array) -> Array:
        cell, z = self._locate(np.clip(y, *self.evidence.edges[[0, -1]]))
        part = self._family.log_mass(NUMPY, pick(self._z, cell), z) + pick(self._log_heights, cell)
        part = np.exp(np.minimum(part - self._log_normaliser, 0.0))
        within = np.minimum(part, pick(self._masses, cell))
        return np.clip(pick(self._below, cell) + within, 0.0, 1.0)

    def moments(self) -> tuple[Array, Array]:
        edges, low = self.evidence.edges, self._z[..., :-1]
        mean, variance = self._family.truncated_moments(low, self._z[..., 1:])
        stretch = self.scale[..., None] / self._slopes[..., None, :]
        centres = np.clip(edges[:-1] + stretch * (mean - low), edges[:-1], edges[1:])
        return mixture_moments(self._masses, centres, stretch**2 * variance)

    def quantile(self, u: Array) -> Array:
        edges, cell = self.evidence.edges, np.sum(self._below[..., 1:] < u[..., None], axis=-1)
        share = np.maximum(pick(self._masses, cell), 1e-300)
        within = np.clip((u - pick(self._below, cell)) / share, 0.0, 1.0)
        low, high = pick(self._z, cell), pick(self._z, cell + 1)
        z = self._family.truncated_quantile(low, high, within)
        y = edges[cell] + (z - low) * self.scale / pick(self._slopes[..., None, :], cell)
        return np.clip(y, edges[cell], edges[cell + 1])

    def sample(self, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(self._log_normaliser.shape))
