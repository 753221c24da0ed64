"""Putting arrays and DataFrames end to end as bags in memory."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_prob.data.chunks import Chunk, Piece, offsets_of
from bpd_prob.data.names import check_distinct
from bpd_prob.data.notices import listing
from bpd_prob.data.sources import InMemory

_EXPECTED = "bags are a Bags object, or a list with one 2-D array or DataFrame of samples per bag"


def stack(samples: Any, weights: Any) -> InMemory:
    """From one [size, features] array or DataFrame for each bag, and one array of weights."""
    if isinstance(samples, np.ndarray | pd.Series) and samples.ndim in (1, 3):
        samples = list(samples)
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"X is a {type(samples).__name__}, but {_EXPECTED}; "
            "for a long table use read_bags(table, bag=...)"
        )
    if not samples:
        raise ValueError(f"X is empty, but {_EXPECTED}")
    rows = (
        _stack_frames(samples) if isinstance(samples[0], pd.DataFrame) else _stack_arrays(samples)
    )
    sizes = np.fromiter(map(len, samples), np.int64, len(samples))
    if weights is not None:
        if list(map(np.size, weights)) != sizes.tolist():
            raise ValueError("weights needs an array for each bag, with a value for each sample")
        weights = np.concatenate(weights)
    return from_rows(rows, sizes, weights)


def from_rows(
    rows: np.ndarray | pd.DataFrame, sizes: ArrayLike, weights: ArrayLike | None
) -> InMemory:
    """From all the rows [samples, features], and the number in each bag."""
    frame, sizes = pd.DataFrame(rows, copy=False), np.asarray(sizes)
    check_distinct(frame.columns)
    if np.any(sizes < 1):
        raise ValueError(f"bag {np.argmax(sizes < 1)} is empty; each needs at least one sample")
    if sizes.sum() != len(frame):
        raise ValueError(f"the sizes add up to {sizes.sum()}, but there are {len(frame)} rows")
    if weights is not None:
        weights = np.asarray(weights, dtype=np.float64)
        if weights.shape != (len(frame),) or not np.all((weights > 0) & np.isfinite(weights)):
            raise ValueError("weights needs one positive, finite number for each sample")
    chunk = Chunk(frame, offsets_of(sizes), weights)
    return InMemory(Piece(np.arange(len(sizes)), chunk), len(sizes))


def _stack_frames(frames: Any) -> pd.DataFrame:
    columns = frames[0].columns
    for position, frame in enumerate(frames):
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"bag 0 is a DataFrame but bag {position} is not; use one type for all")
        if not frame.columns.equals(columns) and set(frame.columns) != set(columns):
            odd = listing(set(frame.columns) ^ set(columns))
            raise ValueError(f"bags 0 and {position} have different columns: only one has {odd}")
    return pd.concat(frames, ignore_index=True)


def _stack_arrays(arrays: Any) -> np.ndarray:
    try:
        rows = np.concatenate(arrays)
    except ValueError as error:
        raise ValueError(_describe_shapes(arrays)) from error
    if rows.ndim != 2:
        raise ValueError(_describe_shapes(arrays))
    if rows.dtype.kind == "c":
        raise ValueError("the samples are complex; pass their real and imaginary parts as features")
    return rows


def _describe_shapes(arrays: Any) -> str:
    shapes = [np.shape(array) for array in arrays]
    position = next(i for i, s in enumerate(shapes) if len(s) != 2 or s[1] != shapes[0][1])
    if len(shapes[position]) != 2:
        return f"bag {position} has shape {shapes[position]}, but {_EXPECTED}: [samples, features]"
    return f"bag {position} has {shapes[position][1]} features, but bag 0 has {shapes[0][1]}"
