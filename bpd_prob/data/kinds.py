"""Deciding what a column holds, and whether it can serve as a feature."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.names import folded
from bpd_prob.data.notices import notify

NUMERIC, CATEGORY = "numeric", "category"
COUNTER, TEXT, DATE, UNNAMED = "row counter", "near-unique text", "date", "unnamed index"
# The kinds that are left out by default, and what each becomes if it is used after all.
IF_USED = {COUNTER: NUMERIC, TEXT: CATEGORY, DATE: NUMERIC, UNNAMED: NUMERIC}

_UNNAMED = re.compile(r"unnamed: \d+|__index_level_\d+__")
_COUNTER_NAME = re.compile(r"(.*[ _.])?(id|idx|index)|idnum|row[ _.]?(id|no|num|number|names)?|#")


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
    numbers = cells.plain_numbers(column)
    if numbers is not None:
        return COUNTER if _counts_rows(column.name, numbers) else NUMERIC
    counts = column.astype("str").value_counts(sort=False)
    values = cells.written_values(counts.index.to_series())
    counts, values = counts.to_numpy()[values.notna()], values.dropna()
    if 2 * counts[cells.looks_dated(values)].sum() > counts.sum():
        return DATE
    if 2 * counts[cells.looks_numeric(values)].sum() >= counts.sum():
        return NUMERIC
    return TEXT if len(counts) >= max(0.8 * counts.sum(), 10) else CATEGORY


def is_padding(column: pd.Series) -> bool:
    """Whether a column has no name and no values, as a trailing separator gives."""
    return bool(_UNNAMED.fullmatch(folded(column.name)) and cells.to_text(column).isna().all())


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
