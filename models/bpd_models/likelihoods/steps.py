"""Distributions that are known cell by cell: a histogram, and step evidence times a label prior.

Both serve prediction only, and take NumPy arrays.
"""

from dataclasses import dataclass, replace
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
    def _prior_below(self) -> Array:
        """The prior's cdf [..., K + 1] at the cells' edges."""
        return _padded(self.prior.cdf(self.cuts), 0.0, 1.0)

    @cached_property
    def _prior_mass(self) -> Array:
        mass = np.diff(self._prior_below)
        return np.where(mass > _EMPTY, mass, 0.0)

    @cached_property
    def _log_ratio(self) -> Array:
        """log p / prior in each cell, and 0 where the prior has no mass."""
        has_mass = self._prior_mass > 0
        log_mass = np.log(self._prior_mass, out=np.full(has_mass.shape, -np.inf), where=has_mass)
        log_total = NUMPY.logsumexp(self.log_evidence + log_mass, -1)
        return np.where(has_mass, self.log_evidence - log_total[..., None], 0.0)

    @cached_property
    def _probabilities(self) -> Array:
        return np.exp(self._log_ratio) * self._prior_mass

    @cached_property
    def _below(self) -> Array:
        return _padded(np.cumsum(self._probabilities[..., :-1], axis=-1), 0.0, 1.0)

    def _cell_at(self, level: Array) -> Array:
        """The cell in which the prior's cdf reaches a level."""
        return np.sum(self._prior_below[..., 1:-1] < level[..., None] - _EMPTY / 2, axis=-1)

    def log_prob(self, y: Array) -> Array:
        cell = np.sum(self.cuts < y[..., None], axis=-1)
        if self.atoms is not None:
            # An atom that a cut misses only by rounding is where the prior's cdf put it.
            cell = np.where(self.prior.is_atom(y), self._cell_at(self.prior.cdf(y)), cell)
        return pick(self._log_ratio, cell) + self.prior.log_prob(y)

    def cdf(self, y: Array) -> Array:
        cell = self._cell_at(level := self.prior.cdf(y))
        part = np.clip(level - pick(self._prior_below, cell), 0.0, pick(self._prior_mass, cell))
        return np.minimum(pick(self._below, cell) + np.exp(pick(self._log_ratio, cell)) * part, 1.0)

    def moments(self) -> tuple[Array, Array]:
        ends = self.prior.quantile([0.0, 1.0])
        edges = _padded(self.cuts, -np.inf, np.inf)
        partial = np.diff(self.prior.partial_moments(edges))
        first, second = partial / np.maximum(self._prior_mass, _EMPTY)
        # Differences lose digits in cells with very little mass.
        edges = np.clip(edges, *ends)
        means = np.clip(first, edges[..., :-1], edges[..., 1:])
        variances = np.clip(second - means**2, 0.0, np.diff(edges) ** 2 / 4)
        return mixture_moments(self._probabilities, means, variances)

    def quantile(self, u: Array) -> Array:
        u = np.clip(u, 1e-300, np.sum(self._probabilities, axis=-1) - _EMPTY)
        cell = np.sum(self._below[..., 1:-1] < u[..., None], axis=-1)
        share = (u - pick(self._below, cell)) / np.maximum(pick(self._probabilities, cell), 1e-300)
        # The level at the cell's start belongs to the cell before it.
        within = np.maximum(np.minimum(share, 1.0) * pick(self._prior_mass, cell), _EMPTY / 2)
        level = pick(self._prior_below, cell) + within
        return self.prior.quantile(np.minimum(level, pick(self._prior_below, cell + 1)))

    def sample(self, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(self.log_evidence.shape[:-1]))

    def mixed(self) -> "CellEvidence":
        """The average over the first axis, which is again constant on the cells."""
        if len(self.log_evidence) == 1:
            return replace(self)
        return replace(self, log_evidence=NUMPY.logsumexp(self._log_ratio, 0)[None])


def _padded(values: Array, first: float, last: float) -> Array:
    ones = np.ones((*values.shape[:-1], 1))
    return np.concatenate([first * ones, values, last * ones], axis=-1)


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
