"""The piecewise-constant label prior, which BNI integrates over."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import find_cell, log_cell_integral
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors import histograms
from bpd_models.priors.histograms import even_edges
from bpd_models.priors.interface import (
    Seed,
    as_bounds,
    as_levels,
    require_scalar,
    rescaled,
    set_fields,
)
from bpd_models.priors.tally import Tally

Smoothing = Literal["adaptive", "histogram", "kde", "lds"]

# Stands for an empty cell: −inf would give NaN gradients.
_EMPTY = -1e30


@dataclass(frozen=True, eq=False, repr=False)
class Binned:
    """Scalar labels with density exp(log_density[j]) between edges[j] and edges[j + 1].

    The constructor normalises the density. `bounds` records limits that were stated, and `extent`
    the range of the labels that the prior was fitted to.

    >>> prior = Binned([0, 1, 3], np.log([4, 2]))
    >>> prior.mass.round(2), float(prior.quantile(0.75).round(2))
    (array([0.5, 0.5]), 2.0)
    """

    edges: np.ndarray
    log_density: np.ndarray
    bounds: np.ndarray | None = None
    extent: np.ndarray | None = None

    dim: ClassVar[int] = 1

    def __post_init__(self) -> None:
        edges = as_edges(self.edges)
        log_density = np.asarray(self.log_density, dtype=float)
        if log_density.shape != (len(edges) - 1,):
            raise ValueError(
                f"{len(edges)} edges make {len(edges) - 1} cells, but log_density has shape "
                f"{log_density.shape}"
            )
        total = np.logaddexp.reduce(log_density + np.log(np.diff(edges)))
        if not np.isfinite(total):
            raise ValueError("log_density must have no NaN or +inf, and some cell with mass")
        log_density = np.maximum(log_density - total, _EMPTY)
        set_fields(self, edges=edges, log_density=log_density, bounds=as_bounds(self.bounds))

    @classmethod
    def fit(
        cls,
        y: Any,
        *,
        bins: int | ArrayLike | None = None,
        smoothing: Smoothing = "adaptive",
        bandwidth: float | None = None,
        bounds: Any = None,
        mask: Any = None,
    ) -> "Binned":
        """Estimate the density of labels, given as an array or as a stream of batches.

        `smoothing="adaptive"` averages over histograms of every coarseness, and stays sharp at
        edges and spikes. `"histogram"`, `"kde"` and `"lds"` (label distribution smoothing) are the
        textbook estimates; the last two take a `bandwidth` in the labels' units.

        `bins` is a number of equal bins or their edges. By default the cells follow the labels
        (`"adaptive"`) or are 100 equal bins. Outer cells hold a wide component of mass 1/(n + 1),
        so that only `bounds` make a label impossible.
        """
        bounds = as_bounds(bounds)
        tally = Tally.of(y, mask, bounds)
        require_scalar(tally.dim, "Binned")
        if bandwidth is not None and smoothing not in ("kde", "lds"):
            raise ValueError(f"bandwidth= is for smoothing='kde' or 'lds', not {smoothing!r}")
        if bins is None and smoothing == "adaptive":
            edges, mass = histograms.adaptive_histogram(tally, bounds)
        else:
            edges = _requested_edges(tally, 100 if bins is None else bins, bounds)
            mass = _smoothed_counts(tally, edges, smoothing, bandwidth)
        cells = histograms.with_wide_component(edges, mass, tally.total, tally.core, bounds)
        return cls(*cells, bounds, tally.extent)

    def __repr__(self) -> str:
        return f"Binned({len(self.log_density)} cells, mean {self.mean:.4g}, sd {self.std:.4g})"

    @property
    def mass(self) -> np.ndarray:
        """The probability of each cell."""
        return np.exp(self.log_density) * np.diff(self.edges)

    @property
    def centres(self) -> np.ndarray:
        """The middle of each cell."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def mean(self) -> float:
        return float(np.average(self.centres, weights=self.mass))

    @property
    def std(self) -> float:
        squares = (self.centres - self.mean) ** 2 + np.diff(self.edges) ** 2 / 12
        return float(np.sqrt(self.mass @ squares))

    def log_prob(self, y: Array, ops: Ops = NUMPY) -> Array:
        xp = ops.xp
        y = np.asarray(y, dtype=float) if ops is NUMPY else y
        inside = (y >= self.edges[0]) & (y <= self.edges[-1])
        return xp.where(inside, self.log_density[find_cell(ops, self.edges, y)], -np.inf)

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        scale = ops.xp.ones_like(self.edges[0]) * scale
        return log_cell_integral(ops, GAUSSIAN, loc, scale, self.edges, self.log_density)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(y, dtype=float), self.edges, self._cumulative())

    def quantile(self, q: ArrayLike) -> np.ndarray:
        levels, cumulative = as_levels(q), self._cumulative()
        cell = np.searchsorted(cumulative, np.maximum(levels, np.finfo(float).tiny)) - 1
        share = np.maximum(levels - cumulative[cell], 0) / np.diff(cumulative)[cell]
        return self.edges[cell] + share * np.diff(self.edges)[cell]

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        return self.quantile(np.random.default_rng(random_state).random(n))

    def standardised(self, shift: Array, scale: Array) -> "Binned":
        edges, bounds, extent = rescaled(shift, scale, self.edges, self.bounds, self.extent)
        return Binned(edges, self.log_density, bounds, extent)

    def to_binned(self, edges: ArrayLike | None = None) -> "Binned":
        if edges is None:
            return self
        edges = as_edges(edges)
        pieces = np.union1d(edges, np.clip(self.edges, edges[0], edges[-1]))
        log_mass = self.log_prob((pieces[1:] + pieces[:-1]) / 2) + np.log(np.diff(pieces))
        merged = np.logaddexp.reduceat(log_mass, np.searchsorted(pieces, edges[:-1]))
        return Binned(edges, merged - np.log(np.diff(edges)), self.bounds, self.extent)

    def _cumulative(self) -> np.ndarray:
        cumulative = np.r_[0.0, np.cumsum(self.mass)]
        return cumulative / cumulative[-1]


