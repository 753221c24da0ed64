"""A hash of each labelled example, by which a model recognises its training data."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data.bags import Bags
from bpd_prob.data.hashing import hash_rows, scramble
from bpd_prob.data.schema import Schema

_BLOCK_ROWS = 2**16


def fingerprints(X: Any, y: np.ndarray, schema: Schema | None, *, ids: bool = True) -> np.ndarray:
    """uint64 [n], from a row's label and features, or from a bag's label, size and, if asked, id.

    Numbers are rounded to single precision, so that a trip through a text file changes nothing.

    >>> table = pd.DataFrame({"x": [1.0, 2.0, 1.0]})
    >>> first, other, copy = fingerprints(table, np.zeros(3), Schema.fit(table))
    >>> bool(first == copy != other)
    True
    >>> len(set(fingerprints(Bags([[[1.0]], [[1.0], [2.0]]]), np.zeros(2), None)))
    2
    """
    marks = scramble(_hashed(pd.DataFrame(y)))
    if isinstance(X, Bags):
        named = X.ids.to_frame(index=False).astype("str") if ids and X.has_ids else pd.DataFrame()
        return marks + hash_rows(pd.concat([pd.DataFrame(X.sizes), named], axis=1))
    if schema is None:
        return marks
    table = pd.DataFrame(X, copy=False)
    blocks = (table.iloc[at : at + _BLOCK_ROWS] for at in range(0, len(table), _BLOCK_ROWS))
    return marks + np.concatenate([_hashed(schema.select(block)) for block in blocks])


def _hashed(frame: pd.DataFrame) -> np.ndarray:
    numeric = np.array([dtype.kind == "f" for dtype in frame.dtypes], dtype=bool)
    with np.errstate(over="ignore"):
        rounded = frame.loc[:, numeric].to_numpy(np.float32)
    return hash_rows(pd.DataFrame(rounded, copy=False)) + hash_rows(frame.loc[:, ~numeric])
