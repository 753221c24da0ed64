"""Errors of point predictions in which every row counts alike.

`y` and `pred` are [n] or [n, D]; errors of vector labels are averaged over the dimensions.
"""

import numpy as np
from numpy.typing import ArrayLike

from bpd_prob.metrics.inputs import paired, per_row


def absolute_errors(y: ArrayLike, pred: ArrayLike) -> np.ndarray:
    """|pred − y| for each row, [n]."""
    y, pred = paired(y, pred)
    return per_row(np.abs(pred - y))


def squared_errors(y: ArrayLike, pred: ArrayLike) -> np.ndarray:
    """(pred − y)² for each row, [n]."""
    y, pred = paired(y, pred)
    return per_row((pred - y) ** 2)


def mae(y: ArrayLike, pred: ArrayLike) -> float:
    """Mean absolute error.

    >>> mae([1, 2, 3], [2, 2, 5])
    1.0
    """
    return float(absolute_errors(y, pred).mean())


def mse(y: ArrayLike, pred: ArrayLike) -> float:
    """Mean squared error."""
    return float(squared_errors(y, pred).mean())


def rmse(y: ArrayLike, pred: ArrayLike) -> float:
    """Root mean squared error."""
    return float(np.sqrt(mse(y, pred)))


def delta1(y: ArrayLike, pred: ArrayLike, *, threshold: float = 1.25) -> float:
    """δ1: the share of predictions with max(pred / y, y / pred) < `threshold`.

    Labels must be positive, as depths are. A prediction of zero or less is a miss.

    >>> delta1([1, 2, 4, 8], [1.2, 2.6, -4, 8])
    0.5
    """
    y, pred = paired(y, pred)
    if y.min() <= 0:
        raise ValueError(
            f"delta1 compares ratios, but y holds {y.min():g}: keep only the positive labels"
        )
    return float(np.mean((pred < threshold * y) & (y < threshold * pred)))


def error_slope(y: ArrayLike, pred: ArrayLike) -> float:
    """The least-squares slope of pred − y on y, pooled over the dimensions of vector labels.

    It is 0 when predictions are unbiased at every label, and −1 when they ignore the label.

    >>> error_slope([0, 2, 4], [1, 2, 3])
    -0.5
    """
    y, pred = paired(y, pred)
    if not np.ptp(y, axis=0).any():
        raise ValueError("y is constant, so the error has no slope on it: pass varied labels")
    centred, error = y - y.mean(axis=0), pred - y
    return float(np.sum(centred * (error - error.mean(axis=0))) / np.sum(centred**2))
