"""Finding columns by name, whatever their case and padding, and naming things in messages."""

import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import pandas as pd

Names = Hashable | Sequence[Hashable]


class DataNotice(UserWarning):
    """Rows or columns were left out of the data. The message says which, and why."""


def notify(message: str) -> None:
    warnings.warn(message, DataNotice, stacklevel=3)


def listing(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message.

    >>> listing("abc", limit=2)
    "'a', 'b', ..."
    """
    shown = [_quoted(item) for item in islice(items, limit + 1)]
    return ", ".join(shown if len(shown) <= limit else [*shown[:limit], "..."])


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _quoted(item: object) -> str:
    return f"({', '.join(map(_quoted, item))})" if isinstance(item, tuple) else repr(str(item))


def as_list(names: Names | None) -> list[Hashable]:
    """One name, several or none, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def is_positional(columns: Sequence[Hashable]) -> bool:
    """Whether the columns are 0, 1, 2, ..., as those of an array are."""
    return list(columns) == list(range(len(columns)))


def folded(name: Hashable) -> str:
    """A name without its case and padding."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def check_distinct(columns: Sequence[Hashable]) -> None:
    index = pd.Index(columns)
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"more than one column is named {repeated}; rename or remove the others")


def find_columns(names: Iterable[Hashable], columns: Sequence[Hashable], role: str) -> list:
    """The column that each name means. An exact match wins over one that ignores case.

    >>> find_columns(["wage"], ["Age", " Wage "], "label")
    [' Wage ']
    """
    exact = set(columns)
    return [name if name in exact else _nearest(name, columns, role) for name in names]


def present(names: Iterable[Hashable], columns: Sequence[Hashable]) -> list:
    """Every column that one of the names could mean."""
    meanings = {name: [name] if name in columns else _alike(name, columns) for name in names}
    return [column for matches in meanings.values() for column in matches]


def _alike(name: Hashable, columns: Sequence[Hashable]) -> list:
    return [column for column in columns if folded(column) == folded(name)]


def _nearest(name: Hashable, columns: Sequence[Hashable], role: str) -> Hashable:
    matches = _alike(name, columns)
    if not matches:
        raise ValueError(
            f"the {role} column {name!r} is missing; the columns are {listing(columns, 30)}"
        )
    if len(matches) > 1:
        raise ValueError(
            f"the {role} column {name!r} could be any of {listing(matches)}; spell it exactly"
        )
    return matches[0]
