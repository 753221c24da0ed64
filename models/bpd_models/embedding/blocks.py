"""Per-bag sums of sample features, one cache-sized block of rows at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

# Half of a 1 MB second-level cache.
BLOCK_BYTES = 2**19
# Beyond this many threads, the interpreter's share of each block is what they all wait for.
_MOST_THREADS = 6
_BLOCKS_PER_THREAD = 8


def bag_sums(
    features: Callable[[slice], np.ndarray],
    offsets: np.ndarray,
    weights: np.ndarray | None,
    block_rows: int,
) -> np.ndarray:
    """Σ_j w_j φ(x_j) for each bag, as float64 [bags, k]. No [samples, k] matrix is ever held.

    Bag i owns rows `offsets[i]:offsets[i + 1]`, and `features(rows)` gives φ for a slice of them.
    Blocks are shared among as many threads as BLAS may use, with the same result for any number.

    >>> x = np.array([[1.0], [2.0], [4.0]])
    >>> bag_sums(x.__getitem__, np.array([0, 1, 3]), None, block_rows=2)
    array([[1.],
           [6.]])
    """
    blocks = list(_blocks(offsets, block_rows))
    columns = np.arange(block_rows, dtype=np.int32)

    def partial_sums(block: tuple[slice, slice, np.ndarray]) -> np.ndarray:
        rows, _, pointers = block
        values = features(rows)
        share = np.ones(len(values)) if weights is None else weights[rows]
        # Weights may be of any magnitude, which single precision does not hold.
        unit = share.max() or 1.0
        entries = (share / unit).astype(values.dtype), columns[: len(values)], pointers
        return (sparse.csr_array(entries, shape=(len(pointers) - 1, len(values))) @ values) * unit

    total = np.zeros((len(offsets) - 1, features(slice(0, 1)).shape[1]))
    threads = min(_blas_threads(), _MOST_THREADS, len(blocks) // _BLOCKS_PER_THREAD)
    if threads > 1:
        shares = [blocks[start::threads] for start in range(threads)]
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            done = list(pool.map(lambda share: [partial_sums(b) for b in share], shares))
        parts = (done[i % threads][i // threads] for i in range(len(blocks)))
    else:
        parts = (partial_sums(block) for block in blocks)
    for (_, bags, _), part in zip(blocks, parts, strict=True):
        total[bags] += part
    return total


def _blocks(offsets: np.ndarray, block_rows: int) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Each block's rows, the bags that it touches, and where those bags start within it."""
    starts = np.arange(0, offsets[-1], block_rows)
    stops = np.minimum(starts + block_rows, offsets[-1])
    firsts = np.searchsorted(offsets, starts, side="right") - 1
    lasts = np.searchsorted(offsets, stops, side="left")
    for start, stop, first, last in np.column_stack([starts, stops, firsts, lasts]).tolist():
        pointers = offsets[first : last + 1] - start
        pointers[0], pointers[-1] = 0, stop - start
        yield slice(start, stop), slice(first, last), pointers.astype(np.int32)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return max((library["num_threads"] for library in _blas().info()), default=1)
