"""Per-bag sums of sample features, one cache-sized block of rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

# Small enough for the cache, and large enough that threads seldom wait for the interpreter.
BLOCK_BYTES = 2**22
_RUN = 128


def bag_sums(
    features: Callable[[slice], np.ndarray],
    offsets: np.ndarray,
    weights: np.ndarray | None,
    block_rows: int,
) -> np.ndarray:
    """Σ_j w_j φ(x_j) for each bag, as float64 [bags, k]. No [samples, k] matrix is ever held.

    Bag i owns rows `offsets[i]:offsets[i + 1]`, at least one, and `features(rows)` gives φ for a
    slice of them, [rows, k]. The sums are quickest if its rows are contiguous.

    >>> x = np.array([[1.0], [2.0], [4.0]])
    >>> bag_sums(x.__getitem__, np.array([0, 1, 3]), None, block_rows=2)
    array([[1.],
           [6.]])
    """
    # Runs lie within one bag and one block, and are short enough to sum in single precision.
    starts = np.r_[np.arange(0, offsets[-1], _RUN), np.arange(0, offsets[-1], block_rows)]
    runs = np.union1d(offsets, starts)
    units, shares = np.ones(len(runs) - 1), np.ones(offsets[-1])
    if weights is not None:
        # Weights may be of any magnitude, which single precision does not hold.
        units = np.maximum(np.maximum.reduceat(weights, runs[:-1]), np.finfo(float).tiny)
        shares = weights / np.repeat(units, np.diff(runs))
    sums = [
        _run_sums(features(rows), within, shares[rows])
        for rows, _, within in blocks(runs, block_rows)
    ]
    return _run_sums(np.concatenate(sums, dtype=float), np.searchsorted(runs, offsets[:-1]), units)


def _run_sums(values: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weighted `np.add.reduceat`, several times as quick, which lets other threads run."""
    n = len(values)
    ends = np.append(starts, n).astype(np.int32)
    parts = weights.astype(values.dtype), np.arange(n, dtype=np.int32), ends
    return sparse.csr_array(parts, shape=(len(starts), n)) @ values


def blocks(offsets: np.ndarray, block_rows: int) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Each block's rows, the bags that it touches, and where those bags start within it."""
    starts = np.arange(0, offsets[-1], block_rows)
    stops = np.minimum(starts + block_rows, offsets[-1])
    firsts = np.searchsorted(offsets, starts, side="right") - 1
    lasts = np.searchsorted(offsets, stops, side="left")
    for start, stop, first, last in np.column_stack([starts, stops, firsts, lasts]).tolist():
        within = offsets[first:last] - start
        within[0] = 0
        yield slice(start, stop), slice(first, last), within
