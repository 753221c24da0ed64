"""Labelled examples: checking labels, pairing them with bags or rows, and hashing the pairs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.censoring import Censored
from bpd_models.pairing import in_order
from bpd_prob.data import cells
from bpd_prob.data.bags import Bags
from bpd_prob.data.limits import LIMIT_OR_MISSING, refuse_words, split_marks
from bpd_prob.data.names import check_distinct, counted, folded, is_positional, listing
from bpd_prob.data.notation import to_numbers
from bpd_prob.data.sampling import hash_rows, scramble
from bpd_prob.data.schema import Schema

Levels = tuple[str, str]

_NO = ("no", "not", "non", "none", "nein", "negative", "absent", "false")
_YES_NO = (("no", "yes"), ("false", "true"), ("n", "y"), ("-", "+"))
_BLOCK_ROWS = 2**16


def as_table(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table as a DataFrame. An array's columns are 0, 1, 2, ..."""
    if isinstance(X, Bags):
        raise TypeError("X holds bags, but this model takes a table; use a bag model")
    X = cells.as_pandas(X)
    if not isinstance(X, pd.DataFrame):
        return pd.DataFrame(_check_array(X, "X", ensure_all_finite="allow-nan"), copy=False)
    if X.empty:
        raise ValueError(f"X has shape {X.shape}, but needs at least one row and one column")
    check_distinct(X.columns)
    return X


def paired(values: Any, X: Any, name: str, spare: bool = True) -> Any:
    """`values` in the order of the examples X, which are inputs of any kind or a table's index."""
    ids = X if isinstance(X, pd.Index) else None
    if isinstance(X, Bags):
        ids = X.ids
    elif isinstance(X, pd.Series) or (isinstance(X, pd.DataFrame) and not is_positional(X.columns)):
        ids = X.index
    return in_order(values, ids, name, required=isinstance(X, Bags) and X.has_ids, spare=spare)


def by_example(values: Any, X: Any, n: int, name: str) -> np.ndarray:
    """An argument that has one entry for each of the n examples X, in their order."""
    if (values := np.asarray(paired(values, X, name))).shape != (n,):
        raise ValueError(f"{name} has shape {values.shape}, but needs {n} entries")
    return values


def align_labels(
    y: Any, X: Any, levels: Sequence[Levels | None] = (), multi_output: bool = True
) -> np.ndarray:
    """Finite float64 labels [n] or [n, D], in the order of the bags or of a table's rows.

    `levels` are the `label_levels` of the training labels, when these are new ones. Without
    `multi_output`, a column of labels draws scikit-learn's warning and more are refused.

    >>> bags = Bags([[[0.0]], [[1.0]]], ids=["b", "a"])
    >>> align_labels(pd.Series({"a": 1.0, "b": 2.0}), bags)
    array([2., 1.])
    """
    y = paired(coded_labels(y, levels), X, "y", spare=False)
    values = _label_values(y, len(X), "bag" if isinstance(X, Bags) else "row")
    if multi_output:
        return values[:, 0] if values.shape[1:] == (1,) else values
    from sklearn.utils import column_or_1d

    return column_or_1d(values, warn=True)


def align_limits(y: Censored, X: Any) -> Censored:
    """Censored labels [n] or [n, D], in the order of the bags or of a table's rows."""
    _require_one_each(len(y), len(X), "bag" if isinstance(X, Bags) else "row")
    y = paired(y, X, "y", spare=False)
    shape = y.shape[:1] if y.shape[1:] == (1,) else y.shape
    return Censored(y.low.reshape(shape), y.high.reshape(shape), strict=y.strict.reshape(shape))


def label_levels(y: Any) -> tuple[Levels | None, ...]:
    """For each column of labels, the words that count as 0 and 1, or None if it holds numbers.

    A negative such as "no" or "not cured" is 0. Otherwise the later word in the alphabet is 1.

    >>> label_levels(["cured", "not cured"]), label_levels([True]), label_levels([0.5])
    ((('not cured', 'cured'),), (('False', 'True'),), (None,))
    """
    columns = _label_columns(y)
    return tuple(_read_as(y, column) or _levels(column) for _, column in columns.items())


def coded_labels(y: Any, levels: Sequence[Levels | None] = ()) -> Any:
    """`y` with its yes/no columns as 0 and 1, by the given `levels` or else by its own.

    A Series or DataFrame records the words in `attrs["levels"]`, where `label_levels` finds them.

    >>> coded_labels(["dog", "Dog "], [("cat", "dog")]).tolist()
    [1.0, 1.0]
    """
    is_pandas = isinstance(y, pd.Series | pd.DataFrame)
    if isinstance(y, Censored):
        return y
    if not is_pandas and (
        np.asarray(y).ndim not in (1, 2) or np.asarray(y).dtype.kind not in "bOU"
    ):
        return y
    columns, record = _label_columns(y), {}
    for position, (name, column) in enumerate(list(columns.items())):
        own = _read_as(y, column)
        pair = (levels[position] if position < len(levels) else None) or own or _levels(column)
        if pair:
            columns.isetitem(
                position, _code(column.map(dict(enumerate(own))) if own else column, pair)
            )
            record[str(name)] = list(pair)
    if not record:
        return y
    columns.attrs = {"levels": record}
    coded = columns.iloc[:, 0].rename(getattr(y, "name", None)) if np.ndim(y) == 1 else columns
    return coded if is_pandas else coded.to_numpy()


