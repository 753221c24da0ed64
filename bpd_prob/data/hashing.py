"""Hashes of rows that depend on their values alone."""

import numpy as np
import pandas as pd

from bpd_prob.data.cells import is_numeric

_CELLS_PER_BLOCK = 2**15  # The intermediate arrays stay in cache.
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio


def scramble(values: np.ndarray) -> np.ndarray:
    """A one-to-one map of uint64 values in which each bit affects the high bits non-linearly."""
    for _ in range(2):
        values = values ^ (values >> np.uint64(32))
        values *= _ODD
    return values


def hash_rows(frame: pd.DataFrame) -> np.ndarray:
    """A uint64 for each row. Equal numbers hash alike whatever their dtype, as does equal text."""
    numeric = np.array([is_numeric(dtype) for dtype in frame.dtypes], dtype=bool)
    numbers = (frame if numeric.all() else frame.loc[:, numeric]).to_numpy(np.float64)
    factors = scramble(np.arange(1, numbers.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = np.empty(len(frame), dtype=np.uint64)
    step = max(_CELLS_PER_BLOCK // max(len(factors), 1), 256)
    for start in range(0, len(frame), step):
        bits = numbers[start : start + step].view(np.uint64)
        # Small integers differ only in their high bits, which a product would push out.
        folded = bits >> np.uint64(32)
        folded ^= bits
        hashes[start : start + step] = scramble(np.einsum("ij,j->i", folded, factors))
    if not numeric.all():
        text = pd.util.hash_pandas_object(frame.loc[:, ~numeric], index=False)
        hashes = scramble(hashes + text.to_numpy())
    return hashes
