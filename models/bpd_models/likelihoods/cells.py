"""Location-scale evidence times a label prior that is constant on each of several cells.

    p(y)  =  f((y − loc) / scale) / scale · prior(y) / Z

The evidence is integrated over each cell, not read off at its centre, so Z is exact however
sharp the evidence is.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN, Family


def log_cell_integral(
    ops: Ops, family: Family, loc: Array, scale: Array, edges: Array, log_density: Array
) -> Array:
    """log Z [..., n], which is BNI's term (Eq. 2.14), for edges [G + 1] and densities [G]."""
    z = (edges - loc[..., None]) / scale[..., None]
    return ops.logsumexp(family.log_masses(ops, z) + log_density, -1)


def find_cell(ops: Ops, edges: Array, y: Array) -> Array:
    """The cell that holds each label, or the nearest one."""
    return ops.xp.searchsorted(edges[1:-1], y, side="right")


def draw_cell(probabilities: Array, rng: np.random.Generator) -> Array:
    """One index [...] for each vector of probabilities [..., G]."""
    cumulative = np.cumsum(probabilities, axis=-1)
    threshold = rng.random(cumulative.shape[:-1]) * cumulative[..., -1]
    return np.sum(cumulative[..., :-1] <= threshold[..., None], axis=-1)


def mixture_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The law of total variance over the last axis, whose weights sum to one."""
    mean = np.vecdot(weights, means)
    return mean, np.vecdot(weights, variances + (means - mean[..., None]) ** 2)


def pick(values: Array, cell: Array) -> Array:
    """values[..., cell], with one index for each batch element."""
    rows = np.arange(values.size // values.shape[-1]).reshape(values.shape[:-1])
    return values.reshape(-1, values.shape[-1])[rows, cell]


@dataclass(frozen=True)
class Cells:
    """Shapes: `loc` [..., n], `edges` [G + 1] and `log_density` [G]."""

    ops: Ops
    loc: Array
    scale: Array
    edges: Array
    log_density: Array
    family: Family = GAUSSIAN

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return self.edges.shape[0]

    @cached_property
    def _z(self) -> Array:
        return (self.edges - self.loc[..., None]) * (1 / self.scale[..., None])

    @property
    def _log_heights(self) -> Array:
        return self.log_density[..., None, :]

    @cached_property
    def _log_weights(self) -> Array:
        return self.family.log_masses(self.ops, self._z) + self._log_heights

    @cached_property
    def log_normaliser(self) -> Array:
        return self.ops.logsumexp(self._log_weights, -1)

    @cached_property
    def _probabilities(self) -> Array:
        return np.exp(self._log_weights - self.log_normaliser[..., None])

    @cached_property
    def _below(self) -> Array:
        return np.cumsum(self._probabilities, axis=-1) - self._probabilities

    def log_prob(self, y: Array) -> Array:
        xp, cell = self.ops.xp, find_cell(self.ops, self.edges, y)
        evidence = self.family.log_pdf(self.ops, (y - self.loc) / self.scale) - xp.log(self.scale)
        inside = (y >= self.edges[0]) & (y <= self.edges[-1])
        return xp.where(inside, evidence + self.log_density[cell] - self.log_normaliser, -xp.inf)

    def cdf(self, y: Array) -> Array:
        y = np.clip(y, self.edges[0], self.edges[-1])
        cell = find_cell(self.ops, self.edges, y)
        part = self.family.log_mass(self.ops, pick(self._z, cell), (y - self.loc) / self.scale)
        part = np.exp(np.minimum(part + pick(self._log_heights, cell) - self.log_normaliser, 0.0))
        within = np.minimum(part, pick(self._probabilities, cell))
        return np.clip(pick(self._below, cell) + within, 0.0, 1.0)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = self.family.cell_moments(self._z)
        stretch = self.scale[..., None]
        centres = self.edges[:-1] + stretch * (mean - self._z[..., :-1])
        centres = np.clip(centres, self.edges[:-1], self.edges[1:])
        return mixture_moments(self._probabilities, centres, stretch**2 * variance)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(self.log_normaliser.shape))

    def quantile(self, u: Array) -> Array:
        cell = np.sum(self._below[..., 1:] < u[..., None], axis=-1)
        share = np.maximum(pick(self._probabilities, cell), 1e-300)
        within = np.clip((u - pick(self._below, cell)) / share, 0.0, 1.0)
        low, high = pick(self._z, cell), pick(self._z, cell + 1)
        z = self.family.truncated_quantile(low, high, within)
        y = self.edges[cell] + (z - low) * self.scale
        return np.clip(y, self.edges[cell], self.edges[cell + 1])
