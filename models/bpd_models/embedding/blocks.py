"""Per-bag sums of sample features, one cache-sized block of rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np

# Half of a 1 MB second-level cache.
BLOCK_BYTES = 2**19


def bag_sums(
    features: Callable[[slice], np.ndarray],
    offsets: np.ndarray,
    weights: np.ndarray | None,
    block_rows: int,
) -> np.ndarray:
    """Σ_j w_j φ(x_j) for each bag, as float64 [bags, k]. No [samples, k] matrix is ever held.

    Bag i owns rows `offsets[i]:offsets[i + 1]`, at least one, and `features(rows)` gives φ for a
    slice of them, [rows, k]. The sums are quickest if its columns are contiguous.

    >>> x = np.array([[1.0], [2.0], [4.0]])
    >>> bag_sums(x.__getitem__, np.array([0, 1, 3]), None, block_rows=2)
    array([[1.],
           [6.]])
    """
    total = np.zeros((len(offsets) - 1, features(slice(0, 1)).shape[1]))
    for rows, bags, starts in blocks(offsets, block_rows):
        values, unit = features(rows), None
        if weights is not None:
            # Weights may be of any magnitude, which single precision does not hold.
            unit = weights[rows].max()
            values = values * (weights[rows, None] / unit).astype(values.dtype)
        if len(starts) < len(values):
            values = np.add.reduceat(values.T, starts, axis=1).T
        total[bags] += values if unit is None else unit * values
    return total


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
