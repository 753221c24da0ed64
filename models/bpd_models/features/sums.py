"""Per-bag sums of sample features, one cache-sized block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

# Small enough for the cache, and large enough that threads seldom wait for the interpreter.
BLOCK_BYTES = 2**21
_RUN = 128
# OpenBLAS starts its own threads for a product of more multiplications than this.
_SERIAL_PRODUCT = 2**18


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
    # Runs lie within one bag, and are short enough to sum in single precision.
    counts = -(-np.diff(offsets) // _RUN)
    firsts = np.cumsum(counts) - counts
    starts = np.repeat(offsets[:-1] - _RUN * firsts, counts) + _RUN * np.arange(counts.sum())
    runs = np.append(starts, offsets[-1])
    units, shares = np.ones(len(starts)), np.ones(offsets[-1])
    if weights is not None:
        # Weights may be of any magnitude, which single precision does not hold.
        units = np.maximum(np.maximum.reduceat(weights, starts), np.finfo(float).tiny)
        shares = weights / np.repeat(units, np.diff(runs))
    cuts = np.searchsorted(runs, np.append(np.arange(0, offsets[-1], block_rows), offsets[-1]))
    parts = []
    for first, last in pairwise(np.unique(cuts)):
        rows = slice(runs[first], runs[last])
        parts.append(_run_sums(features(rows), runs[first:last] - rows.start, shares[rows]))
    sums = np.concatenate(parts, dtype=float)
    return sums if weights is None and len(sums) == len(counts) else _run_sums(sums, firsts, units)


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


def thread_count() -> int:
    """As many threads as BLAS may use, so that OMP_NUM_THREADS and the like limit ours too."""
    return max((library["num_threads"] for library in _blas().info()), default=1)


def in_threads(function: Callable[..., Any], *items: Iterable[Any]) -> list[Any]:
    """`map` on up to `thread_count` threads. A single item stays on the calling thread."""
    columns = [list(each) for each in items]
    if (threads := min(len(columns[0]), thread_count())) < 2:
        return list(map(function, *columns))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, *columns))


def serial_product(tall: np.ndarray, small: np.ndarray) -> np.ndarray:
    """tall @ small, in pieces that BLAS keeps on the calling thread.

    For work that already runs in threads, from which BLAS's waiting threads would take the cores.
    BLAS's own limit belongs to the whole process.
    """
    step = _SERIAL_PRODUCT // max(small.size, 1)
    if step < 16 or len(tall) <= step or not small.size:
        return tall @ small
    result, whole = np.empty((len(tall), small.shape[1]), small.dtype), len(tall) // step * step
    pieces = tall[:whole].reshape(-1, step, tall.shape[1])
    np.matmul(pieces, small, out=result[:whole].reshape(-1, step, small.shape[1]))
    np.matmul(tall[whole:], small, out=result[whole:])
    return result


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
