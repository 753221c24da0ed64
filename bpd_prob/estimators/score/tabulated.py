"""Predictives of many rows, whose summaries are interpolated from those of a few."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import Array
from bpd_models.predictive import Predictive
from bpd_models.quantiles import TOLERANCE

_FIRST_NODES = 16
_CDF_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tabulated(Predictive):
    """Rows of one `curve` [n] whose predictive is a smooth function of their `score` [n].

    Means, standard deviations and quantiles are computed for some rows, `exact(positions)`, and
    interpolated between them. A stretch is halved until a row in its middle is off by under half of
    `tolerance`, in the label's units. Densities and samples are always exact.
    """

    exact: Callable[[np.ndarray], Predictive]
    score: np.ndarray
    curve: np.ndarray
    tolerance: float

    def mean(self) -> Array:
        return self._mean_and_std[0].copy()

    def std(self) -> Array:
        return self._mean_and_std[1].copy()

    def quantile(self, q: ArrayLike, *, tolerance: float = TOLERANCE) -> Array:
        levels = np.asarray(q, dtype=float)
        values = self._interpolate(
            lambda dist: dist.quantile(levels.ravel(), tolerance=tolerance), self.tolerance
        )
        return values.reshape(*levels.shape, len(self))

    def cdf(self, y: ArrayLike) -> Array:
        if np.ndim(y):
            return super().cdf(y)
        return self._interpolate(lambda dist: dist.cdf(y)[None], _CDF_TOLERANCE)[0]

    @cached_property
    def _mean_and_std(self) -> Array:
        return self._interpolate(lambda dist: np.stack([dist.mean(), dist.std()]), self.tolerance)

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """One row for each distinct (curve, score), in order, and each row's place among them."""
        order = np.lexsort((self.score, self.curve))
        is_new = np.r_[True, (np.diff(self.score[order]) != 0) | (np.diff(self.curve[order]) != 0)]
        place = np.empty(len(order), dtype=int)
        place[order] = np.cumsum(is_new) - 1
        return order[is_new], place

    def _interpolate(self, statistic: Callable[[Predictive], Array], tolerance: float) -> Array:
        """A statistic [k, rows] of every row."""
        rows, place = self._sorted
        x = self.score[rows]
        starts = np.flatnonzero(np.diff(self.curve[rows], prepend=np.nan))
        spans = zip(starts, np.r_[starts[1:], len(x)] - 1, strict=True)
        nodes = np.unique([_spaced(x, first, last, _FIRST_NODES) for first, last in spans])
        values = statistic(self.exact(rows[nodes]))
        left, right = nodes[:-1], nodes[1:]
        while (wide := right - left > 1).any():
            left, right = left[wide], right[wide]
            halves = [_spaced(x, a, b, 3)[1] for a, b in zip(left, right, strict=True)]
            middle = np.clip(halves, left + 1, right - 1)
            found = statistic(self.exact(rows[middle]))
            off = np.abs(found - _between(x, nodes, values, middle)).max(axis=0) > tolerance / 2
            order = np.argsort(np.r_[nodes, middle])
            nodes, values = np.r_[nodes, middle][order], np.hstack([values, found])[:, order]
            left, right = np.r_[left[off], middle[off]], np.r_[middle[off], right[off]]
        return _between(x, nodes, values, place)


def _spaced(x: np.ndarray, first: Array, last: Array, count: int) -> np.ndarray:
    """Positions from `first` to `last` whose rising values x are about evenly spaced."""
    return first + np.searchsorted(x[first:last], np.linspace(x[first], x[last], count))


def _between(x: np.ndarray, nodes: np.ndarray, values: Array, at: np.ndarray) -> Array:
    """Values [k, nodes] at other positions, linear in x between the nodes on either side."""
    right = np.searchsorted(nodes, at)
    left = right - (nodes[right] != at)
    low, high = x[nodes[left]], x[nodes[right]]
    share = (x[at] - low) / np.where(left < right, high - low, 1.0)
    return values[:, left] + share * (values[:, right] - values[:, left])
