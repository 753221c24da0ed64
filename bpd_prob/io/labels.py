"""The columns that hold the labels: values, marked limits, a pair of limits, or time and event."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.censoring import Censored
from bpd_prob.data.cells import refuse_cells
from bpd_prob.data.examples import coded_labels, holds_words, label_levels, label_numbers
from bpd_prob.data.limits import split_marks
from bpd_prob.data.names import Names, as_list, check_distinct, folded
from bpd_prob.io.columns import LABEL, LOWER, MARK, UPPER, WORDS, Column, numeric_columns

_YES = ("yes", "true", "y", "+")


@dataclass(frozen=True)
class LabelColumns:
    """The readers' arguments, as lists. Any `upper` or `event` has a name for each `label`."""

    label: list
    upper: list
    event: list

    @classmethod
    def of(cls, label: Names | None, upper: Names | None, event: Names | None) -> Self:
        found = cls(as_list(label), as_list(upper), as_list(event))
        if found.upper and found.event:
            raise ValueError("upper= and event= are two ways to say what is censored: pass one")
        if len(found.upper or found.event) not in (0, len(found.label)):
            which = "upper=" if found.upper else "event="
            raise ValueError(f"{which} needs one column for each of the columns in label=")
        check_distinct(found.names)
        return found

    @property
    def names(self) -> list:
        return [*self.label, *self.upper, *self.event]

    def columns(self, frame: pd.DataFrame) -> list[Column]:
        """Those of a table. Labels in text are followed by the marks that they may have."""
        labels = numeric_columns(self.label, frame.columns, "label")
        if self.upper:
            highs = numeric_columns(self.upper, frame.columns, "upper")
            return [c._replace(kind=LOWER) for c in labels] + [
                c._replace(kind=UPPER) for c in highs
            ]
        events = numeric_columns(self.event, frame.columns, "event")
        found = [c._replace(kind=_kind(frame[c.source])) for c in (*labels, *events)]
        written = (c for c in found if c.kind == LABEL and frame[c.source].dtype.kind == "O")
        return found + [Column(c.source, _mark_of(c.name), MARK) for c in written]

    def is_known(self, converted: pd.DataFrame) -> np.ndarray:
        """Marks the rows that have something of some label, and all do without any label."""
        known = converted[self.label].notna().to_numpy()
        if self.upper:
            known = known | converted[self.upper].notna().to_numpy()
        if self.event:
            known = known & converted[self.event].notna().to_numpy()
        return known.any(axis=1) | (not self.label)

    def labels(self, converted: pd.DataFrame, words: dict) -> Any:
        """None, a Series, a DataFrame or, if any label is not exact, `Censored`."""
        if not self.label:
            return None
        values = _coded(converted[self.label], words)
        marks = converted.reindex(columns=list(map(_mark_of, self.label))).fillna(0.0).to_numpy()
        if self.event:
            events = _events(_coded(converted[self.event], words))
            # Whoever was last seen alive at a time has outlived it.
            marks = np.where(events == 0, 2.0, marks)
            values = values.mask(np.isnan(events))
        if not (self.upper or marks.any()):
            return _squeezed(values)
        low = values.mask(marks < 0)
        high = converted[self.upper] if self.upper else values.mask(marks > 0)
        y = Censored(_squeezed(low), _squeezed(high), strict=np.squeeze(np.abs(marks.T) == 2).T)
        return _squeezed(values) if y.is_exact.all() else y


def _mark_of(name: Any) -> str:
    return f"the mark on {name}"


def _kind(column: pd.Series) -> str:
    """Two words are classes whatever marks they have, as are '<=50K' and '>50K'."""
    if not holds_words(column):
        return LABEL
    return WORDS if label_levels(column)[0] or holds_words(split_marks(column)[0]) else LABEL


def _coded(labels: pd.DataFrame, words: dict) -> pd.DataFrame:
    words = {name: pair for name, pair in words.items() if name in map(str, labels.columns)}
    labels.attrs = {"levels": words} if words else {}
    labels = coded_labels(labels)
    for name, column in list(labels.items()):
        # One word alone is left for a fitted model, which knows the other one.
        if column.dtype.kind != "f" and column.nunique() > 1:
            labels[name] = label_numbers(column)
    return labels


def _events(coded: pd.DataFrame) -> np.ndarray:
    """Of any two words, such as died and survived, the alphabet cannot tell which is the event."""
    for (_, column), words in zip(coded.items(), label_levels(coded), strict=True):
        is_plain = words is None or folded(words[1]) in _YES
        shown = column if is_plain else column.map(dict(enumerate(words or ())))
        wrong = (column.notna() & ~(column.isin([0, 1]) & is_plain)).to_numpy()
        remedy = "write 1 or yes where the event was seen, and 0 or no where it had not yet come"
        refuse_cells(shown, wrong, "says whether there was an event", remedy)
    return coded.to_numpy(float)


def _squeezed(labels: pd.DataFrame) -> pd.Series | pd.DataFrame:
    return labels.iloc[:, 0] if labels.shape[1] == 1 else labels
