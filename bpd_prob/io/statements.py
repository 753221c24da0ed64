"""Reading a table's cells by what its file, the user's arguments and a fitted model state."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data.cells import CATEGORY, refuse_cells, written_values
from bpd_prob.data.names import as_list, find_columns, folded, notify, present
from bpd_prob.data.notation import DATES, Notation, unproven_mark
from bpd_prob.data.schema import Schema
from bpd_prob.io import value_labels
from bpd_prob.io.columns import NUMBERS, Column, Conversion, spellings_of
from bpd_prob.io.value_labels import Words

Missing = float | str | Iterable[float | str] | Mapping[Hashable, Any]
Fitted = tuple[Schema, int]
"""The schema that a column is in, and its position there."""


@dataclass(frozen=True)
class Statements:
    """The readers' arguments. `missing` spares `keys`, and `amounts` such as weights or counts."""

    missing: Missing | None = None
    decimal: str | None = None
    label: Iterable = ()
    categorical: Iterable = ()
    keys: Iterable = ()
    amounts: Iterable = ()
    schemas: Iterable[Schema | None] = ()

    def check(self, columns: list) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal is {self.decimal!r}, but needs to be '.' or ','")
        find_columns(self._by_column.keys() - {None}, columns, "missing=")

    def about(self, frame: pd.DataFrame, codebook: Mapping[Hashable, Words]) -> "StatedTable":
        """The table with its missing values blank, and with words for the codes of categories."""
        frame, columns = frame.copy(deep=False), list(frame.columns)
        fitted, categorical = self._fitted(columns), present(self.categorical, columns)
        notations = {n: s.notations.get(s.columns[i], Notation()) for n, (s, i) in fitted.items()}
        for name, values in self._missing(columns).items():
            known = notations.get(name, Notation(None))
            known = replace(known, missing=(*(known.missing or ()), *values))
            notations[name] = known if values else replace(known, codes_beyond=np.inf)
        for name, notation in notations.items():
            if notation.missing:
                frame[name] = notation.blanked(frame[name])
        answers = {}
        for name, words in codebook.items():
            missing = notations.get(name, Notation()).missing or ()
            codes, answers[name] = value_labels.without(frame[name], words, missing)
            frame[name] = self._decoded(codes, answers[name], fitted.get(name))
        settled = {name for name, notation in notations.items() if notation.missing == ()}
        settled |= {*present(self._by_column.keys() - {None}, columns)}
        return StatedTable(
            frame, notations, answers, settled, {*fitted, *categorical}, self.decimal
        )

    def _decoded(self, codes: pd.Series, words: Words, fitted: Fitted | None) -> pd.Series:
        """A column with value labels, in the form that its role calls for."""
        if present(self.label, [codes.name]):
            return value_labels.as_label(codes, words)
        if fitted is not None:
            schema, i = fitted
            is_category, levels = schema.kinds[i] == CATEGORY, schema.levels(i)
            return value_labels.as_categories(codes, words, levels) if is_category else codes
        is_worded = value_labels.has_a_word_for_all(codes, words)
        if present(self.categorical, [codes.name]) or (
            is_worded and not present(self.amounts, [codes.name])
        ):
            return value_labels.as_categories(codes, words)
        return codes

    def _fitted(self, columns: list) -> dict[Hashable, Fitted]:
        names = {folded(name): name for name in columns} | {name: name for name in columns}
        return {
            names.get(name, names.get(folded(name))): (schema, i)
            for schema in filter(None, self.schemas)
            for i, name in enumerate(schema.columns)
            if folded(name) in names or name in names
        }

    def _missing(self, columns: list) -> dict[Hashable, tuple[float | str, ...]]:
        spared, found = present([*self.keys, *self.amounts], columns), dict[Hashable, tuple]()
        for name, values in self._by_column.items():
            for column in columns if name is None else present([name], columns):
                found[column] = (*found.get(column, ()), *map(_number_or_word, as_list(values)))
        return {column: values for column, values in found.items() if column not in spared}

    @property
    def _by_column(self) -> Mapping[Hashable, Any]:
        """`missing` as a dict, in which None stands for every column."""
        if isinstance(self.missing, Mapping):
            return self.missing
        return {} if self.missing is None else {None: self.missing}


@dataclass(frozen=True)
class StatedTable:
    """Unconverted cells, and what is stated of them.

    The user has said what is missing in the `settled` columns. Levels of `exact` ones never merge.
    """

    frame: pd.DataFrame
    notations: Mapping[Hashable, Notation]
    codebook: Mapping[Hashable, Words]
    settled: set
    exact: set
    decimal: str | None

    def conversion(self, columns: list[Column], counts: Iterable[Column] = ()) -> Conversion:
        """For these columns. A decimal mark that some of them prove holds for the others too."""
        frame, stated = self.frame, {c.source: self._stated(c.source) for c in columns}
        numerals = {c.source: c.numerals(frame[c.source]) for c in columns if c.kind in NUMBERS}
        found = {name: self._own(column) for name, column in numerals.items()}
        marks, whole = {own.decimal for own in found.values()} - {None}, [c.source for c in counts]
        for name, own in found.items():
            if own.decimal is None and frame[name].dtype.kind == "O":
                found[name] = replace(
                    own, decimal=self._mark(numerals[name], own, marks, name in whole)
                )
        if new := [f"{n!r} in {v.unit}" for n, v in found.items() if v.unit and not stated[n].unit]:
            notify(f"read {', '.join(new)} as numbers; categorical= keeps such a column as text")
        merged = (c.source for c in columns if c.kind == CATEGORY and c.source not in self.exact)
        spellings = {name: spellings_of(frame[name]) for name in merged if name in frame}
        return Conversion(columns, stated | found, spellings)

    def words_of(self, labels: list[Column]) -> dict[str, list[str]]:
        """The words for the labels that the file itself codes as 0 and 1."""
        words = {str(label.name): self.codebook.get(label.source, {}) for label in labels}
        return {name: [own[0], own[1]] for name, own in words.items() if {0, 1} <= own.keys()}

    def _mark(self, column: pd.Series, own: Notation, marks: set, is_whole: bool) -> str | None:
        """For a column that proves none: the one that the other columns prove, or the fit's."""
        fitted = self._stated(column.name).decimal
        mark = next(iter(marks)) if len(marks) == 1 else fitted
        # A point is too common a decimal mark to be read as anything else unasked.
        if mark == "," != fitted and column.astype("str").str.contains(r"\d\.\d").any():
            return unproven_mark(column, own.unit, is_whole=True)
        return mark or unproven_mark(column, own.unit, is_whole)

    def _stated(self, name: Hashable) -> Notation:
        return self.notations.get(name, Notation(None))

    def _own(self, column: pd.Series) -> Notation:
        name, stated = column.name, self._stated(column.name)
        if name in self.codebook and name not in self.settled:
            value_labels.check_numbers(column, self.codebook[name])
        own = replace(stated, decimal=None).of(column, self.decimal)
        if stated.unit == DATES and own.unit == "":
            filled = written_values(column).notna().to_numpy()
            refuse_cells(column, filled, "was fitted on dates", "write them as YYYY-MM-DD")
        return own


def _number_or_word(value: Any) -> float | str:
    number = pd.to_numeric(str(value), errors="coerce")
    return str(value) if np.isnan(number) else float(number)
