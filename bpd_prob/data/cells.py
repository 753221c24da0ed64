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
_BLANKS += ["-", "--", "---", "–", "—", "?", "..", "...", "nd", "n.d.", "n.a."]
_TRUTH = {"true": "1", "false": "0"}
_SPACES = "[ '’\u00a0\u202f\u2009]"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}-\d\d"
    r"|\d\d?[ -][a-z]{3,9}\.?[ -]\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})([t ,]+\d\d?:\d\d.*)?"
)
_DIGITS = rf"[.,]?\d([\d.,]|{_SPACES})*(e[-+]?\d+)?"
_MONEY = "(us|[acrs]|au|ca|hk|mx|nz)?[$]|[£¥฿₠-₿]|kr|eur|usd|gbp|chf|cad|aud|jpy|cny|inr|brl"
# What a person would call a number, even where it cannot be read as one.
_NUMBER_LIKE = rf"[-+(<>]?({_MONEY})?{_SPACES}?[-(]?{_DIGITS}(%|{_MONEY})?[)-]?"
# A unit follows a space, or is a usual one: 3b and 4wd are codes.
_MEASUREMENT = rf"[-+]?{_DIGITS}({_SPACES}[a-zµ°][a-z/²³]{{0,9}}|[km]?g|lbs?|[kcm]?m|ml|°[cf]?)"
# Longer or rarer words count as a unit only if most of a column has the same ones.
_LETTERS = "a-zµμ°‰²³à-ž"
_QUANTITY = rf"[-+]?{_DIGITS}({_SPACES}|[{_LETTERS}])?[{_LETTERS}][{_LETTERS}/. ]*[23]?"
_ORDINAL_OR_CODE = r"\d+([a-z]\d?|st|nd|rd|th)"
NUMERIC, CATEGORY = "numeric", "category"
COUNTER, TEXT, DATE, UNNAMED = "row counter", "near-unique text", "date", "unnamed index"
LABEL_COPY = "copy of the label"
# The kinds that are left out by default, and what each becomes if it is used after all.
IF_USED = {COUNTER: NUMERIC, TEXT: CATEGORY, DATE: NUMERIC, UNNAMED: NUMERIC}

_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")
_COUNTER_NAME = re.compile(r"(.*[ _.])?idx?|index|idnum|row[ _.]?(id|index|no|num|number|names)?|#")
# What R and other programs call a column of row names when they read back a file that has one.
_ROW_NAMES = re.compile(r"X(\.\d+)?|[VX]1|rn|Column1|Unnamed\.\.0|level_0")


def _number_pattern(decimal: str) -> str:
    group = "," if decimal == "." else r"\."
    whole = rf"(\d+|[1-9]\d?\d?({group}\d{{3}})+|[1-9]\d?\d?({_SPACES}\d{{3}})+)"
    return rf"[-+]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)"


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
    return (values.str.fullmatch(_NUMBER_LIKE) | values.isin(list(_TRUTH))).to_numpy()


def looks_dated(values: pd.Series) -> np.ndarray:
    """For each of some `written_values`, whether it was meant as a date."""
    return values.str.fullmatch(_DATE).to_numpy()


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


def unit_of(column: pd.Series) -> str:
    """The unit, currency or percent sign that most distinct cells have, or "" if there is none.

    >>> unit_of(pd.Series(["5 kg", "NA", "7.5kg"])), unit_of(pd.Series(["5 kg", "80 g"]))
    ('kg', '')
    """
    # One bare number settles it, and most columns start with one.
    if any(re.fullmatch(r"-?[\d.,]*\d", str(cell)) for cell in column.array[:20]):
        return ""
    values = written_values(pd.Series(column.unique())).dropna()
    amounts = values.str.fullmatch(f"({_NUMBER_LIKE}|{_QUANTITY})") & ~values.str.match("[<>]")
    units = _units(values[amounts]).value_counts()
    return units.index[0] if 2 * units.max() > len(values) else ""


def decimal_proofs(column: pd.Series, unit: str = "") -> dict[str, int]:
    """How many cells prove each decimal mark to be in use. '1,234' proves neither.

    >>> decimal_proofs(pd.Series(["1,234", "0,5"])), decimal_proofs(pd.Series(["1,234"]))
    ({',': 1}, {})
    """
    values = _without_unit(written_values(column), unit)
    point, comma = (values.str.fullmatch(_number_pattern(mark)) for mark in ".,")
    counts = {".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())}
    return {mark: count for mark, count in counts.items() if count}


def to_numbers(column: pd.Series, decimal: str = ".", unit: str | None = None) -> np.ndarray:
    """Cells as float64, with NaN for blanks, dates as days since 1970 and percentages as fractions.

    Every filled cell has to have the `unit`, which by default is the column's `unit_of`.

    >>> to_numbers(pd.Series(["1.234,5", "NA", " 2 "]), decimal=",").tolist()
    [1234.5, nan, 2.0]
    """
    is_plain = is_numeric(column.dtype) or (decimal == "." and not unit)
    numbers = plain_numbers(column) if is_plain else None
    if numbers is None:
        numbers = _days(column) if column.dtype.kind in "mM" else _parse(column, decimal, unit)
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


def _parse(column: pd.Series, decimal: str, unit: str | None) -> np.ndarray:
    values, unit = written_values(column), unit_of(column) if unit is None else unit
    if unit:
        other = (values.notna() & (_units(values) != unit)).to_numpy()
        refuse_cells(column, other, f"is in {unit!r}", "write every cell in one unit")
        values = _without_unit(values, unit)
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
    return numbers / 100 if unit == "%" else numbers


def _units(values: pd.Series) -> pd.Series:
    """What each cell holds beside its number, in the singular."""
    rest = values.str.replace(_DIGITS, "", n=1, regex=True)
    rest = rest.str.replace(rf"[-+()]|^{_SPACES}+|{_SPACES}+$", "", regex=True).str.strip()
    return rest.str.replace(r"([a-z]{2})s$", r"\1", regex=True)


def _without_unit(values: pd.Series, unit: str) -> pd.Series:
    if not unit:
        return values
    bare = values.str.replace(f"{_SPACES}*{re.escape(unit)}s?{_SPACES}*", "", regex=True)
    # Accountants put a negative amount in brackets.
    return bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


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
    as_words = TEXT if len(counts) >= max(0.8 * counts.sum(), 10) else CATEGORY
    # The patterns below take long to compile, and none of them matches a plain word.
    if len(values) and not values.str.contains(r"\d|^(?:true|false)$").any():
        return as_words
    if 2 * counts[looks_dated(values)].sum() > counts.sum():
        return DATE
    numeric, measured = looks_numeric(values), values.str.fullmatch(_MEASUREMENT).to_numpy()
    measured = measured & ~numeric
    quantities = values.str.fullmatch(_QUANTITY) & ~values.str.fullmatch(_ORDINAL_OR_CODE)
    if _units(values[quantities]).value_counts().max() > max(len(values) / 2, 2):
        return NUMERIC
    # In "1 poor" and "2 fair" the words are not units, since each has only one number.
    if numeric.any() or measured.sum() >= 3 * _units(values[measured]).nunique():
        numeric = numeric | measured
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
