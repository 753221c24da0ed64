"""The piecewise-constant label prior, which BNI integrates over."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.families import Family
from bpd_models.priors import histograms
from bpd_models.priors.atoms import Atoms
from bpd_models.priors.checks import as_bounds, require_scalar, set_fields
from bpd_models.priors.cumulative import Cumulative
from bpd_models.priors.mixed import EMPTY, MixedPrior
from bpd_models.priors.support import Support
from bpd_models.priors.tally import Tally

Smoothing = Literal["adaptive", "histogram", "kde", "lds"]

FINE_LATTICE = 1000
"""On a lattice of more points, a shared value is an atom as it would be among continuous labels."""

# Beside a density, an atom counts as one of this many equal bins of the labels' range.
_BINS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Binned(MixedPrior):
    """Scalar labels with density exp(log_density[j]) between edges[j] and edges[j + 1].

    The constructor normalises the density. With `atoms`, it describes the labels that are not
    listed there. `bounds` and `stated_edges` record what the user stated, and `LabelPrior` explains
    the other fields.

    >>> prior = Binned([0, 1, 3], np.log([4, 2]))
    >>> prior.mass.round(2), float(prior.quantile(0.75).round(2))
    (array([0.5, 0.5]), 2.0)
    >>> Binned.fit([0, 0, 0, 1] * 25).quantile([0.7, 0.8])
    array([0., 1.])
    """

    edges: np.ndarray
    log_density: np.ndarray
    bounds: np.ndarray | None = None
    extent: np.ndarray | None = None
    atoms: Atoms | None = None
    count: Array | None = None
    limits: np.ndarray | None = None
    stated_edges: np.ndarray | None = None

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
        log_density = np.maximum(log_density - total, EMPTY)
        set_fields(self, edges=edges, log_density=log_density, bounds=as_bounds(self.bounds))

    @classmethod
    def fit(
        cls,
        y: Any,
        *,
        weights: Any = None,
        bins: int | ArrayLike | None = None,
        smoothing: Smoothing = "adaptive",
        bandwidth: float | None = None,
        bounds: Any = None,
        mask: Any = None,
        open_ends: Any = False,
    ) -> "Binned":
        """Estimate the distribution of labels, given as an array or as a stream of batches.

        Whole numbers, ratings and values that many labels share become atoms. A whole-number
        weight counts as that many repeats. Each side gets a Pareto tail unless the labels end
        abruptly there, and always if `open_ends` (below, above) says that they go on.

        `smoothing="adaptive"` averages over histograms of every coarseness, and stays sharp at
        edges. `"histogram"`, `"kde"` and `"lds"` (label distribution smoothing) are the textbook
        estimates; the last two take a `bandwidth` in the labels' units. `bins` is a number of equal
        bins or their edges. By default the cells follow the labels (`"adaptive"`) or are 100 bins.
        """
        bounds = as_bounds(bounds)
        tally = Tally.of(y, mask, bounds, weights)
        require_scalar(tally.dim, "Binned")
        if bandwidth is not None and smoothing not in ("kde", "lds"):
            raise ValueError(f"bandwidth= is for smoothing='kde' or 'lds', not {smoothing!r}")
        support = Support.of(tally, open_ends)
        support = support.unshared() if support.n_points <= FINE_LATTICE else support
        stated = None
        if bins is None and smoothing == "adaptive":
            edges, mass = histograms.adaptive_histogram(support, bounds)
        else:
            edges = _requested_edges(support, 100 if bins is None else bins, bounds)
            if bins is None and bandwidth is None and support.n_points < 50:
                # Two default bins are less than a step of a short lattice, and must not blur it.
                bandwidth = support.n_points * support.step / 50
            mass = histograms.smoothed_counts(support.rest, edges, smoothing, bandwidth)
            # An empty bin among the labels is not impossible.
            among = np.diff(np.clip(edges, *support.labels.extent))
            mass = mass + 0.1 * among / among.sum()
            stated = None if bins is None else edges
            edges, mass = histograms.with_tails(edges, mass, support, bounds)
        fields = support.fields(mass.sum())
        prior = cls(edges, _log(mass / np.diff(edges)), bounds, stated_edges=stated, **fields)
        return prior.listed(support.labels.values)

    def __repr__(self) -> str:
        cells = f"{len(self.log_density)} cells" if self.atoms is None or self.atoms.rest else ""
        return f"Binned({cells}{self._describe_atoms()}, mean {self.mean:.4g}, sd {self.std:.4g})"

    @property
    def dim(self) -> int:
        return 1

    @property
    def mass(self) -> np.ndarray:
        """The probability of each cell, among the labels that are not listed atoms."""
        return np.exp(self.log_density) * np.diff(self.edges)

    @property
    def centres(self) -> np.ndarray:
        """The middle of each cell."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    @cached_property
    def atom_width(self) -> float:
        """The stretch of labels that a listed atom counts as, beside a density or other atoms."""
        assert self.atoms is not None
        low, high = Cumulative.of(self.edges, self.mass).quantile(np.array([0.01, 0.99]))
        spacing, points = self.atoms.spacing, self.atoms.points
        if not self.atoms.rest:
            return float(spacing or np.diff(points).min(initial=high - low))
        return float(max((high - low) / _BINS / max(len(points) / 2, 1), spacing))

    @cached_property
    def cumulative(self) -> Cumulative:
        return Cumulative.of(self.edges, self.mass, self.atoms)

    def standardised(self, shift: Array, scale: Array) -> "Binned":
        stated = None if self.stated_edges is None else (self.stated_edges - shift) / scale
        moved = self._rescaled_fields(shift, scale)
        # Rounding can merge edges that were very near.
        edges, last = np.unique((self.edges[::-1] - shift) / scale, return_index=True)
        log_density = self.log_density[len(self.edges) - 1 - last[:-1]]
        return replace(self, edges=edges, log_density=log_density, stated_edges=stated, **moved)

    def to_binned(self, edges: ArrayLike | None = None) -> "Binned":
        if edges is None:
            return self
        return rebinned(self, as_edges(edges), self._log_masses)

    def truncated(self, bounds: np.ndarray) -> "Binned":
        ends = self._narrowed(bounds)
        points = () if self.atoms is None else self.atoms.points
        edges = np.unique(np.clip(np.r_[self.edges, points], *ends))
        if self.atoms is not None and not self.atoms.rest:
            return replace(self, atoms=self.atoms.within(ends[0], ends[1], 0.0), bounds=ends)
        if len(edges) < 2:
            raise ValueError(f"the prior has no mass between {bounds[0]:g} and {bounds[1]:g}")
        return replace(self.to_binned(edges), bounds=ends)

    def pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The middle, the width and the probability of each cell, and then of each listed atom."""
        atoms = self.atoms or Atoms([], [], rest=1.0)
        widths = np.full(len(atoms.values), self.atom_width if len(atoms.values) else 0.0)
        mass = np.r_[atoms.rest * self.mass, atoms.masses]
        return np.r_[self.centres, atoms.points], np.r_[np.diff(self.edges), widths], mass

    def with_masses(self, masses: np.ndarray) -> "Binned":
        """A prior with other probabilities, up to a constant, for the same `pieces`."""
        cells, listed = np.split(masses, [len(self.log_density)])
        log_density = _log(cells / np.diff(self.edges)) if cells.any() else self.log_density
        atoms = self.atoms and replace(self.atoms, masses=listed, rest=cells.sum())
        return replace(self, log_density=log_density, atoms=atoms)

    def reweighted(self, log_weight: Callable[[np.ndarray], np.ndarray]) -> "Binned":
        """The prior times a function, which is read at the middle of each of its `pieces`."""
        labels, _, mass = self.pieces()
        if self.atoms is None:
            return replace(self, log_density=self.log_density + log_weight(labels))
        return self.with_masses(special.softmax(_log(mass) + log_weight(labels)))

    def flattened(self, kept: float, log_scale: bool = False) -> "Binned":
        """min(c, p), or min(c / y, p), normalised, with c such that it holds `kept` of the mass."""
        labels, room, mass = self.pieces()
        room = room / np.maximum(labels, 1e-9 * room) if log_scale else room
        # The mass that is kept is linear in c between the levels at which a piece fills up.
        levels = np.r_[0.0, np.unique(mass / room)]
        level = np.interp(kept, np.minimum(levels[:, None] * room, mass).sum(axis=1), levels)
        return self.with_masses(np.minimum(level * room, mass))

    def plus_flat(self, ends: np.ndarray, density: float, edges: ArrayLike = ()) -> "Binned":
        """The prior between two `ends`, plus a constant density, on cells with further `edges`."""
        cells = self.to_binned(np.unique(np.clip(np.r_[self.edges, edges, ends], *ends)))
        rest = 1.0 if cells.atoms is None else cells.atoms.rest
        heights = rest * np.exp(cells.log_density) + density
        atoms = cells.atoms and replace(cells.atoms, rest=heights @ np.diff(cells.edges))
        return replace(cells, log_density=np.log(heights), atoms=atoms)

    def listed(self, exact: ArrayLike = ()) -> "Binned":
        """The same prior with a short lattice listed atom by atom, at any `exact` values."""
        atoms = self.atoms
        if atoms is None or atoms.lattice is None or not atoms.rest:
            return self
        first, last = np.round(atoms.index(self.edges[[0, -1]]) + np.array([0.5, -0.5]))
        if last - first >= histograms.MOST_LISTED:
            return self
        places = np.union1d(np.arange(first, last + 1), np.round(atoms.index(atoms.points)))
        points = atoms.at(places)
        masses, values = np.exp(self._log_foreseen(points, NUMPY)), atoms.restored(points)
        known = np.round(atoms.index(np.asarray(exact)))
        values[np.isin(places, known)] = np.asarray(exact)[np.isin(known, places)]
        return replace(self, atoms=replace(atoms, values=values, masses=masses, rest=0.0))

    def spread(self) -> "Binned":
        """A prior without atoms, in which each has become a cell of the `atom_width`."""
        atoms = self.atoms
        if atoms is None or not len(atoms.values):
            return replace(self, atoms=None)
        half = self.atom_width / 2
        ends = np.r_[atoms.points - half, atoms.points + half]
        edges = np.unique(np.r_[ends, self.edges if atoms.rest else ()])
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-6 * half]
        centres = (edges[1:] + edges[:-1]) / 2
        density = (np.abs(centres[:, None] - atoms.points) < half) @ atoms.masses / (2 * half)
        density += atoms.rest * np.exp(self.log_unrounded(centres, NUMPY))
        return replace(self, edges=edges, log_density=_log(density), atoms=None)

    def cell_edges(self, n_cells: int) -> np.ndarray:
        """Edges of about `n_cells` cells (left, right] over the labels, each with some mass.

        The cells lie halfway between equal masses and equal widths, so that both the crowd and the
        tails are resolved. An atom among continuous labels is alone in a narrow cell, and a short
        list of atoms gets a cell each. Treat the first and the last cell as open-ended.
        """
        if n_cells < 1:
            raise ValueError(f"n_cells must be at least 1, not {n_cells}")
        atoms, count = self.atoms, 1e3 if self.count is None else float(self.count)
        low, high = self.quantile([0.0, 1.0]) if self.extent is None else self.extent
        flat = self.flattened(min(10 / count, 0.5))
        grid = np.union1d(self.edges, self.spread().edges)
        position = replace(self, atoms=None) if atoms is None or atoms.rest else self.spread()
        position = position.cdf(grid) + flat.spread().cdf(grid)
        cuts = np.interp(np.linspace(0, 2, n_cells + 1)[1:-1], position, grid)
        if atoms is not None and not atoms.rest:
            middles = (atoms.points[1:] + atoms.points[:-1]) / 2
            kept = np.searchsorted(atoms.points[1:], atoms.just_above(cuts))
            among = np.sum((atoms.points >= low) & (atoms.points <= high))
            cuts = middles if among <= n_cells else np.r_[middles, np.inf][kept]
        elif atoms is not None:
            margin = atoms.spacing / 2 or 2e-4 * self.atom_width
            cuts = np.r_[atoms.edge_above(cuts), atoms.points - margin, atoms.points + margin]
        cuts = np.unique(cuts[(cuts > low) & (cuts < high)])
        below = self.cdf(cuts)
        cuts = cuts[(np.diff(below, prepend=0.0) > 1e-14) & (below < 1 - 1e-14)]
        half = 0.0 if atoms is None else atoms.spacing / 2
        return np.r_[low - half, cuts, high + half]

    def log_unrounded(self, y: Array, ops: Ops) -> Array:
        inside = (y >= self.edges[0]) & (y <= self.edges[-1])
        return ops.xp.where(inside, self.log_density[find_cell(ops, self.edges, y + 0)], -np.inf)

    def _log_continuous(self, y: Array, ops: Ops) -> Array:
        if self.atoms is None or self.atoms.lattice is None:
            return self.log_unrounded(y, ops)
        return self.log_unrounded(y, ops) + ops.xp.log(self.atoms.spacing)

    def _log_overlap(
        self, ops: Ops, loc: Array, scale: Array, family: Family, around: Array | None = None
    ) -> Array:
        """BNI's term (Eq. 2.14). The evidence is integrated over each cell, however sharp it is."""
        if around is not None and self.atoms is not None:
            z, half = (around - loc) / scale, self.atoms.spacing / (2 * scale)
            return self.log_unrounded(around, ops) + family.log_mass(ops, z - half, z + half)
        return ops.logsumexp(self.log_overlaps(ops, loc, scale, family), -1)

    def log_overlaps(self, ops: Ops, loc: Array, scale: Array, family: Family) -> Array:
        """Each cell's term [..., G] of the normaliser."""
        z = (self.edges - loc[..., None]) / (ops.xp.ones_like(self.edges[0]) * scale)[..., None]
        return family.log_masses(ops, z) + self.log_density

    def _log_masses(self, edges: np.ndarray) -> np.ndarray:
        pieces = np.union1d(edges, np.clip(self.edges, edges[0], edges[-1]))
        log_mass = self.log_unrounded((pieces[1:] + pieces[:-1]) / 2, NUMPY)
        log_mass = log_mass + np.log(np.diff(pieces))
        return np.logaddexp.reduceat(log_mass, np.searchsorted(pieces, edges[:-1]))


