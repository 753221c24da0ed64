"""Results on standard output, for people or for programs."""

import json
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import TYPE_CHECKING, Any

from bpd_prob.cli.messages import with_flags

if TYPE_CHECKING:
    import pandas as pd


def print_tables(tables: Mapping[str, "pd.DataFrame"], closing: Sequence[str] = ()) -> None:
    """Each table under its heading and over its own notes, with no note said twice."""
    from bpd_prob.summary import section_text

    said: set[str] = set()
    for heading, table in tables.items():
        notes = [note for note in getattr(table, "notes", []) if note not in said]
        said.update(notes)
        known = table.notna() & table.ne("")
        filled = table.loc[known.any(axis=1), known.any()]
        if filled.shape[1]:
            compact = filled.rename_axis(index=None, columns=table.index.name)
            parts = filter(len, [compact, list(map(with_flags, notes))])
            print(heading, *(indent(section_text(part), "  ") for part in parts), "", sep="\n")
    if closing:
        print(section_text(list(map(with_flags, closing))))


def as_json(table: "pd.DataFrame") -> dict[str, Any]:
    """Rows by name, and the table's notes. Numbers that are not finite become null."""
    rows = json.loads(table.to_json(orient="index", double_precision=15))
    return {
        "rows": rows,
        **{key: table.attrs[key] for key in ("verdict", "notes") if key in table.attrs},
    }


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
