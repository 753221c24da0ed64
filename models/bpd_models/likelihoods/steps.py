"""Distributions that are known cell by cell: a histogram, and step evidence times a label prior.

Both serve prediction only, and take NumPy arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.cells import draw_cell, find_cell, mixture_moments, pick
from bpd_models.priors import Atoms, Binned

# A cell with less prior mass than this has none: a cdf near one is no more accurate.
_EMPTY = 1e-14


@dataclass(frozen=True)
class CellEvidence:
    """p(y) ∝ exp(log_evidence[..., n, k]) · prior(y) for y in (cuts[k − 1], cuts[k]].

    `cuts` are [K − 1], or [n, K − 1] if they differ by row. They are sorted, a tie makes an empty
    cell, and the two outer cells are open-ended.
    """

    prior: Binned
    cuts: Array
    log_evidence: Array

    row_fields: ClassVar[tuple[str, ...]] = ("log_evidence",)

    @property
    def width(self) -> int:
        return self.cuts.shape[-1] + 1

    @property
    def atoms(self) -> Atoms | None:
        return self.prior.atoms

    @cached_property
    def _cells(self) -> "_PriorCells":
        return _PriorCells(self.prior, self.cuts)

    @cached_property
    def _log_joint(self) -> Array:
        """log (evidence · prior) in each cell, less the greatest, in the evidence's precision."""
        with np.errstate(divide="ignore"):
            joint = self.log_evidence + np.log(self._cells.mass.astype(self.log_evidence.dtype))
        joint -= joint.max(axis=-1, keepdims=True)
        return joint

    @cached_property
    def _distribution(self) -> "CellProbabilities":
        return CellProbabilities.of(self._cells, np.exp(self._log_joint))

    def log_prob(self, y: Array) -> Array:
        total = np.exp(self._log_joint).sum(axis=-1, dtype=float)
        return self._cells.log_prob(y, lambda cell: pick(self._log_joint, cell) - np.log(total))

    def cdf(self, y: Array) -> Array:
        return self._distribution.cdf(y)

    def moments(self) -> tuple[Array, Array]:
        return self._distribution.moments()

    def quantile(self, u: Array) -> Array:
        return self._distribution.quantile(u)

    def sample(self, rng: np.random.Generator) -> Array:
        return self._distribution.sample(rng)

    def mixed(self) -> "CellProbabilities":
        """The average over the first axis."""
        weights = np.exp(self._log_joint)
        totals = np.einsum("...k->...", weights)
        mixture = np.einsum("d...,d...k->...k", 1 / totals, weights)
        return CellProbabilities.of(self._cells, mixture[None])


