"""Checking labels, and pairing them with bags or with the rows of a table."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data.bags import Bags
from bpd_prob.data.cells import to_numbers
from bpd_prob.data.keys import comparable, is_range
from bpd_prob.data.names import check_distinct, is_positional
from bpd_prob.data.notices import counted, listing

_BY_POSITION = "pass y.to_numpy() to pair labels by position"


def as_table(X: Any) -> pd.DataFrame:
    """A DataFrame as it is, or a 2-D array of numbers as one with columns 0, 1, 2, ..."""
    if isinstance(X, Bags):
        raise TypeError("X holds bags, but this model takes a table; use a bag model")
    if not isinstance(X, pd.DataFrame):
        return pd.DataFrame(_check_array(X, "X", ensure_all_finite="allow-nan"), copy=False)
    if X.empty:
        raise ValueError(f"X has shape {X.shape}, but needs at least one row and one column")
    check_distinct(X.columns)
    return X


def table_labels(y: Any, table: pd.DataFrame, *, multi_output: bool = True) -> np.ndarray:
    """Finite float64 labels [n] or [n, D], paired with the rows by position.

    Without `multi_output`, a column of labels draws scikit-learn's warning and more are refused.
    """
    from sklearn.utils import column_or_1d

    values = _label_values(y, len(table), "row")
    if isinstance(y, pd.Series | pd.DataFrame) and not is_positional(table.columns):
        _refuse_reordering(y.index, table.index, values)
    return _squeeze(values) if multi_output else column_or_1d(values, warn=True)


def align_labels(y: Any, bags: Bags) -> np.ndarray:
    """Finite float64 labels [n] or [n, D] in the order of the bags.

    A Series or DataFrame is aligned by id; anything else, and any labels of a plain list of
    bags, by position. An index that reads either way with different results is refused.

    >>> bags = Bags([[[0.0]], [[1.0]]], ids=["b", "a"])
    >>> align_labels(pd.Series({"a": 1.0, "b": 2.0}), bags)
    array([2., 1.])
    """
    if not isinstance(y, pd.Series | pd.DataFrame) or y.index.equals(bags.ids):
        return _squeeze(_label_values(y, len(bags), "bag"))
    if not bags.has_ids:
        values = _label_values(y, len(bags), "bag")
        _refuse_reordering(y.index, bags.ids, values)
        return _squeeze(values)
    values = _label_values(y.iloc[_positions(y.index, bags.ids)], len(bags), "bag")
    named = y.index.name is not None and y.index.name == bags.ids.name
    if is_range(y.index) and not named and not np.array_equal(values, _label_values(y, len(y), "")):
        raise ValueError(
            "the index of y is ambiguous: 0, 1, 2, ... could be bag ids or positions, and the "
            f"bags are in another order; {_BY_POSITION}, or y.loc[X.ids] to pair them by id"
        )
    return _squeeze(values)


def _positions(index: pd.Index, ids: pd.Index) -> np.ndarray:
    """Where each id is in the labels' index."""
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"the index of y repeats the ids {repeated}; give one label for each bag")
    have, want = comparable(index, ids)
    missing, extra = ids[~want.isin(have)], index[~have.isin(want)]
    if len(missing) or len(extra):
        problems = [f"no label for {listing(missing)}"] * bool(len(missing))
        problems += [f"no bag for {listing(extra)}"] * bool(len(extra))
        raise ValueError(
            f"the ids of y ({counted(len(index), 'label')}) do not match those of X "
            f"({counted(len(ids), 'bag')}): {' and '.join(problems)}; index y by X.ids, "
            f"or {_BY_POSITION}"
        )
    return have.get_indexer(want)


def _refuse_reordering(index: pd.Index, rows: pd.Index, values: np.ndarray) -> None:
    if index.equals(rows) or index.has_duplicates or index.nlevels != rows.nlevels:
        return
    positions = index.get_indexer(rows)
    if np.all(positions >= 0) and not np.array_equal(values[positions], values):
        raise ValueError(
            "the index of y is ambiguous: it names the rows of X in another order; "
            f"{_BY_POSITION}, or put y in the order of X to pair them by index"
        )


def _label_values(y: Any, n: int, noun: str) -> np.ndarray:
    if y is None:
        raise ValueError("fitting requires y to be passed, but the target y is None")
    if isinstance(y, pd.Series | pd.DataFrame):
        values = np.column_stack([to_numbers(column) for _, column in pd.DataFrame(y).items()])
        values = values[:, 0] if y.ndim == 1 else values
    else:
        values = _check_array(y, "y", ensure_2d=False, ensure_all_finite=False)
    if len(values) != n:
        raise ValueError(
            f"X and y have inconsistent lengths: {counted(n, noun)} but "
            f"{counted(len(values), 'label')}"
        )
    wrong = ~np.isfinite(values).reshape(n, -1).all(axis=1)
    if wrong.any():
        first = int(np.argmax(wrong))
        where = y.index[first] if isinstance(y, pd.Series | pd.DataFrame) else first
        raise ValueError(
            f"labels must be finite, but y holds NaN or infinity for {noun} {where} "
            f"({wrong.sum()} in all); correct or remove them"
        )
    return values.astype(np.float64)


def _squeeze(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _check_array(array: Any, name: str, **options: Any) -> np.ndarray:
    # Imported here because reading files does not need scikit-learn, which is slow to load.
    from sklearn.utils import check_array

    return check_array(array, dtype=(np.float64, np.float32), input_name=name, **options)
