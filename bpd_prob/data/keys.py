"""Bag ids: reading them, and matching those of two tables that may say 1 and '001'."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bpd_prob.data.cells import to_composed, to_text


def read_keys(frame: pd.DataFrame, names: Mapping) -> pd.DataFrame:
    """The key columns, renamed. Text keeps its spelling but not its padding; empty is NaN."""
    keys = frame[list(names)].rename(columns=names).reset_index(drop=True)
    for name, column in keys.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            keys[name] = column = pd.Series(column.to_numpy())
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) != "integer":
            keys[name] = to_text(column)
    return keys


def number_keys(keys: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the distinct keys, which are in order of first appearance."""
    positions = keys.groupby([column for _, column in keys.items()], sort=False).ngroup().to_numpy()
    first = np.flatnonzero(np.diff(np.maximum.accumulate(positions), prepend=-1))
    distinct = keys.iloc[first].infer_objects()
    for name, column in distinct.items():
        # A blank makes pandas store integer ids as floats.
        if column.dtype.kind == "f" and np.all((column % 1 == 0) & (column.abs() < 2**63)):
            distinct[name] = column.astype(np.int64)
    return positions, key_index(distinct)


def key_index(keys: pd.DataFrame) -> pd.Index:
    """The key columns as an Index, or a MultiIndex if there are several."""
    return pd.MultiIndex.from_frame(keys) if keys.shape[1] > 1 else pd.Index(keys.iloc[:, 0])


def comparable(left: pd.Index, right: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Both sets of keys as text in which equal keys are spelled alike.

    Integers are compared by value and accents however stored, unless that would merge two ids on
    the same side.

    >>> [list(keys) for keys in comparable(pd.Index([1, 20]), pd.Index(["001", "020"]))]
    [['1', '20'], ['1', '20']]
    >>> [list(keys) for keys in comparable(pd.Index(["7", "007"]), pd.Index(["007"]))]
    [['7', '007'], ['007']]
    """
    if left.nlevels != right.nlevels:
        raise ValueError(
            f"the bags' ids have {left.nlevels} part(s), but the labels' have {right.nlevels}"
        )
    spelled = [_text(keys) for keys in (left, right)]
    valued = [keys.apply(to_composed).apply(_without_zeros) for keys in spelled]
    merges = any(
        len(by_value.drop_duplicates()) < len(by_text.drop_duplicates())
        for by_value, by_text in zip(valued, spelled, strict=True)
    )
    first, second = spelled if merges else valued
    return key_index(first), key_index(second)


def is_range(index: pd.Index) -> bool:
    """Whether an index is 0, 1, 2, ..., as pandas gives to data that has none."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _text(keys: pd.Index) -> pd.DataFrame:
    levels = (pd.Series(keys.get_level_values(level)) for level in range(keys.nlevels))
    return pd.DataFrame(dict(enumerate(map(to_text, levels))))


def _without_zeros(text: pd.Series) -> pd.Series:
    return text.str.replace(r"^(?:\+|(-))?0*(\d+)(?:\.0+)?$", r"\1\2", regex=True)