@dataclass(frozen=True)
class _PriorCells:
    """A label prior, parted at some cuts [..., K − 1]."""

    prior: Binned
    cuts: Array

    @cached_property
    def below(self) -> Array:
        """The cdf [..., K + 1] at the cells' edges."""
        return _padded(self.prior.cdf(self.cuts), 0.0, 1.0)

    @cached_property
    def mass(self) -> Array:
        mass = np.diff(self.below)
        return np.multiply(mass, mass > _EMPTY, out=mass)

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance [..., K] within each cell."""
        edges = _padded(self.cuts, -np.inf, np.inf)
        mass = np.maximum(self.mass, _EMPTY)
        first, second = (np.diff(each) / mass for each in self.prior.partial_moments(edges))
        # Differences lose digits in cells with very little mass.
        edges = np.clip(edges, *self.prior.quantile([0.0, 1.0]), out=edges)
        means = np.minimum(np.maximum(first, edges[..., :-1]), edges[..., 1:])
        return means, np.minimum(np.maximum(second - means**2, 0.0), np.diff(edges) ** 2 / 4)

    def log_prob(self, y: Array, of_cell: Callable[[Array], Array]) -> Array:
        """Of labels that follow the prior within cells, given the log probability `of_cell`."""
        prior, cell = self.prior, np.count_nonzero(self.cuts < y[..., None], axis=-1)
        if prior.atoms is not None:
            # An atom that a cut misses only by rounding is where the prior's cdf put it.
            cell = np.where(prior.is_atom(y), self.at(prior.cdf(y)), cell)
        mass = pick(self.mass, cell)
        ratio = of_cell(cell) - np.log(np.maximum(mass, _EMPTY))
        return np.where(mass > 0, ratio, 0.0) + prior.log_prob(y)

    def at(self, level: Array) -> Array:
        """The cell in which the cdf reaches a level."""
        return np.count_nonzero(self.below[..., 1:-1] < level[..., None] - _EMPTY / 2, axis=-1)


@dataclass(frozen=True)
class CellProbabilities:
    """Cells with the `probabilities` [..., n, K], within which labels follow the prior."""

    cells: _PriorCells
    probabilities: Array

    @classmethod
    def of(cls, cells: _PriorCells, weights: Array) -> "CellProbabilities":
        weights = weights.astype(float)
        return cls(cells, weights / weights.sum(axis=-1, keepdims=True))

    @property
    def width(self) -> int:
        return self.probabilities.shape[-1]

    @property
    def atoms(self) -> Atoms | None:
        return self.cells.prior.atoms

    @cached_property
    def _up_to(self) -> Array:
        return np.cumsum(self.probabilities, axis=-1)

    def log_prob(self, y: Array) -> Array:
        return self.cells.log_prob(y, lambda cell: np.log(pick(self.probabilities, cell) + 1e-300))

    def cdf(self, y: Array) -> Array:
        cells = self.cells
        cell = cells.at(level := cells.prior.cdf(y))
        share = (level - pick(cells.below, cell)) / np.maximum(pick(cells.mass, cell), _EMPTY)
        return np.minimum(self._below(cell) + pick(self.probabilities, cell) * share.clip(0, 1), 1)

    def moments(self) -> tuple[Array, Array]:
        return mixture_moments(self.probabilities, *self.cells.moments)

    def quantile(self, u: Array) -> Array:
        cells, u = self.cells, np.clip(u, 1e-300, self._up_to[..., -1] - _EMPTY)
        cell = np.argmax(self._up_to >= u[..., None], axis=-1)
        share = (u - self._below(cell)) / pick(self.probabilities, cell)
        # The level at the cell's start belongs to the cell before it.
        within = np.maximum(np.minimum(share, 1.0) * pick(cells.mass, cell), _EMPTY / 2)
        level = pick(cells.below, cell) + within
        return cells.prior.quantile(np.minimum(level, pick(cells.below, cell + 1)))

    def sample(self, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(self.probabilities.shape[:-1]))

    def _below(self, cell: Array) -> Array:
        return pick(self._up_to, cell - 1) * (cell > 0)


def _padded(values: Array, first: float, last: float) -> Array:
    padded = np.empty((*values.shape[:-1], values.shape[-1] + 2))
    padded[..., 0], padded[..., 1:-1], padded[..., -1] = first, values, last
    return padded


@dataclass(frozen=True)
class Histogram:
    """Constant between `edges` [G + 1], with unnormalised `log_density` [..., n, G]. NumPy only."""

    edges: Array
    log_density: Array

    row_fields: ClassVar[tuple[str, ...]] = ("log_density",)

    @property
    def width(self) -> int:
        return len(self.edges)

    @cached_property
    def _log_pdf(self) -> Array:
        total = NUMPY.logsumexp(self.log_density + np.log(np.diff(self.edges)), -1)
        return self.log_density - total[..., None]

    @cached_property
    def _probabilities(self) -> Array:
        return np.exp(self._log_pdf) * np.diff(self.edges)

    @cached_property
    def _below(self) -> Array:
        return np.cumsum(self._probabilities, axis=-1) - self._probabilities

    def log_prob(self, y: Array) -> Array:
        inside = (y >= self.edges[0]) & (y <= self.edges[-1])
        return np.where(inside, pick(self._log_pdf, find_cell(NUMPY, self.edges, y)), -np.inf)

    def cdf(self, y: Array) -> Array:
        y = np.clip(y, self.edges[0], self.edges[-1])
        cell = find_cell(NUMPY, self.edges, y)
        part = np.exp(pick(self._log_pdf, cell)) * (y - self.edges[cell])
        return np.clip(pick(self._below, cell) + part, 0.0, 1.0)

    def moments(self) -> tuple[Array, Array]:
        widths = np.diff(self.edges)
        return mixture_moments(self._probabilities, self.edges[:-1] + widths / 2, widths**2 / 12)

    def sample(self, rng: np.random.Generator) -> Array:
        cell = draw_cell(self._probabilities, rng)
        return rng.uniform(self.edges[cell], self.edges[cell + 1])
