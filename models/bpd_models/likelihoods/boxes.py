"""Normal evidence for a few label dimensions, times a function that is constant on boxes.

The evidence factorises, so its mass in a box is a product of one-dimensional masses, and the sum
over boxes is a chain of matrix products.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import N_CUTS, CellEvidence, Cells, Product, cuts_for, within_cuts
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.likelihoods.joint import Joint
from bpd_models.likelihoods.normal import DiagonalNormal
from bpd_models.priors import Uniform
from bpd_models.priors.binned import find_cell

_CELLS_PER_AXIS = {2: 64, 3: 28, 4: 13}
# The sums run on probabilities, so no box may be so unlikely that it underflows.
_LEAST_LOG_DENSITY = -200.0


def cells_per_axis(dim: int, what: str, alternative: str) -> int:
    """How finely a grid in `dim` dimensions is cut. Larger grids are refused."""
    if dim not in _CELLS_PER_AXIS:
        raise ValueError(
            f"{what} needs a grid over the labels, which in {dim} dimensions would have "
            f"13^{dim} cells or more; the limit is {max(_CELLS_PER_AXIS)} dimensions: {alternative}"
        )
    return _CELLS_PER_AXIS[dim]


@dataclass(frozen=True, eq=False)
class Grid:
    """`edges` holds D arrays [G_d + 1]. `log_density` [G_1, ..., G_D] is up to a constant."""

    edges: tuple[Array, ...]
    log_density: Array


@dataclass(frozen=True)
class Boxes(Product):
    """`loc` is [..., n, D], and `scale` broadcasts against it."""

    ops: Ops
    loc: Array
    scale: Array
    grid: Grid

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return self.grid.log_density[0].size + N_CUTS

    @cached_property
    def _log_density(self) -> Array:
        xp, log_density = self.ops.xp, self.grid.log_density
        return xp.clip(log_density - xp.max(log_density), min=_LEAST_LOG_DENSITY)

    @cached_property
    def _axes(self) -> list[tuple[Array, Array]]:
        """`loc` and `scale` [..., n, 1] of each dimension."""
        scale = self.scale * self.ops.xp.ones_like(self.loc)
        return [(self.loc[..., d, None], scale[..., d, None]) for d in range(self.loc.shape[-1])]

    @cached_property
    def _masses(self) -> tuple[list[Array], Array]:
        """Each axis's masses [..., n, G_d] over their total, and the log product of the totals."""
        shares, log_total = [], 0.0
        for edges, (loc, scale) in zip(self.grid.edges, self._axes, strict=True):
            log_masses = GAUSSIAN.log_masses(self.ops, (edges - loc) / scale)
            total = self.ops.logsumexp(log_masses, -1)
            shares.append(self.ops.xp.exp(log_masses - total[..., None]))
            log_total = log_total + total
        return shares, log_total

    def _along(self, kept: int, shares: list[Array]) -> Array:
        """The density [..., n, G] along one axis, averaged over the `shares` on the others."""
        xp = self.ops.xp
        first, *others = (share for d, share in enumerate(shares) if d != kept)
        density = xp.moveaxis(xp.exp(self._log_density), kept, -1)
        summed = first @ xp.reshape(density, (first.shape[-1], -1))
        for share in others:
            summed = (share[..., None, :] @ xp.reshape(summed, (*share.shape, -1)))[..., 0, :]
        return summed

    def log_prob(self, y: Array) -> Array:
        xp, (shares, log_total) = self.ops.xp, self._masses
        log_normaliser = log_total + xp.log(xp.sum(shares[0] * self._along(0, shares), axis=-1))
        columns = list(zip(self.grid.edges, (y[:, d] + 0 for d in range(y.shape[1])), strict=True))
        box = tuple(find_cell(self.ops, edges, column) for edges, column in columns)
        inside = xp.all(
            xp.stack([(v >= edges[0]) & (v <= edges[-1]) for edges, v in columns]), axis=0
        )
        evidence = DiagonalNormal(self.ops, self.loc, self.scale).log_prob(y)
        return xp.where(inside, evidence + self._log_density[box] - log_normaliser, -xp.inf)

    def sample(self, rng: np.random.Generator) -> Array:
        """One coordinate after another, each given the cells of those before it."""
        shares, drawn = list(self._masses[0]), []
        for d, edges in enumerate(self.grid.edges):
            drawn.append(self._column(d, shares).sample(rng))
            shares[d] = np.eye(len(edges) - 1)[find_cell(NUMPY, edges, drawn[-1])]
        return np.stack(drawn, axis=-1)

    @cached_property
    def summary(self) -> Joint:
        shares = self._masses[0]
        return Joint(NUMPY, tuple(self._column(d, shares) for d in range(len(shares))))

    def _column(self, d: int, shares: list[Array]) -> CellEvidence:
        """One coordinate, whose density [..., n, G] differs by row and so joins the evidence."""
        edges, (loc, scale), density = self.grid.edges[d], self._axes[d], self._along(d, shares)
        usual = np.log(density.reshape(-1, *density.shape[-2:]).mean(axis=0) * np.diff(edges))
        cuts = cuts_for(GAUSSIAN, loc[..., 0], scale[..., 0], edges, usual)
        cuts = np.sort(np.hstack([cuts, np.clip(edges, cuts[:, :1], cuts[:, -1:])]))
        cells = Cells(Uniform(edges[0], edges[-1]), cuts)
        points = cells.moments[0]
        box = np.broadcast_to(find_cell(NUMPY, edges, points), (*loc.shape[:-1], points.shape[-1]))
        heights = np.take_along_axis(np.log(density), box, axis=-1)
        return within_cuts(cells, heights + GAUSSIAN.log_pdf(NUMPY, (points - loc) / scale))
