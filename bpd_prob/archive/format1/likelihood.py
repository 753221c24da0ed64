"""The likelihood of format 1's score model: warped Huber evidence, times a prior on cells.

The warp g is taken as linear on each cell, so the evidence is integrated over it in closed form.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import CellEvidence, Cells, Product, cuts_for, within_cuts
from bpd_models.likelihoods.families import Family
from bpd_models.priors import Binned
from bpd_models.priors.binned import find_cell

_ROOT_HALF_PI = math.sqrt(math.pi / 2)
# This likelihood has no atoms, so a target's become cells of this width, in label sds.
_ATOM_WIDTH = 1e-3


@dataclass(frozen=True)
class HuberFamily(Family):
    """f(z) ∝ exp(−z²/2) within ±k, with exponential tails: an outlier's pull is bounded."""

    k: float

    @property
    def variance(self) -> float:
        return 1 + self._knee * (2 / self.k + 4 / self.k**3) / self._total

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        inner = ops.xp.clip(z, -self.k, self.k)
        return inner * (0.5 * inner - z) - math.log(self._total)

    def log_tail(self, ops: Ops, z: Array) -> Array:
        inner = ops.xp.clip(z, max=self.k)
        return ops.xp.log(self._area(ops, inner, 1 / self._total)) - self.k * (z - inner)

    def distance(self, fall: np.ndarray) -> np.ndarray:
        return np.where(fall < self.k**2 / 2, np.sqrt(2 * fall), fall / self.k + self.k / 2)

    def _area(self, ops: Ops, z: Array, factor: float = 1.0) -> Array:
        """`factor` times the unnormalised mass above z, for z within ±k."""
        return factor * (2 * _ROOT_HALF_PI * ops.xp.exp(ops.log_ndtr(-z)) + self._extra)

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
class WarpedLikelihood(Product):
    """`loc` and `scale` are [..., n], and `bends` [..., K] shape g."""

    ops: Ops
    loc: Array
    scale: Array
    bends: Array
    evidence: WarpedEvidence

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")
    atoms: ClassVar[None] = None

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

    def _warp(self, y: Array) -> Array:
        """g [..., *y.shape]."""
        cell, edges = find_cell(self.ops, self.evidence.edges, y), self.evidence.edges
        return self._warped[..., cell] + self._slopes[..., cell] * (y - edges[cell])

    def log_prob(self, y: Array) -> Array:
        ops, xp, prior = self.ops, self.ops.xp, self.evidence
        z = (self._warped[..., None, :] - self.loc[..., None]) / self.scale[..., None]
        heights = (prior.log_density - xp.log(self._slopes))[..., None, :]
        log_normaliser = ops.logsumexp(self._family.log_masses(ops, z) + heights, -1)
        evidence = self._family.log_pdf(ops, (self._warp(y) - self.loc) / self.scale)
        joint = evidence - xp.log(self.scale) + prior.log_density[find_cell(ops, prior.edges, y)]
        inside = (y >= prior.edges[0]) & (y <= prior.edges[-1])
        return xp.where(inside, joint - log_normaliser, -xp.inf)

    @cached_property
    def summary(self) -> CellEvidence:
        """The cuts are found on the scale of the draws' mean g."""
        prior, usual = Binned(self.evidence.edges, self.evidence.log_density), self._warped.mean(0)
        draws = zip(self.loc, self._warped, strict=True)
        locs = np.array([loc + np.interp(loc, own, usual - own) for loc, own in draws])
        log_mass = prior.log_density + np.log(np.diff(prior.edges))
        cuts = cuts_for(self._family, locs, self.scale, usual, log_mass)
        cells = Cells(prior, np.interp(cuts, usual, prior.edges))
        z = (self._warp(cells.moments[0]) - self.loc[..., None]) / self.scale[..., None]
        return within_cuts(cells, self._family.log_pdf(NUMPY, z))
