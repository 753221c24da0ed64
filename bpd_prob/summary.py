"""Results that print as text and display as HTML: a model's summary, and a table with notes."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, Self, TypeAlias

import pandas as pd

Section: TypeAlias = pd.DataFrame | Mapping[str, str] | list[str]
"""A table, named facts, or sentences."""

_NUMBER = "{:.4g}".format
_WIDTH = 100
_MAX_ROWS = 40


@dataclass(frozen=True, repr=False)
class Summary:
    """A fitted model in words and tables. `summary["Parameters"]` gives one section."""

    title: str
    sections: Mapping[str, Section]

    def __getitem__(self, heading: str) -> Section:
        return self.sections[heading]

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def __repr__(self) -> str:
        parts = [
            f"{heading}\n{textwrap.indent(section_text(section), '  ')}"
            for heading, section in self.sections.items()
            if len(section)
        ]
        return "\n\n".join([self.title, *parts])

    def _repr_html_(self) -> str:
        parts = [
            f"<h4>{escape(heading)}</h4>{section_html(section)}"
            for heading, section in self.sections.items()
            if len(section)
        ]
        return f"<div><h3>{escape(self.title)}</h3>{''.join(parts)}</div>"


class Findings(pd.DataFrame):
    """A DataFrame that prints its `notes` under itself. Anything made from it is a plain one.

    >>> Findings.of(pd.DataFrame({"rows": [3]}), ["That is few."])
       rows
    0     3
    <BLANKLINE>
    That is few.
    """

    @classmethod
    def of(cls, table: pd.DataFrame, notes: list[str], **attrs: Any) -> Self:
        findings = cls(table)
        findings.attrs = {**attrs, "notes": notes}
        return findings

    @property
    def notes(self) -> list[str]:
        """Plain sentences on how the table was made, with the conclusion last."""
        return self.attrs.get("notes", [])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{section_text(self.notes)}"

    def _repr_html_(self) -> str:
        return (super()._repr_html_() or section_html(self)) + section_html(self.notes)


def section_text(section: Section) -> str:
    if isinstance(section, pd.DataFrame):
        return section.to_string(float_format=_NUMBER, na_rep="", max_rows=_MAX_ROWS)
    if isinstance(section, list):
        return "\n".join(textwrap.fill(line, _WIDTH) for line in section)
    margin = max(map(len, section)) + 2
    return "\n".join(
        textwrap.fill(f"{name:<{margin}}{value}", _WIDTH, subsequent_indent=" " * margin)
        for name, value in section.items()
    )


def section_html(section: Section) -> str:
    if isinstance(section, pd.DataFrame):
        return section.to_html(float_format=_NUMBER, na_rep="", max_rows=_MAX_ROWS, border=0)
    if isinstance(section, list):
        return "".join(f"<p>{escape(line)}</p>" for line in section)
    cell = '<{0} style="text-align:left">{1}</{0}>'.format
    rows = (
        f"<tr>{cell('th', escape(name))}{cell('td', escape(value))}</tr>"
        for name, value in section.items()
    )
    return f"<table>{''.join(rows)}</table>"
