"""What a column's cells look like, and from that whether it holds numbers or categories."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpd_prob.data.names import folded, notify

_BLANKS = ["", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
_BLANKS += ["-", "--", "---", "–", "—", "?", "..", "...", "nd", "n.d.", "n.a."]
TRUTH = {"true": "1", "false": "0"}
SPACES = "[ '’\u00a0\u202f\u2009]"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}-\d\d"
    r"|\d\d?[ -][a-z]{3,9}\.?[ -]\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})([t ,]+\d\d?:\d\d.*)?"
)
DIGITS = rf"[.,]?\d([\d.,]|{SPACES})*(e[-+]?\d+)?"
MONEY = "(us|[acrs]|au|ca|hk|mx|nz)?[$]|[£¥฿₠-₿]|kr|eur|usd|gbp|chf|cad|aud|jpy|cny|inr|brl"
# What a person would call a number, even where it cannot be read as one.
_NUMBER_LIKE = rf"[-+(<>]?({MONEY})?{SPACES}?[-(]?{DIGITS}(%|{MONEY})?[)-]?"
_LETTERS = "a-zµμ°‰²³à-ž"
_QUANTITY = rf"[-+]?{DIGITS}({SPACES}|[{_LETTERS}])?[{_LETTERS}][{_LETTERS}/. ]*[23]?"
# 3b is a code, but 3g and 3m are measurements.
_ORDINAL_OR_CODE = r"\d+([a-fh-ln-z]\d?|st|nd|rd|th)"
NUMERIC, CATEGORY = "numeric", "category"
COUNTER, TEXT, DATE, UNNAMED = "row counter", "near-unique text", "date", "unnamed index"
# The kinds that are left out by default, and what each becomes if it is used after all.
IF_USED = {COUNTER: NUMERIC, TEXT: CATEGORY, DATE: NUMERIC, UNNAMED: NUMERIC}

_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")
_COUNTER_NAME = re.compile(r"(.*[ _.])?idx?|index|idnum|row[ _.]?(id|index|no|num|number|names)?|#")
# What R and other programs call a column of row names when they read back a file that has one.
_ROW_NAMES = re.compile(r"X(\.\d+)?|[VX]1|rn|Column1|Unnamed\.\.0|level_0")


def is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf"


def from_arrow(cells: Any) -> Any:
    """An Arrow table, batch or column as a DataFrame or Series. A saved index is a column."""
    # Integers with blanks would otherwise become floats, which round long ids.
    return cells.to_pandas(ignore_metadata=True, integer_object_nulls=True)


def as_pandas(data: Any) -> Any:
    """A Polars or Arrow table or column as a pandas one, and anything else as it is."""
    if isinstance(data, pd.DataFrame | pd.Series) or not hasattr(data, "__arrow_c_stream__"):
        return data
    if hasattr(data, "schema"):
        return from_arrow(pa.table(data))
    return from_arrow(pa.chunked_array(data)).rename(getattr(data, "name", None) or None)


def to_text(column: pd.Series) -> pd.Series:
    """Cells as text without padding, NaN if empty. Whole numbers have no decimal point."""
    if column.dtype.kind == "f":
        return column.astype("str").str.removesuffix(".0")
    text = column.astype("str").str.strip()
    return text.mask(text == "")


def to_composed(column: pd.Series) -> pd.Series:
    """`to_text` with each accent joined to its letter, as it is not in some files from macOS."""
    return to_text(column).str.normalize("NFC")


def to_categories(column: pd.Series) -> pd.Categorical:
    """`to_composed` as a categorical, converting each distinct value once."""
    codes, distinct = pd.factorize(column.astype("str") if column.dtype == object else column)
    return pd.Categorical(to_composed(pd.Series(np.asarray(distinct)))).take(codes, allow_fill=True)


def written_values(column: pd.Series) -> pd.Series:
    """Cells in lower case, with NaN for each usual way of writing that a number is missing."""
    text = to_text(column).str.lower().str.replace("−", "-")
    return text.mask(text.isin(_BLANKS))


def looks_numeric(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it was meant as a number."""
    return (values.str.fullmatch(_NUMBER_LIKE) | values.isin(list(TRUTH))).to_numpy()


