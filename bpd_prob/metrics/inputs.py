"""Checking that labels and predictions describe the same rows."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def as_rows(values: ArrayLike, name: str) -> np.ndarray:
    """Finite float64 values of shape [n] or [n, D]."""
    array = np.asarray(values, dtype=float)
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
