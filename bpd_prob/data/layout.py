"""Finding the table in a file: its separator, its header, its columns and its rows."""

import csv
import io
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd

from bpd_prob.data.cells import looks_numeric, to_text, written_values
from bpd_prob.data.names import check_distinct, folded

Rows = list[list[str]]

# The first wins a tie: commas also serve as decimal marks and in prose, and tabs never do.
_SEPARATORS = "\t;|,"
_TOTALS = ("total", "totals", "grand total")


def split_rows(text: str) -> tuple[str, Rows]:
    """The separator that gives most rows the same number of cells, and the rows.

    >>> split_rows("a;b\\n1,5;2,5\\n")
    (';', [['a', 'b'], ['1,5', '2,5']])
    """
    splits = {s: list(csv.reader(io.StringIO(text, newline=""), delimiter=s)) for s in _SEPARATORS}

    def agreement(separator: str) -> int:
        rows = [row for row in splits[separator] if _reach(row)]
        width = usual_width(rows)
        # The header may lack a separator that ends the other rows, or have one that they lack.
        fitting = [row for row in rows if len(row) > 1 and _reach(row) <= width <= len(row) + 1]
        return len(fitting) if width > 1 else 0

    best = max(_SEPARATORS, key=agreement)
    return best, splits[best]


def usual_width(rows: Rows) -> int:
    """The commonest number of cells in a row."""
    return _commonest([len(row) for row in rows if _reach(row)])


def find_header(rows: Rows) -> int:
    """The first row that reaches as far right as most rows do: titles and comments do not.

    >>> find_header([["Survey", "", ""], [], ["", "a", "b"], ["0", "1", "2"]])
    2
    """
    reach = _commonest([_reach(row) for row in rows if _reach(row)])
    for position, (row, below) in enumerate(pairwise([*rows, []])):
        # NumPy writes its header as a comment, directly above the numbers.
        if _reach(row) >= max(reach, 1) and (not row[0].startswith("# ") or _has_number(below)):
            return position
    raise ValueError("it is empty")


def column_names(header: list[str], width: int) -> list[str]:
    """Names without padding. As in pandas, a column without a name is 'Unnamed: <position>'."""
    names = [*header, *[""] * width][: max(width, _reach(header))]
    names[0] = names[0].removeprefix("# ")  # As NumPy writes a header.
    names = [name.strip() or f"Unnamed: {position}" for position, name in enumerate(names)]
    check_distinct(names)
    return names


def data_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows of text without the blank ones. A last row of totals is refused."""
    blank = np.arange(len(frame))
    for _, column in frame.items():
        blank = blank[to_text(column.iloc[blank]).isna()]
        if not len(blank):
            break
    frame = frame.drop(index=frame.index[blank]) if len(blank) else frame
    for position, cell in enumerate(frame.iloc[-1, :2] if len(frame) else []):
        if folded(cell).rstrip(":") in _TOTALS and (frame.iloc[:, position] == cell).sum() == 1:
            raise ValueError(
                f"row {frame.index[-1]} ({cell!r}) looks like a row of totals; "
                "remove it, or rename it if it is data"
            )
    return frame


def _has_number(row: list[str]) -> bool:
    return bool(looks_numeric(written_values(pd.Series(row, dtype="str"))).any())


def _reach(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _commonest(values: list[int]) -> int:
    """The commonest value, and the largest of those that tie."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)