def looks_dated(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it was meant as a date."""
    return values.str.fullmatch(_DATE).to_numpy()


def looks_timed(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it is a duration or a time of day."""
    return values.str.fullmatch(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?").to_numpy()


def looks_measured(values: pd.Series) -> pd.Series:
    """For each of some `written_values`, whether it is a number, perhaps with a unit."""
    return values.str.fullmatch(f"({_NUMBER_LIKE}|{_QUANTITY})")


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 if it holds numbers, or text that spells them in the usual way."""
    if is_numeric(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    try:
        text = pa.array(column.astype("str"))
        pc.cast(text[:100], pa.float64())  # A failure costs as much as the cells that it is given.
        return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def refuse_cells(column: pd.Series, wrong: np.ndarray, rule: str, remedy: str) -> None:
    """Raise an error that names the first wrong cell, if there is one."""
    if wrong.any():
        row = int(np.argmax(wrong))
        raise ValueError(
            f"column {column.name!r} {rule} but row {column.index[row]} holds "
            f"{str(column.iloc[row])!r}; {remedy}"
        )


def infer_kind(column: pd.Series, *, written: bool = False) -> str:
    """NUMERIC, CATEGORY or a kind to leave out, whatever the order of the rows.

    A column of mostly numbers is NUMERIC, so that a stray word in it becomes an error.
    `written` says that it came from a file, where a counter may have been saved as floats.

    >>> infer_kind(pd.Series(["1", "2", "oops"])), infer_kind(pd.Series(["2024-01-31"]))
    ('numeric', 'date')
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return CATEGORY
    if _UNNAMED.fullmatch(folded(column.name)):
        return UNNAMED
    if column.dtype.kind in "mM":
        return DATE if column.dtype.kind == "M" else NUMERIC
    if column.dtype.kind == "f" and not written:
        return NUMERIC
    numbers = plain_numbers(column)
    if numbers is not None:
        return COUNTER if _counts_rows(column.name, numbers) else NUMERIC
    counts = column.astype("str").value_counts(sort=False)
    values = written_values(counts.index.to_series())
    counts, values = counts.to_numpy()[values.notna()], values.dropna()
    as_words = TEXT if len(counts) >= max(0.8 * counts.sum(), 10) else CATEGORY
    # The patterns below take long to compile, and none of them matches a plain word.
    if len(values) and not values.str.contains(r"\d|^(?:true|false)$").any():
        return as_words
    if 2 * counts[looks_dated(values)].sum() > counts.sum():
        return DATE
    numeric = looks_numeric(values) | looks_timed(values)
    measured = looks_measured(values) & ~numeric & ~values.str.fullmatch(_ORDINAL_OR_CODE)
    # In "1 poor" and "2 fair" the words are not units, since each has only one number.
    words = values[measured].str.replace(rf"^[-+]?{DIGITS}|s$", "", regex=True)
    if numeric.any() or 2 * np.sum(words.map(words.value_counts()) > 2) > len(words):
        numeric = numeric | measured.to_numpy()
    # A placeholder may fill most cells, but it is only one of the distinct values.
    if 2 * counts[numeric].sum() >= counts.sum() or numeric.sum() > max((~numeric).sum(), 2):
        return NUMERIC
    return as_words


def is_padding(column: pd.Series) -> bool:
    """Whether a column has no name and no values, as a trailing separator gives."""
    return bool(_UNNAMED.fullmatch(folded(column.name)) and to_text(column).isna().all())


def unusable_columns(kinds: Mapping) -> dict:
    """The columns to leave out, and why. A notice names them."""
    left_out = {name: kind for name, kind in kinds.items() if kind not in (NUMERIC, CATEGORY)}
    if len(kinds) == 1 and COUNTER in left_out.values():
        return {}  # The only feature, such as a time step, is there on purpose.
    if left_out:
        reasons = ", ".join(f"{name!r} ({kind})" for name, kind in left_out.items())
        notify(f"left out {reasons}; to use such a column, name it in the reader's features=")
    return left_out


def _counts_rows(name: object, numbers: np.ndarray) -> bool:
    """Distinct whole numbers that run up from 0 or 1, or whose name says that they are ids."""
    n = len(numbers)
    named = bool(_COUNTER_NAME.fullmatch(folded(name)))
    if _ROW_NAMES.fullmatch(str(name)) and n >= 10 and numbers.min() >= 1:
        # Rows that were filtered leave gaps.
        named = bool(numbers.max() <= 3 * n or np.all(np.diff(numbers) > 0))
    if not named and (n < 10 or numbers.min() not in (0, 1) or np.ptp(numbers) != n - 1):
        return False
    return bool(n > 0 and np.all(numbers == np.round(numbers)) and pd.Index(numbers).is_unique)