def find_cell(ops: Ops, edges: Array, y: Array) -> Array:
    """The cell that holds each label, or the nearest one."""
    return ops.xp.searchsorted(edges[1:-1], y, side="right")


def rebinned(
    prior: MixedPrior, edges: np.ndarray, log_masses: Callable[[np.ndarray], np.ndarray]
) -> Binned:
    """A prior between the outer `edges`, given its continuous part's log masses between any edges.

    On a lattice the edges move to the midpoints between its points.
    """
    atoms, (low, high) = prior.atoms, edges[[0, -1]]
    if atoms is not None and atoms.lattice is not None:
        edges = snapped(edges, atoms)
    log_mass = log_masses(edges)
    total = np.logaddexp.reduce(log_mass)
    if atoms is not None:
        atoms = atoms.within(low, high, np.exp(total))
        log_mass = log_mass if atoms.rest else np.log(np.diff(edges))
    elif total < EMPTY / 2:
        raise ValueError(f"the prior has no mass between {low:g} and {high:g}")
    log_density = log_mass - np.log(np.diff(edges))
    return Binned(edges, log_density, prior.bounds, prior.extent, atoms, prior.count, prior.limits)


def snapped(edges: np.ndarray, atoms: Atoms) -> np.ndarray:
    """Edges midway between lattice points, whose cells hold the points of cells [left, right)."""
    moved = np.unique(np.r_[atoms.edge_below(edges[:-1]), atoms.edge_above(edges[-1])])
    if len(moved) < 2:
        raise ValueError(f"the prior has no mass between {edges[0]:g} and {edges[-1]:g}")
    return moved


def as_edges(edges: ArrayLike) -> np.ndarray:
    """The edges of cells, checked."""
    values = np.asarray(edges, dtype=float)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise ValueError("edges must be a list of two or more finite numbers")
    if not np.all(np.diff(values) > 0):
        raise ValueError("edges must increase strictly: sort them and drop repeats")
    return values


def _log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)


def _requested_edges(
    support: Support, bins: int | ArrayLike, bounds: np.ndarray | None
) -> np.ndarray:
    labels = support.labels
    if isinstance(bins, int | np.integer):
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        edges = histograms.even_edges(labels, int(bins), support.step)
        return edges if bounds is None or support.step else np.unique(np.clip(edges, *bounds))
    edges = as_edges(bins)
    if labels.values[0] < edges[0] or labels.values[-1] > edges[-1]:
        raise ValueError(
            f"the labels run from {labels.values[0]:g} to {labels.values[-1]:g}, but the bins only "
            f"from {edges[0]:g} to {edges[-1]:g}: extend the edges, or pass a number of bins"
        )
    edges = edges if bounds is None else np.unique(np.clip(edges, *bounds))
    return snapped(edges, Atoms([], [], 1.0, support.lattice)) if support.step else edges
