"""Errors of point predictions in which every row counts alike, and the checks of their inputs.

`y` and `pred` are [n] or [n, D]; errors of vector labels are averaged over the dimensions.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.priors import is_tensor, to_numpy
from bpd_prob.data import coded_labels


def absolute_errors(y: ArrayLike, pred: ArrayLike) -> np.ndarray:
    """`|pred − y|` for each row, [n]."""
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


def as_rows(values: ArrayLike, name: str) -> np.ndarray:
    """Finite float64 values of shape [n] or [n, D], from any array, tensor or yes/no words."""
    array = to_numpy(values if is_tensor(values) else coded_labels(values))
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but metrics need [n] or [n, D] with at least one "
            "row: flatten per-pixel values, as in values[mask]"
        )
    finite = np.isfinite(array)
    if not finite.all():
        row = np.argwhere(~finite)[0, 0]
        raise ValueError(f"{name} holds {array[row]} in row {row}: drop or fill that row")
    return array


def paired(y: ArrayLike, pred: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Labels and predictions of one shape. pandas objects must also agree in their axes."""
    labels, predictions = as_rows(y, "y"), as_rows(pred, "pred")
    if labels.shape != predictions.shape:
        raise ValueError(
            f"y has shape {labels.shape} but pred has shape {predictions.shape}: "
            "give them the same shape, as they are never broadcast"
        )
    if isinstance(y, pd.Series | pd.DataFrame) and isinstance(pred, pd.Series | pd.DataFrame):
        if not y.index.equals(pred.index):
            raise ValueError(
                "y and pred have different indexes: align them with pred.loc[y.index], "
                "or pass pred.to_numpy() to pair them by position"
            )
        if y.ndim == 2 and set(y.columns) == set(pred.columns):
            return labels, predictions[:, pred.columns.get_indexer(y.columns)]
    return labels, predictions


def per_row(values: np.ndarray) -> np.ndarray:
    """Average [n, D] over its label dimensions; [n] is returned as it is."""
    return values if values.ndim == 1 else values.mean(axis=1)
