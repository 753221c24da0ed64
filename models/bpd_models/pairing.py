"""Pairing labels, weights, groups and label errors with the examples that they describe."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_models.censoring import Censored


def in_order(
    values: Any, ids: pd.Index | None, name: str, *, required: bool = False, spare: bool = True
) -> Any:
    """`values` in the order of the examples, which have these `ids` or none.

    A Series or DataFrame whose index holds every id is paired by id. All else is paired by
    position, unless ids are `required` of it. An index that reads either way with different results
    is refused. With `spare`, it may hold other ids too.

    >>> in_order(pd.Series({7: 1.0, 8: 2.0}), pd.Index(["08", "07"]), "y").tolist()
    [2.0, 1.0]
    """
    if isinstance(values, Censored) and values.index is not None:
        positions = pd.Series(np.arange(len(values)), values.index)
        return values[in_order(positions, ids, name, required=required, spare=spare).to_numpy()]
    if ids is None or not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(ids):
        return values
    index, by_position = values.index, f"pass {name}.to_numpy() to pair by position"
    # 0, 1, 2, ... is what pandas gives to data without an index, unless it is named as the ids are.
    unstated = _is_range(index) and (index.name is None or index.name != ids.name)
    unstated = unstated or (_is_range(ids) and ids.name is None and not required)
    if fault := _mismatch(index, ids, spare and not unstated):
        if required:
            raise ValueError(f"the index of {name} {fault}; index it by X.ids, or {by_position}")
        return values
    have, want = comparable(index, ids)
    by_id = values.iloc[have.get_indexer(want)]
    if unstated and not by_id.reset_index(drop=True).equals(values.reset_index(drop=True)):
        raise ValueError(
            f"the index of {name} is ambiguous: it names the examples in another order, but "
            f"0, 1, 2, ... could be ids or positions; {by_position}, or put it in the order of X"
        )
    return by_id


def _is_range(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _mismatch(index: pd.Index, ids: pd.Index, spare: bool) -> str:
    """Why an index does not name each of the ids once, or "" if it does."""
    if index.nlevels != ids.nlevels:
        return f"has {index.nlevels} part(s), and the ids of X have {ids.nlevels}"
    if index.has_duplicates:
        return f"repeats the ids {_first(index[index.duplicated()].unique())}"
    have, want = comparable(index, ids)
    missing, extra = ids[~want.isin(have)], index[~have.isin(want)]
    if not len(missing) and (spare or not len(extra)):
        return ""
    faults = [f"lacks {_first(missing)}"] * bool(len(missing))
    return " and ".join(faults + [f"has {_first(extra)}, which X has not"] * bool(len(extra)))


def _first(ids: pd.Index) -> str:
    return ", ".join(repr(str(each)) for each in ids[:5]) + ", ..." * (len(ids) > 5)


def key_index(keys: pd.DataFrame) -> pd.Index:
    """The key columns as an Index, or a MultiIndex if there are several."""
    return pd.MultiIndex.from_frame(keys) if keys.shape[1] > 1 else pd.Index(keys.iloc[:, 0])


def comparable(left: pd.Index, right: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Two sets of keys with as many parts, in a form in which equal keys are spelled alike.

    Integers are compared by value and accents however stored, unless that would merge two ids on
    the same side.

    >>> [list(keys) for keys in comparable(pd.Index([1, 20]), pd.Index(["001", "020"]))]
    [['1', '20'], ['1', '20']]
    >>> [list(keys) for keys in comparable(pd.Index(["7", "007"]), pd.Index(["007"]))]
    [['7', '007'], ['007']]
    """
    if left.dtype.kind == right.dtype.kind != "O":
        return left, right
    spelled = [_as_text(keys) for keys in (left, right)]
    valued = [keys.apply(_by_value) for keys in spelled]
    merges = any(
        len(by_value.drop_duplicates()) < len(by_text.drop_duplicates())
        for by_value, by_text in zip(valued, spelled, strict=True)
    )
    first, second = spelled if merges else valued
    return key_index(first), key_index(second)


def _as_text(keys: pd.Index) -> pd.DataFrame:
    parts = (keys.get_level_values(level).astype("str") for level in range(keys.nlevels))
    return pd.DataFrame({level: part.str.strip() for level, part in enumerate(parts)})


def _by_value(text: pd.Series) -> pd.Series:
    return text.str.normalize("NFC").str.replace(
        r"^(?:\+|(-))?0*(\d+)(?:\.0+)?$", r"\1\2", regex=True
    )
