"""How a column's numbers are written, and reading its cells so without guessing silently."""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpd_prob.data import cells
from bpd_prob.data.cells import DIGITS, SPACES, plain_numbers, refuse_cells, written_values
from bpd_prob.data.names import folded

DATES, DURATIONS = "dates", "durations"
# With these, a cell's number is not the one that it shows.
_CONVERTED = (DATES, DURATIONS, "%")
_PLAIN_DECIMAL = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_NO_CELLS = pd.Series(dtype="str")
_NINES = 1.0 - 10.0 ** np.arange(3, 10)
# What rasters and netCDF files hold where they have no data.
_FILLS = np.array([np.finfo(np.float32).max, 9.96921e36, np.finfo(np.float64).max])


@dataclass(frozen=True)
class Notation:
    """The `unit` of every filled cell, the `decimal` mark, and the values that are `missing`.

    None means that nothing is known. A code such as -999 is a blank if its size exceeds
    `codes_beyond`.

    >>> column = pd.Series(["1.234,5 kg", "refused", "2 kg"])
    >>> Notation(None, missing=("refused",)).of(column).numbers(column).tolist()
    [1234.5, nan, 2.0]
    """

    unit: str | None = ""
    decimal: str | None = None
    missing: tuple[str | float, ...] | None = None
    codes_beyond: float = 0.0

    def of(self, column: pd.Series, decimal: str | None = None) -> Self:
        """That of a new column: its own unit, which has to fit this one, and its decimal mark."""
        column = self.blanked(column)
        unit = unit_of(column)
        if unit and self.unit not in (None, unit) and (self.unit or unit in _CONVERTED):
            rule = f"was fitted on {f'{self.unit!r}' if self.unit else 'plain numbers'}"
            remedy = "write new data as the training data were, since units are never converted"
            refuse_cells(column, written_values(column).notna().to_numpy(), rule, remedy)
        return replace(self, unit=unit, decimal=decimal or proven_mark(column) or self.decimal)

    def blanked(self, column: pd.Series) -> pd.Series:
        """The column without its `missing` values, which match by number or in any letter case."""
        if not self.missing:
            return column
        numbers = pd.Series([value for value in self.missing if not isinstance(value, str)])
        if column.dtype == np.float32:
            numbers = numbers.astype(np.float32)
        if cells.is_numeric(column.dtype):
            return column.mask(column.isin(numbers))
        values = pd.Series(column.dropna().astype("str").unique())
        found = values.map(folded).isin(list(map(folded, self.missing)))
        found |= pd.to_numeric(values.replace(r",0\d?$", "", regex=True), "coerce").isin(numbers)
        return column.mask(column.astype("str").isin(values[found]))

    def numbers(self, column: pd.Series) -> np.ndarray:
        """float64 with NaN for blanks, dates as days since 1970, and percentages as fractions."""
        column = self.blanked(column)
        if cells.is_numeric(column.dtype):
            numbers = column.to_numpy(np.float64, na_value=np.nan)
        elif (unit := unit_of(column) if self.unit is None else self.unit) in (DATES, DURATIONS):
            numbers = _days(column, unit)
        else:
            mark = self.decimal or proven_mark(column) or unproven_mark(column, unit)
            numbers = _parse(column, mark or ".", unit or "")
        remedy = "correct it or leave it blank"
        refuse_cells(column, np.isinf(numbers), "needs finite numbers", remedy)
        return numbers


def to_numbers(column: pd.Series) -> np.ndarray:
    """The numbers of a column whose notation only its own cells can show."""
    return Notation(None).numbers(column)


def with_notations(frame: pd.DataFrame, notations: Mapping[Hashable, Notation]) -> pd.DataFrame:
    """A converted table that remembers how it was written, for the schema of a fit."""
    usual = (Notation(), Notation(decimal="."), Notation(None), Notation(None, "."))
    notable = {str(name): astuple(each) for name, each in notations.items() if each not in usual}
    if notable:
        # As text, which pandas passes on to every slice without a copy, and can save.
        frame.attrs["notations"] = json.dumps(notable)
    return frame


