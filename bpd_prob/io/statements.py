"""Reading a table's cells by what its file, the user's arguments and a fitted model state."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data.cells import CATEGORY, NUMERIC, refuse_cells, written_values
from bpd_prob.data.names import as_list, find_columns, folded, notify, present
from bpd_prob.data.notation import DATES, Notation, unproven_mark
from bpd_prob.data.schema import Schema
from bpd_prob.io import value_labels
from bpd_prob.io.columns import Column, Conversion, spellings_of
from bpd_prob.io.value_labels import Words

Missing = float | str | Iterable[float | str] | Mapping[Hashable, Any]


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
        frame, columns, codebook = frame.copy(deep=False), list(frame.columns), dict(codebook)
        fitted, missing = self._fitted(columns), self._missing(columns)
        notations = {n: s.notations.get(s.columns[i], Notation()) for n, (s, i) in fitted.items()}
        for name, values in missing.items():
            known = notations.get(name, Notation(None))
            known = replace(known, missing=(*(known.missing or ()), *values))
            notations[name] = known if values else replace(known, codes_beyond=np.inf)
        for name, notation in notations.items():
            if notation.missing:
                words = pd.Series(codebook.get(name, {}), dtype="str")
                codes = words.index[words.map(folded).isin(list(map(folded, notation.missing)))]
                frame[name] = replace(notation, missing=(*notation.missing, *codes)).blanked(
                    frame[name]
                )
                answers = notation.blanked(words.index.to_series()).notna() & ~words.index.isin(
                    codes
                )
                codebook[name] = words[answers].to_dict()
        label, categorical, amounts = (
            present(names, columns) for names in (self.label, self.categorical, self.amounts)
        )
        codebook = {name: words for name, words in codebook.items() if words}
        for name, words in codebook.items():
            schema, i = fitted.get(name, (None, 0))
            is_worded = schema is None and value_labels.has_a_word_for_all(frame[name], words)
            if name in label:
                frame[name] = value_labels.as_label(frame[name], words)
            elif schema is not None and schema.kinds[i] == CATEGORY:
                frame[name] = value_labels.as_categories(frame[name], words, schema.levels(i))
            elif name in categorical or (is_worded and name not in amounts):
                frame[name] = value_labels.as_categories(frame[name], words)
        settled = {name for name, notation in notations.items() if notation.missing == ()}
        settled |= {*present(self._by_column.keys() - {None}, columns)}
        exact = {*fitted, *categorical}
        return StatedTable(frame, notations, codebook, settled, exact, self.decimal)

    def _fitted(self, columns: list) -> dict[Hashable, tuple[Schema, int]]:
        """The schema that each column is in, and its position there."""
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
        found = {c.source: self._own(c.source) for c in columns if c.kind == NUMERIC}
        marks, whole = {own.decimal for own in found.values()} - {None}, [c.source for c in counts]
        for name, own in found.items():
            if own.decimal is None and frame[name].dtype.kind == "O":
                mark = next(iter(marks)) if len(marks) == 1 else stated[name].decimal
                # A point is too common a decimal mark to be read as anything else unasked.
                is_doubtful = mark == "," != stated[name].decimal
                if mark is None or (
                    is_doubtful and frame[name].astype("str").str.contains(r"\d\.\d").any()
                ):
                    mark = unproven_mark(frame[name], own.unit, is_doubtful or name in whole)
                found[name] = replace(own, decimal=mark)
        new = [
            f"{n!r} in {own.unit}" for n, own in found.items() if own.unit and not stated[n].unit
        ]
        if new:
            notify(f"read {', '.join(new)} as numbers; categorical= keeps such a column as text")
        merged = (c.source for c in columns if c.kind == CATEGORY and c.source not in self.exact)
        spellings = {name: spellings_of(frame[name]) for name in merged if name in frame}
        return Conversion(columns, stated | found, spellings)

    def words_of(self, labels: list[Column]) -> dict[str, list[str]]:
        """The words for the labels that the file itself codes as 0 and 1."""
        words = {str(label.name): self.codebook.get(label.source, {}) for label in labels}
        return {name: [own[0], own[1]] for name, own in words.items() if {0, 1} <= own.keys()}

    def _stated(self, name: Hashable) -> Notation:
        return self.notations.get(name, Notation(None))

    def _own(self, name: Hashable) -> Notation:
        column, stated = self.frame[name], self._stated(name)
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
