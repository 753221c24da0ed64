"""Telling the user what was done to their data."""

import warnings
from collections.abc import Iterable
from itertools import islice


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