def notations_of(frame: pd.DataFrame) -> dict[Hashable, Notation]:
    """What `with_notations` noted for the columns that a table still has."""
    noted = json.loads(frame.attrs.get("notations", "{}"))
    fields = ((name, *noted[str(name)]) for name in frame.columns if str(name) in noted)
    return {n: Notation(u, d, m if m is None else tuple(m), c) for n, u, d, m, c in fields}


def has_extremes(numbers: np.ndarray) -> bool:
    """Whether any number could be infinite or a code, or be near one."""
    low, high = (end.reduce(numbers, axis=None, initial=0.0) for end in (np.fmin, np.fmax))
    return bool(low < -499 or high > 1e30)


def code_sizes(numbers: np.ndarray) -> np.ndarray:
    """The size of each number that is hardly ever data (-999, -9999, a float's extreme), or 0.

    >>> code_sizes(np.array([-999.0, 999.0, -1000.0, -3.4e38])).tolist()
    [999.0, 0.0, 0.0, 3.4e+38]
    """
    sizes, suspect = np.zeros(numbers.shape), (numbers <= -999) | (numbers > 1e36)
    values = numbers[suspect]
    is_fill = np.any(np.abs(np.abs(values) / _FILLS[:, None] - 1) < 2e-3, axis=0)
    sizes[suspect] = np.abs(values) * (is_fill | np.isin(np.ceil(values), _NINES))
    return sizes


def code_reach(numbers: np.ndarray) -> np.ndarray:
    """For each column of [rows, p], the size beyond which a code is far from all other values."""
    others = np.where(code_sizes(numbers) > 0, 0.0, np.nan_to_num(numbers))
    reach = 2 * np.max(np.where(others > 1e30, others, -others), axis=0, initial=1.0)
    # A power of ten does not give away the least value.
    return np.where(reach >= 999, 10.0 ** np.floor(np.log10(reach + 1)), 0.0)


def unit_of(column: pd.Series) -> str | None:
    """What most distinct cells are in: a unit, a currency, "%", DATES, DURATIONS or "".

    >>> unit_of(pd.Series(["5 kg", "NA", "7.5KG"])), unit_of(pd.Series(["5 mW", "80 MW"]))
    ('kg', '')
    """
    if column.dtype.kind in "mM":
        return DATES if column.dtype.kind == "M" else DURATIONS
    # One bare number settles it, and most columns start with one.
    first = map(str, column.array[:20])
    if column.dtype.kind != "O" or any(re.fullmatch(r"-?\d*[.,]?\d+", cell) for cell in first):
        return ""
    distinct = pd.Series(column.astype("str").unique())
    if (values := written_values(distinct).dropna()).empty:
        return None
    amounts = cells.looks_measured(values) & ~values.str.match("[<>]")
    units = _units(distinct[values.index]).where(amounts, "")
    units = units.mask(cells.looks_dated(values), DATES).mask(cells.looks_timed(values), DURATIONS)
    counts = units.value_counts()
    return counts.index[0] if 2 * counts.max() > len(values) else ""


