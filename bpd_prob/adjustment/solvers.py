"""The adjusted distribution and its mode: tabulated for scalar labels, on a grid for vectors."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.boxes import Boxes, Grid, cells_per_axis
from bpd_models.likelihoods.reweighted import (
    MeanMatched,
    Reweighted,
    evidence_for,
    log_train_density,
)
from bpd_models.priors import Binned, Independent, LabelPrior

_PROBES, _KNOTS = 2048, 1024
_PAIRS = 2**20
_REFINEMENTS = 10


@dataclass(frozen=True, eq=False)
class ScalarAdjustment:
    """Normal(y; pred, noise²) · ratio(y), where `ratio` is target / train for standardised labels.

    `target` is None where the ratio only gives the prediction the labels' atoms and limits.
    """

    ratio: Binned
    target: LabelPrior | None
    train: LabelPrior
    noise: np.ndarray
    floor: float

    def likelihood(self, pred: np.ndarray) -> Reweighted:
        """The distributions of predictions [n], with batch shape [1, n]."""
        return Reweighted(NUMPY, pred[None], self.noise.reshape(1, 1), self.ratio)

    def mode(self, pred: np.ndarray) -> np.ndarray:
        """The paper's TTA (Eq. 2.15): the most probable label.

        Against an atom, a density counts with the probability of a stretch as long as the noise.
        """
        atoms = self.ratio.atoms
        if atoms is None:
            return self._density_mode(pred, self.noise)
        pred, noise = evidence_for(self.ratio, pred, self.noise)
        labels, heights = atoms.points, np.log(atoms.masses)
        if atoms.lattice is not None:
            heights = self.ratio.log_prob(labels)
        best, score = np.zeros_like(pred), np.full(pred.shape, -np.inf)
        candidates = list(zip(labels, heights, strict=True))
        if atoms.rest:
            own = atoms.rounded(self._density_mode(pred, noise))
            stretch = 0.0 if atoms.spacing else np.log(noise)
            candidates.append((own, self.ratio.log_prob(own) + stretch))
        for label, height in candidates:
            each = height - 0.5 * ((label - pred) / noise) ** 2
            best, score = np.where(each > score, label, best), np.maximum(each, score)
        return best

    def _density_mode(self, pred: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The mode of the continuous part, without comparing every prediction with every probe.

        With r = log(target / train), the mode maximises pred·y − g(y) for g = y²/2 − noise² r. It
        is the point where the convex hull of g has slope `pred`, and the hull's slopes are the
        isotonic regression of g's.
        """
        cells = replace((self.target or self.ratio).to_binned(), atoms=None)
        low, high = (self.target or self.train).to_binned().spread().quantile([1e-3, 1 - 1e-3])
        # A pair of probes at each edge lets the target jump there.
        nudge = 1e-4 * np.minimum(np.diff(cells.edges), high - low)
        inside = np.r_[cells.edges[:-1] + nudge, cells.edges[1:] - nudge]
        reach = (high - low) * np.geomspace(1e-3, 1e6, _PROBES)
        spread = np.r_[low - reach, np.linspace(low, high, _PROBES), high + reach]
        probes = np.union1d(spread.clip(inside.min(), inside.max()), inside)
        # Cells would turn a smooth target into steps, at whose edges the mode would stick.
        exact = self.target if self.target is not None and self.target.atoms is None else cells
        log_ratio = np.maximum(exact.log_prob(probes), -1e6)
        if self.target is not None and not isinstance(self.ratio, MeanMatched):
            log_ratio -= log_train_density(self.train, probes, self.noise, self.floor)
        gaps, middles = np.diff(probes), (probes[1:] + probes[:-1]) / 2
        slopes = middles - noise**2 * np.diff(log_ratio) / gaps
        slopes = isotonic_regression(slopes, weights=gaps).x
        ends = slopes[[0, -1]] + gaps[[0, -1]] * [-0.5, 0.5]
        return np.interp(
            pred, np.r_[ends[0], slopes, ends[1]], np.r_[probes[0], middles, probes[-1]]
        )

    def tabulated(self, point: Callable[[np.ndarray], np.ndarray], pred: np.ndarray) -> np.ndarray:
        """`point(pred)`, interpolated between knots if there are many predictions.

        A point rises with the prediction, so between two knots on one atom it is that atom. Rows
        between a knot on an atom and one that differs from it are computed exactly.
        """
        if len(pred) <= 2 * _KNOTS:
            return point(pred)
        bulk = np.clip(
            (self.target or self.train).quantile([1e-3, 1 - 1e-3]), pred.min(), pred.max()
        )
        # The adjustment changes quickly near the labels, and ever more slowly away from them.
        reach = np.arcsinh(
            [(pred.min() - bulk[0]) / self.noise, (pred.max() - bulk[1]) / self.noise]
        )
        outside = bulk + self.noise * np.sinh(np.linspace(0, 1, _KNOTS // 2)[:, None] * reach)
        knots = np.union1d(np.linspace(bulk[0], bulk[1], _KNOTS), outside)
        values, atoms = point(knots), self.ratio.atoms
        found = np.interp(pred, knots, values)
        if atoms is None:
            return found
        is_atom = atoms.contains(values)
        if is_atom.all() and np.ptp(values) > _KNOTS * atoms.spacing > 0:
            return atoms.rounded(found)
        jumps = (is_atom[1:] | is_atom[:-1]) & (values[1:] != values[:-1])
        if (unsure := jumps[np.searchsorted(knots[1:-1], pred)] if len(jumps) else jumps).any():
            found[unsure] = point(pred[unsure])
        return found


@dataclass(frozen=True, eq=False)
class ColumnAdjustment:
    """Vector labels whose coordinates are independent under both priors, and are adjusted alone."""

    columns: tuple[ScalarAdjustment, ...]

    def likelihood(self, pred: np.ndarray) -> Reweighted:
        """The distributions of predictions [n, D], with batch shape [1, n]."""
        noise = np.array([column.noise for column in self.columns])
        return Reweighted(
            NUMPY, pred[None], noise, Independent(tuple(c.ratio for c in self.columns))
        )

    def mode(self, pred: np.ndarray) -> np.ndarray:
        return np.column_stack([c.mode(pred[:, d]) for d, c in enumerate(self.columns)])


def grid_size(dim: int) -> int:
    """Cells on each axis of the probe grid."""
    return cells_per_axis(dim, "adjust", "refit the last layer with bp.refit_head, or use GAILoss")


@dataclass(frozen=True, eq=False)
class VectorAdjustment:
    """Normal(y; pred, diag(noise²)) · target(y) / train(y), for standardised labels."""

    target: LabelPrior
    train: LabelPrior
    noise: np.ndarray
    floor: float

    def _log_ratio(self, y: np.ndarray) -> np.ndarray:
        return self.target.log_prob(y) - log_train_density(self.train, y, self.noise, self.floor)

    @cached_property
    def _edges(self) -> tuple[np.ndarray, ...]:
        """Even cells over the target's bulk, and one more on each side where it is not bounded."""
        target, size = self.target, grid_size(self.target.dim)
        if isinstance(target, Independent):
            low, high = np.transpose([p.quantile([1e-3, 1 - 1e-3]) for p in target.marginals])
        else:
            low, high = target.mean - 4 * target.std, target.mean + 4 * target.std
        stated = (
            np.full((2, target.dim), [[-np.inf], [np.inf]])
            if target.bounds is None
            else target.bounds
        )
        axes = []
        for a, b, limits in zip(low, high, stated.T, strict=True):
            # A bound that is near enough is the end of the even cells.
            a, b = np.where(np.abs(limits - [a, b]) < b - a, limits, [a, b]).clip(*limits)
            edges = np.r_[a - 1e3 * (b - a), np.linspace(a, b, size - 1), b + 1e3 * (b - a)]
            axes.append(np.unique(edges.clip(*limits)))
        return tuple(axes)

    @cached_property
    def _probes(self) -> np.ndarray:
        """A point [G, ..., G, D] in each box: its middle, or near an outer box's inner side."""
        axes = []
        for edges in self._edges:
            middles, step = (edges[1:] + edges[:-1]) / 2, np.median(np.diff(edges))
            axes.append(middles.clip(edges[1] - step / 2, edges[-2] + step / 2))
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self._edges, self._log_ratio(self._probes))

    def likelihood(self, pred: np.ndarray) -> Boxes:
        """The distributions of predictions [n, D], with batch shape [1, n]."""
        return Boxes(NUMPY, pred[None], self.noise, self._grid)

    def mode(self, pred: np.ndarray) -> np.ndarray:
        """The paper's TTA (Eq. 2.15): the best probe, then ever smaller steps from it."""
        step = max(1, _PAIRS // self._grid.log_density.size)
        return np.concatenate([self._mode(pred[i : i + step]) for i in range(0, len(pred), step)])

    def _mode(self, pred: np.ndarray) -> np.ndarray:
        dim, precision = pred.shape[1], self.noise**-2.0
        probes = self._probes.reshape(-1, dim)
        heights = self._grid.log_density.ravel() - 0.5 * probes**2 @ precision
        best = probes[np.argmax(pred * precision @ probes.T + heights, axis=1)]
        low, high = np.transpose([edges[[0, -1]] for edges in self._edges])
        # A prediction outside the even cells has no probe near it.
        points = np.stack([best, pred.clip(low, high)], axis=1)
        cell = np.array([np.median(np.diff(edges)) for edges in self._edges])
        moves = cell * list(itertools.product((0, -1, 1), repeat=dim))
        for level in range(_REFINEMENTS + 1):
            score = self._log_ratio(points) - 0.5 * (points - pred[:, None]) ** 2 @ precision
            best = points[np.arange(len(pred)), np.argmax(score, axis=1)]
            points = (best[:, None] + moves / 2**level).clip(low, high)
        return best
