"""Cells of a label that hold a limit, such as <0.5 or 5+, and words that hide one, such as ND."""

import numpy as np
import pandas as pd

from bpd_prob.data import cells

# Below zero the label is under the number, and at ±2 it is not the number itself.
_MARKS = {"<": -2.0, "<=": -1.0, "≤": -1.0, ">": 2.0, ">=": 1.0, "≥": 1.0, "+": 1.0}
_BEFORE, _AFTER = r"\s*([<>]=?|[≤≥])\s*(.*\d.*)", r"(.*\d)\s*(\+)\s*"
_UNDETECTED = ("nd", "n.d.")

LIMIT_OR_MISSING = (
    "if that means beyond a limit, write the limit, as in <0.5, since leaving such rows out would "
    "bias the fit; if it means no answer, name it in missing="
)


def split_marks(column: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """The cells without their marks, and a code for each mark, which is 0 without one.

    >>> bare, marks = split_marks(pd.Series(["<0.5", "3", "5+"]))
    >>> bare.tolist(), marks.tolist()
    (['0.5', '3', '5'], [-2.0, 0.0, 1.0])
    """
    marks = np.zeros(len(column))
    if column.dtype.kind != "O":
        return column, marks
    text = column.astype("str")
    if not (at := text.str.fullmatch(f"({_BEFORE}|{_AFTER})").to_numpy()).any():
        return column, marks
    parts = text[at].str.extract(f"^(?:{_BEFORE}|{_AFTER})$")
    text[at], marks[at] = parts[1].fillna(parts[2]).array, parts[0].fillna(parts[3]).map(_MARKS)
    return text, marks


def refuse_words(column: pd.Series, *, among_numbers: bool = True) -> None:
    """Refuse ND in a label, which elsewhere is a blank, and any other word `among_numbers`."""
    if column.dtype.kind != "O" or cells.plain_numbers(column) is not None:
        return
    wrong = cells.to_text(column).str.lower().isin(_UNDETECTED)
    if among_numbers:
        values = cells.written_values(column)
        wrong |= values.notna() & ~values.str.contains(r"\d|^(?:true|false|[-+]?inf(?:inity)?)$")
    rule = "is numeric" if among_numbers else "is a label"
    cells.refuse_cells(column, wrong.to_numpy(), rule, LIMIT_OR_MISSING)