def proven_mark(column: pd.Series) -> str | None:
    """The decimal mark that most cells prove to be in use, if any does. '1,234' proves neither.

    >>> proven_mark(pd.Series(["1,234", "0,5"])), proven_mark(pd.Series(["1,234"]))
    (',', None)
    """
    if column.dtype.kind != "O":
        return None
    if any(_PLAIN_DECIMAL.fullmatch(str(cell)) for cell in column.array[:20]):
        return "."
    if (marked := _with_marks(column)).empty:
        return None
    digits = marked.iloc[:: len(marked) // 1000 + 1].str.extract(f"(?i)({DIGITS})")[0].str.strip()
    point, comma = (digits.str.lower().str.fullmatch(_number_pattern(mark)).sum() for mark in ".,")
    return None if point == comma else ".,"[int(comma > point)]


def unproven_mark(column: pd.Series, unit: str | None, is_whole: bool = False) -> str | None:
    """The point if there is any mark, unless it could as well be for thousands, as in 1,234."""
    if _with_marks(column).empty:
        return None
    if unit in ("$", "£"):
        return "."
    text = column.astype("str")
    comma, point = (text.str.contains(rf"\d[{mark}]\d").to_numpy() for mark in ",.")
    # Measurements have decimals in every cell. Money and people do not have three.
    has_whole = bool(np.any(text.str.contains(r"\d").to_numpy() & ~point))
    is_whole = is_whole or has_whole or bool(re.fullmatch(cells.MONEY, unit or ""))
    remedy = "its mark could be for decimals or for thousands: pass decimal='.' or decimal=','"
    refuse_cells(column, comma | (point & is_whole), "is numeric", remedy)
    return "."


def _with_marks(column: pd.Series) -> pd.Series:
    """The cells that hold a point or a comma, as text."""
    text = pa.array(column.astype("str"))
    marked = text.filter(pc.match_substring_regex(text, "[.,]"))
    return marked.to_pandas() if len(marked) else _NO_CELLS


def _number_pattern(decimal: str) -> str:
    group = "," if decimal == "." else r"\."
    whole = rf"(\d+|[1-9]\d?\d?({group}\d{{3}})+|[1-9]\d?\d?({SPACES}\d{{3}})+)"
    return rf"[-+]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)"


def _parse(column: pd.Series, decimal: str, unit: str) -> np.ndarray:
    if decimal == "." and not unit and (numbers := plain_numbers(column)) is not None:
        return numbers
    values = written_values(column)
    if unit:
        other = (values.notna() & (_units(column) != unit)).to_numpy()
        refuse_cells(column, other, f"is in {unit!r}", "write every cell in one unit")
        around = f"{SPACES}*{re.escape(unit.lower())}s?{SPACES}*"
        # Accountants put a negative amount in brackets.
        values = values.str.replace(around, "", regex=True).str.replace(
            r"^\((.*)\)$", r"-\1", regex=True
        )
    values = values.replace(cells.TRUTH)
    wrong = (values.notna() & ~values.str.fullmatch(_number_pattern(decimal))).to_numpy()
    remedy = (
        "correct the cell, or name it in missing= (a column of categories goes in categorical=)"
    )
    refuse_cells(column, wrong, "is numeric", remedy)
    values = values.str.replace(f"{SPACES}|[{',' if decimal == '.' else '.'}]", "", regex=True)
    numbers = plain_numbers(values.str.replace(",", ".").str.removeprefix("+"))
    assert numbers is not None
    return numbers / 100 if unit == "%" else numbers


def _units(column: pd.Series) -> pd.Series:
    """What each cell holds beside its number, in the singular.

    Only symbols whose case may matter keep it: mW is not MW, and Gb is not GB.
    """
    rest = column.astype("str").str.replace(f"(?i){DIGITS}", "", n=1, regex=True)
    rest = rest.str.replace(rf"[-−+()]|^{SPACES}+|{SPACES}+$", "", regex=True).str.strip()
    rest = rest.where(rest.str.fullmatch("(?i)m.?.?|[kgt]i?b"), rest.str.lower())
    return rest.str.replace(r"([a-z]{2})s$", r"\1", regex=True)


def _days(column: pd.Series, unit: str) -> np.ndarray:
    values = column if column.dtype.kind in "mM" else written_values(column)
    if unit == DURATIONS:
        form = "hours:minutes:seconds"
        is_timed = values.dtype.kind == "m" or cells.looks_timed(values)
        spans = pd.to_timedelta(
            values.where(np.broadcast_to(is_timed, len(values))), errors="coerce"
        )
    else:
        text, form = values if values.dtype.kind == "M" else values.str.upper(), "YYYY-MM-DD"
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        spans = dates - pd.Timestamp(0, tz="UTC")
    unread = (values.notna() & spans.isna()).to_numpy()
    refuse_cells(column, unread, f"holds {unit}", f"write them as {form}")
    return (spans / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)