def holds_words(column: pd.Series) -> bool:
    """Whether a column of labels is written in words, such as yes and no, and not in numbers."""
    if column.dtype.kind != "O":
        return column.dtype.kind == "b"
    text = column.astype("str").rename(None)
    if cells.plain_numbers(text) is not None:
        return False
    return cells.infer_kind(text) in (cells.CATEGORY, cells.TEXT) or _levels(text) is not None


def label_words(column: pd.Series) -> pd.Categorical:
    """A column of labels as words. A blank such as NA is missing, but "none" is an answer."""
    given = cells.to_categories(column)
    words = given.categories.to_series()
    answers = ["none", "-"] if "+" in words else ["none"]
    blank = cells.written_values(words).isna() & ~words.str.lower().isin(answers)
    return given.remove_categories(words[blank])


def _label_columns(y: Any) -> pd.DataFrame:
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = np.atleast_1d(np.asarray(y))
    return pd.DataFrame(y).infer_objects()


def _read_as(y: Any, column: pd.Series) -> Levels | None:
    """The words that a column of 0 and 1 was made from, if `coded_labels` made it."""
    words = getattr(y, "attrs", {}).get("levels", {}).get(str(column.name))
    return (words[0], words[1]) if words and column.dropna().isin([0, 1]).all() else None


def _levels(column: pd.Series) -> Levels | None:
    if column.dtype.kind not in "bO":
        return None
    words = label_words(column).categories.to_series()
    spelled = {folded(word): word for word in words}
    for no, yes in _YES_NO:
        if spelled and spelled.keys() <= {no, yes}:
            return spelled.get(no, no.title()), spelled.get(yes, yes.title())
    if len(spelled) != 2 or cells.looks_numeric(words.str.lower()).any():
        return None
    zero, one = sorted(spelled, key=lambda word: (re.split("[ _-]", word)[0] not in _NO, word))
    return spelled[zero], spelled[one]


def _code(column: pd.Series, levels: Levels) -> np.ndarray:
    if column.dtype.kind in "iuf":
        return to_numbers(column)
    given = label_words(column)
    codes = {word: float(code) for pair in _YES_NO for code, word in enumerate(pair)}
    codes = codes if folded(levels[1]) in codes and folded(levels[0]) in codes else {}
    codes |= {"0": 0.0, "1": 1.0, folded(levels[0]): 0.0, folded(levels[1]): 1.0}
    found = np.array([*(codes.get(folded(word), np.nan) for word in given.categories), np.nan])
    wrong = np.isnan(found)[given.codes] & (given.codes >= 0)
    cells.refuse_cells(column, wrong, f"is {levels[0]!r} or {levels[1]!r}", "use one of the two")
    return found[given.codes]


def _label_values(y: Any, n: int, noun: str) -> np.ndarray:
    if y is None:
        raise ValueError("fitting requires y to be passed, but the target y is None")
    if not isinstance(y, pd.Series | pd.DataFrame) and np.asarray(y).dtype.kind == "U":
        y = _label_columns(y).rename(columns=lambda _: "y")
    if isinstance(y, pd.Series | pd.DataFrame):
        values = np.column_stack([label_numbers(column) for _, column in pd.DataFrame(y).items()])
        values = values[:, 0] if y.ndim == 1 else values
    else:
        values = _check_array(y, "y", ensure_2d=False, ensure_all_finite=False)
    _require_one_each(len(values), n, noun)
    wrong = ~np.isfinite(values).reshape(n, -1).all(axis=1)
    if wrong.any():
        first = int(np.argmax(wrong))
        where = y.index[first] if isinstance(y, pd.Series | pd.DataFrame) else first
        raise ValueError(
            f"labels must be finite, but y holds NaN or infinity for {noun} {where} "
            f"({wrong.sum()} in all); correct or remove them"
        )
    return values.astype(np.float64)


def _require_one_each(count: int, n: int, noun: str) -> None:
    if count != n:
        raise ValueError(
            f"X and y have inconsistent lengths: {counted(n, noun)} but {counted(count, 'label')}"
        )


def label_numbers(column: pd.Series) -> np.ndarray:
    """A column of labels as float64. Words that are not a yes/no pair are refused."""
    refuse_words(column, among_numbers=not (is_words := holds_words(column)))
    if is_words and _levels(column) is None:
        raise ValueError(
            f"the label {column.name!r} holds {listing(column.dropna().unique())}, but a label is "
            "a number or one of two words, such as yes and no; correct it, or give each class a "
            f"column of 0 and 1; or, {LIMIT_OR_MISSING}"
        )
    remedy = "read such limits with bp.read_table or bp.read_bags, or pass bp.Censored(low, high)"
    cells.refuse_cells(column, split_marks(column)[1] != 0, "is numeric", remedy)
    return to_numbers(column)


def _check_array(array: Any, name: str, **options: Any) -> np.ndarray:
    # Imported here because reading files does not need scikit-learn, which is slow to load.
    from sklearn.utils import check_array

    return check_array(array, dtype=(np.float64, np.float32), input_name=name, **options)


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
