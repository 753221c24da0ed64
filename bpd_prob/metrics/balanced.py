"""Balanced errors: the mean over label bins of the mean error within each bin."""

from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from bpd_prob.metrics.inputs import as_rows
from bpd_prob.metrics.point import absolute_errors, squared_errors
from bpd_prob.metrics.regions import Regions, position


class Binning(TypedDict, total=False):
    """The keywords of `balancing_weights`."""

    bins: int
    min_count: int
    bounds: tuple[float, float] | None


def balancing_weights(
    y: ArrayLike, *, bins: int = 20, min_count: int = 1, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """Row weights [n] that sum to one and give every label bin the same total.

    There are `bins` equal bins over `bounds`. By default that is the range of `y` without isolated
    extreme labels, so that one wild label cannot squeeze all the others into one bin. Rows outside
    the range, or in a bin of under `min_count` rows, weigh nothing. Vector labels [n, D] are binned
    by Euclidean distance from their mean, and `bounds` is then a range of distances.

    >>> balancing_weights([0, 0, 0, 0, 1], bins=2, bounds=(0, 1))
    array([0.125, 0.125, 0.125, 0.125, 0.5  ])
    """
    y = as_rows(y, "y")
    positions = position(y, y)
    counts = Regions.fit(positions, bins, bounds).occupancy(positions, positions)
    weights = np.divide(1.0, counts, out=np.zeros(len(y)), where=counts >= max(min_count, 1))
    if not weights.any():
        raise ValueError(
            f"none of the {bins} label bins holds min_count={min_count} of the {len(y)} rows: "
            "lower min_count or bins, or widen bounds"
        )
    return weights / weights.sum()


def balanced_mae(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """Absolute error under `balancing_weights`, which takes `bins`, `min_count` and `bounds`.

    >>> balanced_mae([0, 0, 0, 0, 1], [0, 0, 0, 0, 0], bins=2, bounds=(0, 1))
    0.5
    """
    return float(absolute_errors(y, pred) @ balancing_weights(y, **binning))


def balanced_mse(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """Squared error under `balancing_weights`, which takes `bins`, `min_count` and `bounds`."""
    return float(squared_errors(y, pred) @ balancing_weights(y, **binning))


def balanced_rmse(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """The square root of `balanced_mse`."""
    return float(np.sqrt(balanced_mse(y, pred, **binning)))