def as_edges(edges: ArrayLike) -> np.ndarray:
    """The edges of cells, checked."""
    values = np.asarray(edges, dtype=float)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise ValueError("edges must be a list of two or more finite numbers")
    if not np.all(np.diff(values) > 0):
        raise ValueError("edges must increase strictly: sort them and drop repeats")
    return values


def _requested_edges(tally: Tally, bins: int | ArrayLike, bounds: np.ndarray | None) -> np.ndarray:
    if isinstance(bins, int | np.integer):
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        return even_edges(tally, int(bins), bounds)
    edges = as_edges(bins)
    if tally.values[0] < edges[0] or tally.values[-1] > edges[-1]:
        raise ValueError(
            f"the labels run from {tally.values[0]:g} to {tally.values[-1]:g}, but the bins only "
            f"from {edges[0]:g} to {edges[-1]:g}: extend the edges, or pass a number of bins"
        )
    return edges if bounds is None else np.unique(np.clip(edges, *bounds))


def _smoothed_counts(
    tally: Tally, edges: np.ndarray, smoothing: str, bandwidth: float | None
) -> np.ndarray:
    match smoothing:
        case "adaptive":
            return histograms.averaged_histogram(tally, edges)
        case "histogram":
            return histograms.cell_counts(tally, edges)
        case "kde":
            return histograms.kernel_smoothed(tally, edges, bandwidth)
        case "lds":
            return histograms.label_smoothed(tally, edges, bandwidth)
    raise ValueError(
        f"smoothing must be 'adaptive', 'histogram', 'kde' or 'lds', not {smoothing!r}"
    )
