"""What a column holds, and reading its cells as numbers or as text without guessing silently."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpd_prob.data.names import folded, notify

_BLANKS = ["", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
_TRUTH = {"true": "1", "false": "0"}
_SPACES = "[ '’\u00a0\u202f\u2009]"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}-\d\d"
    r"|\d\d?[ -][a-z]{3,9}\.?[ -]\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})([t ,]+\d\d?:\d\d.*)?"
)
# What a person would call a number, even with a currency or a unit that is not read.
_NUMBER_LIKE = (
    rf"[-+(<>]?[$€£¥]? ?-?[.,]?\d([\d.,]|{_SPACES})*(e[-+]?\d+)?( ?[%$€£¥)-]| (eur|usd|gbp))?"
)
NUMERIC, CATEGORY = "numeric", "category"
COUNTER, TEXT, DATE, UNNAMED = "row counter", "near-unique text", "date", "unnamed index"
# The kinds that are left out by default, and what each becomes if it is used after all.
IF_USED = {COUNTER: NUMERIC, TEXT: CATEGORY, DATE: NUMERIC, UNNAMED: NUMERIC}

_UNNAMED = re.compile(r"unnamed: \d+|__index_level_\d+__")
_COUNTER_NAME = re.compile(r"(.*[ _.])?(id|idx|index)|idnum|row[ _.]?(id|no|num|number|names)?|#")


def _number_pattern(decimal: str) -> str:
    group = "," if decimal == "." else r"\."
    whole = rf"(\d+|[1-9]\d?\d?({group}\d{{3}})+|[1-9]\d?\d?({_SPACES}\d{{3}})+)"
    return rf"[-+]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)"


def is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf"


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
    codes, distinct = pd.factorize(column)
    return pd.Categorical(to_composed(pd.Series(np.asarray(distinct)))).take(codes, allow_fill=True)


def written_values(column: pd.Series) -> pd.Series:
    """Cells in lower case, with NaN for each usual way of writing that a number is missing."""
    text = to_text(column).str.lower().str.replace("−", "-")
    return text.mask(text.isin(_BLANKS))


def looks_numeric(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it was meant as a number."""
    return (values.str.fullmatch(_NUMBER_LIKE) | values.isin(list(_TRUTH))).to_numpy()


def looks_dated(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it was meant as a date."""
    return values.str.fullmatch(_DATE).to_numpy()


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 if it holds numbers, or text that spells them in the usual way."""
    if is_numeric(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    try:
        return pc.cast(pa.array(column.astype("str")), pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def decimal_proofs(column: pd.Series) -> dict[str, int]:
    """How many cells prove each decimal mark to be in use. '1,234' proves neither.

    >>> decimal_proofs(pd.Series(["1,234", "0,5"])), decimal_proofs(pd.Series(["1,234"]))
    ({',': 1}, {})
    """
    values = written_values(column)
    point, comma = (values.str.fullmatch(_number_pattern(mark)) for mark in ".,")
    counts = {".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())}
    return {mark: count for mark, count in counts.items() if count}


def to_numbers(column: pd.Series, decimal: str = ".") -> np.ndarray:
    """Cells as float64, with NaN for blanks and dates as days since 1970.

    >>> to_numbers(pd.Series(["1.234,5", "NA", " 2 "]), decimal=",").tolist()
    [1234.5, nan, 2.0]
    """
    numbers = plain_numbers(column) if decimal == "." or is_numeric(column.dtype) else None
    if numbers is None:
        numbers = _days(column) if column.dtype.kind in "mM" else _parse(column, decimal)
    refuse_cells(column, np.isinf(numbers), "needs finite numbers", "correct it or leave it blank")
    return numbers


def refuse_cells(column: pd.Series, wrong: np.ndarray, rule: str, remedy: str) -> None:
    """Raise an error that names the first wrong cell, if there is one."""
    if wrong.any():
        row = int(np.argmax(wrong))
        raise ValueError(
            f"column {column.name!r} {rule} but row {column.index[row]} holds "
            f"{str(column.iloc[row])!r}; {remedy}"
        )


def _parse(column: pd.Series, decimal: str) -> np.ndarray:
    values = written_values(column)
    for word, digit in _TRUTH.items():
        values = values.mask(values == word, digit)
    filled = values.notna().to_numpy()
    wrong = filled & ~values.str.fullmatch(_number_pattern(decimal)).to_numpy()
    if wrong.any() and looks_dated(values[filled]).all():
        dates = pd.to_datetime(values.str.upper(), format="ISO8601", errors="coerce", utc=True)
        unread = filled & dates.isna().to_numpy()
        refuse_cells(column, unread, "holds dates", "write them as YYYY-MM-DD")
        return _days(dates)
    remedy = "correct the cell or leave it blank (a column of categories goes in categorical=)"
    refuse_cells(column, wrong, "is numeric", remedy)
    values = values.str.replace(f"{_SPACES}|[{',' if decimal == '.' else '.'}]", "", regex=True)
    numbers = plain_numbers(values.str.replace(",", ".").str.removeprefix("+"))
    assert numbers is not None
    return numbers


def _days(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    return (column / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)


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
    if 2 * counts[looks_dated(values)].sum() > counts.sum():
        return DATE
    if 2 * counts[looks_numeric(values)].sum() >= counts.sum():
        return NUMERIC
    return TEXT if len(counts) >= max(0.8 * counts.sum(), 10) else CATEGORY


def is_padding(column: pd.Series) -> bool:
    """Whether a column has no name and no values, as a trailing separator gives."""
    return bool(_UNNAMED.fullmatch(folded(column.name)) and to_text(column).isna().all())


def unusable_columns(kinds: Mapping) -> dict:
    """The columns to leave out, and why. A notice names them."""
    left_out = {name: kind for name, kind in kinds.items() if kind in IF_USED}
    if len(kinds) == 1 and COUNTER in left_out.values():
        return {}  # The only feature, such as a time step, is there on purpose.
    if left_out:
        reasons = ", ".join(f"{name!r} ({kind})" for name, kind in left_out.items())
        notify(f"left out {reasons}; to use such a column, name it in the reader's features=")
    return left_out


def _counts_rows(name: object, numbers: np.ndarray) -> bool:
    """Distinct whole numbers that run up from 0 or 1, or whose name says that they are ids."""
    n = len(numbers)
    named = _COUNTER_NAME.fullmatch(folded(name))
    if not named and (n < 10 or numbers.min() not in (0, 1) or np.ptp(numbers) != n - 1):
        return False
    return bool(n > 0 and np.all(numbers == np.round(numbers)) and pd.Index(numbers).is_unique)
