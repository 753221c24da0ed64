"""Reading labels from arrays, tensors and streams of masked batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


def label_batches(y: Any, mask: Any = None) -> Iterator[np.ndarray]:
    """The valid labels, [n] or [n, D], of an array or of each batch in a stream.

    Labels are [n], [n, D], per-pixel [B, H, W] or [B, D, H, W]. A stream is any other iterable of
    such arrays or of (labels, mask) pairs. A mask is true where the label is valid.
    """
    if hasattr(y, "shape") or (isinstance(y, list | tuple) and not any(map(_is_batch, y[:1]))):
        pairs: Iterable[Any] = [(y, mask)]
    elif mask is None:
        pairs = (batch if _is_pair(batch) else (batch, None) for batch in y)
    else:
        raise ValueError("mask= is for one array: let a stream yield (labels, mask) pairs instead")
    return (labels for pair in pairs if len(labels := _valid_rows(*pair)))


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2 and _is_batch(batch[0])


def _is_batch(item: Any) -> bool:
    first = item[0] if isinstance(item, list | tuple) and item else item
    return len(getattr(first, "shape", ())) > 0


def to_numpy(array: Any) -> np.ndarray:
    """Numbers as float64, from anything array-like or a tensor on any device."""
    tensor = hasattr(array, "detach")
    return np.asarray(array.detach().cpu().double() if tensor else array, dtype=float)


def _valid_rows(y: Any, mask: Any) -> np.ndarray:
    labels = np.atleast_1d(to_numpy(y))
    valid = None if mask is None else to_numpy(mask)
    if valid is not None and not np.isin(valid, (0, 1)).all():
        raise ValueError(
            "a mask must be true or false for each label: from a loader of (features, labels) "
            "pairs, pass `(labels for _, labels in loader)`"
        )
    shape = labels.shape
    if labels.ndim in (1, 3) or (labels.ndim == 2 and valid is not None and valid.shape == shape):
        labels = labels[:, None]
    labels = np.moveaxis(labels, 1, -1)
    if valid is None:
        rows = labels.reshape(-1, labels.shape[-1])
    else:
        rows = labels[_row_mask(valid, labels.shape[:-1], shape)]
    if not np.isfinite(rows).all():
        raise ValueError(
            f"{np.sum(~np.isfinite(rows))} labels are NaN or infinite: drop them or mask them out"
        )
    return rows[:, 0] if rows.shape[1] == 1 else rows


def _row_mask(valid: np.ndarray, rows: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    if valid.shape == rows:
        return valid.astype(bool)
    if valid.shape in (shape, (rows[0], 1, *rows[1:])):
        return valid.min(axis=1) > 0
    raise ValueError(f"the mask has shape {valid.shape}, but the labels have shape {shape}")
