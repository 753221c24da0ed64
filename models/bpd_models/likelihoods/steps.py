"""Distributions that are known cell by cell: a histogram, and step evidence times a label prior.

Both serve prediction only, and take NumPy arrays.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.cells import draw_cell, find_cell, mixture_moments, pick
from bpd_models.priors import Atoms, Binned


@dataclass(frozen=True)
class CellEvidence:
    """p(y) ∝ exp(log_evidence[..., n, k]) · prior(y) for y in (cuts[k − 1], cuts[k]].

    There are K − 1 `cuts`, and the two outer cells are open-ended.
    """

    prior: Binned
    cuts: Array
    log_evidence: Array

    row_fields: ClassVar[tuple[str, ...]] = ("log_evidence",)

    @property
    def width(self) -> int:
        return len(self.cuts) + 1

    @property
    def atoms(self) -> Atoms | None:
        return self.prior.atoms

    @cached_property
    def _prior_below(self) -> Array:
        return np.r_[0.0, self.prior.cdf(self.cuts), 1.0]

    @cached_property
    def _prior_mass(self) -> Array:
        mass = np.diff(self._prior_below)
        return np.where(mass > 1e-14, mass, 0.0)

    @cached_property
    def _log_ratio(self) -> Array:
        """log p / prior in each cell, and 0 where the prior has no mass."""
        has_mass = self._prior_mass > 0
        terms = self.log_evidence[..., has_mass] + np.log(self._prior_mass[has_mass])
        return np.where(has_mass, self.log_evidence - NUMPY.logsumexp(terms, -1)[..., None], 0.0)

    @cached_property
    def _probabilities(self) -> Array:
        return np.exp(self._log_ratio) * self._prior_mass

    @cached_property
    def _below(self) -> Array:
        return np.cumsum(self._probabilities, axis=-1) - self._probabilities

    def _cell(self, y: Array) -> Array:
        below = y if self.atoms is None else np.where(self.prior.is_atom(y), self.atoms.just_below(y), y)
        return np.searchsorted(self.cuts, below)

    def log_prob(self, y: Array) -> Array:
        return pick(self._log_ratio, self._cell(y)) + self.prior.log_prob(y)

    def cdf(self, y: Array) -> Array:
        cell = self._cell(y)
        part = np.clip(self.prior.cdf(y) - self._prior_below[cell], 0.0, self._prior_mass[cell])
        return np.minimum(pick(self._below, cell) + np.exp(pick(self._log_ratio, cell)) * part, 1.0)

    def moments(self) -> tuple[Array, Array]:
        ends = self.prior.quantile([0.0, 1.0])
        partial = np.diff(self.prior.partial_moments(np.r_[self.cuts, np.inf]), prepend=0.0)
        first, second = partial / np.maximum(self._prior_mass, 1e-14)
        edges = np.clip(np.r_[ends[0], self.cuts, ends[1]], *ends)
        means = np.clip(first, edges[:-1], edges[1:])
        variances = np.clip(second - means**2, 0.0, np.diff(edges) ** 2 / 4)
        return mixture_moments(self._probabilities, means, variances)

    def quantile(self, u: Array) -> Array:
        cell = np.sum(self._below[..., 1:] < u[..., None], axis=-1)
        cell = np.minimum(cell, np.flatnonzero(self._prior_mass)[-1])
        share = (u - pick(self._below, cell)) / np.maximum(pick(self._probabilities, cell), 1e-300)
        # The level at the cell's start belongs to the cell before it.
        within = np.maximum(np.minimum(share, 1.0) * self._prior_mass[cell], 5e-15)
        return self.prior.quantile(np.minimum(self._prior_below[cell] + within, 1.0))

    def sample(self, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(self.log_evidence.shape[:-1]))

    def mixed(self) -> "CellEvidence":
        """The average over the first axis, which is again constant on the cells."""
        return CellEvidence(self.prior, self.cuts, NUMPY.logsumexp(self._log_ratio, 0)[None])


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
