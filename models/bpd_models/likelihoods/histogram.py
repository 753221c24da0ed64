"""A density given row by row on a grid, for predictors that are known only numerically."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.cells import draw_cell, find_cell, mixture_moments, pick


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
