"""A table together with what it means."""

from typing import Any, Self

import pandas as pd

from bpd_prob.summary import section_html, section_text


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
