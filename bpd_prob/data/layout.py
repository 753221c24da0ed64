"""Finding the table in a file's first rows: its separator, its header and its columns."""

import csv
import io
from collections import Counter

from bpd_prob.data.names import check_distinct

Rows = list[list[str]]

# The first wins a tie: commas also serve as decimal marks and in prose, and tabs never do.
_SEPARATORS = "\t;|,"


def split_rows(text: str) -> tuple[str, Rows]:
    """The separator that gives most rows the same number of cells, and the rows.

    >>> split_rows("a;b\\n1,5;2,5\\n")
    (';', [['a', 'b'], ['1,5', '2,5']])
    """
    splits = {s: list(csv.reader(io.StringIO(text, newline=""), delimiter=s)) for s in _SEPARATORS}

    def agreement(separator: str) -> int:
        rows = [row for row in splits[separator] if _reach(row)]
        width = usual_width(rows)
        # A separator at the end of some rows does not count against it.
        return sum(_reach(row) <= width <= len(row) + 1 > 2 for row in rows) if width > 1 else 0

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
    for position, row in enumerate(rows):
        if _reach(row) >= max(reach, 1) and not row[0].startswith("# "):
            return position
    raise ValueError("it is empty")


def column_names(header: list[str], width: int) -> list[str]:
    """Names without padding. As in pandas, a column without a name is 'Unnamed: <position>'."""
    names = [*header, *[""] * width][: max(width, _reach(header))]
    names = [name.strip() or f"Unnamed: {position}" for position, name in enumerate(names)]
    check_distinct(names)
    return names


def _reach(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _commonest(values: list[int]) -> int:
    """The commonest value, and the largest of those that tie."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)
