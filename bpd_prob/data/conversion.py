"""Choosing a table's feature columns, and converting raw cells to numbers and categories."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpd_prob.data import cells, kinds
from bpd_prob.data.names import Names, as_list, find_columns, is_positional
from bpd_prob.data.schema import Schema


class Column(NamedTuple):
    """A table's column `source`, to be called `name`. An unusable `kind` is passed on as it is."""

    source: Hashable
    name: Hashable
    kind: str


@dataclass(frozen=True)
class Conversion:
    """`decimals` has the decimal mark of each numeric column, by its name in the table."""

    columns: list[Column]
    decimals: Mapping[Hashable, str]

    @property
    def sources(self) -> list:
        return [column.source for column in self.columns]

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        values = {column.name: self._convert(frame, column) for column in self.columns}
        return pd.DataFrame(values, index=pd.RangeIndex(len(frame)))

    def _convert(self, frame: pd.DataFrame, column: Column) -> Any:
        raw = frame[column.source]
        if column.kind == kinds.NUMERIC:
            return cells.to_numbers(raw, self.decimals[column.source])
        return cells.to_categories(raw) if column.kind == kinds.CATEGORY else raw.array


def numeric_columns(names: Names | None, available: list, role: str) -> list[Column]:
    """Columns that have to hold numbers, such as labels. They keep the names asked for."""
    asked = as_list(names)
    sources = find_columns(asked, available, role)
    return [Column(*pair, kinds.NUMERIC) for pair in zip(sources, asked, strict=True)]


def named_columns(
    frame: pd.DataFrame, names: list, categorical: list, schema: Schema | None, role: str
) -> list[Column]:
    """Columns that were asked for by name, and so are used whatever they hold."""
    sources = find_columns(names, frame.columns, role)
    fitted = {} if schema is None else dict(zip(schema.columns, schema.kinds, strict=True))
    columns = []
    for source, name in zip(sources, names, strict=True):
        kind = kinds.CATEGORY if source in categorical else fitted.get(name)
        kind = kind or kinds.infer_kind(frame[source].rename(None))
        columns.append(Column(source, name, kinds.IF_USED.get(kind, kind)))
    return columns


def feature_columns(
    frame: pd.DataFrame,
    *,
    reserved: Mapping[Hashable, str],
    features: Names | None,
    drop: Names | None,
    categorical: list,
    schema: Schema | None,
    leave_out: bool,
) -> list[Column]:
    """The features: those of `schema`, those named, or every usable column without another role.

    `reserved` gives the other roles. Without `leave_out`, unusable columns are kept unconverted,
    for a fitted model to pick from: in a few new rows, a category can look like free text.
    """
    dropped = find_columns(as_list(drop), frame.columns, "dropped")
    if schema is not None and not is_positional(schema.columns):
        return named_columns(frame, list(schema.columns), [], schema, "feature")
    if features is not None:
        named = named_columns(frame, as_list(features), categorical, None, "feature")
        columns = [column for column in named if column.source not in dropped]
        if taken := [column.source for column in columns if column.source in reserved]:
            raise ValueError(
                f"{taken[0]!r} is the {reserved[taken[0]]} column and cannot also be a feature; "
                "remove it from features="
            )
    else:
        found = {
            name: kinds.CATEGORY if name in categorical else kinds.infer_kind(column, written=True)
            for name, column in frame.items()
            if name not in reserved and name not in dropped and not kinds.is_padding(column)
        }
        if leave_out:
            left_out = kinds.unusable_columns(found)
            used = (name for name in found if name not in left_out)
            found = {name: kinds.IF_USED.get(found[name], found[name]) for name in used}
        columns = [Column(name, name, kind) for name, kind in found.items()]
    if not columns:
        raise ValueError("no column is left to serve as a feature; name some in features=")
    return columns


def decimal_marks(
    frame: pd.DataFrame, columns: Iterable[Column], decimal: str | None
) -> dict[Hashable, str]:
    """Each numeric column's decimal mark: as stated, or as its cells or its neighbours prove."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}, but needs to be '.' or ','")
    numeric = [column.source for column in columns if column.kind == kinds.NUMERIC]
    marks = dict.fromkeys(numeric, decimal or ".")
    written = {name: frame[name].astype("str") for name in numeric if frame[name].dtype.kind == "O"}
    if decimal or not any(text.str.contains(",", regex=False).any() for text in written.values()):
        return marks
    proofs = {name: cells.decimal_proofs(text) for name, text in written.items()}
    in_table = {mark for proof in proofs.values() for mark in proof}
    for name, proof in proofs.items():
        if proof:
            marks[name] = max(proof, key=proof.__getitem__)
            continue
        # What is left looks like 1,234 or 1.234. A comma takes its meaning from the other
        # columns; a point is too common a decimal mark to be read as anything else unasked.
        comma, point = (written[name].str.contains(rf"\d[{mark}]\d").to_numpy() for mark in ",.")
        unclear = np.logical_or(comma & (len(in_table) != 1), point & (in_table == {","}))
        remedy = "its mark could be for decimals or for thousands: pass decimal='.' or decimal=','"
        cells.refuse_cells(frame[name], unclear, "is numeric", remedy)
        marks[name] = "," if in_table == {","} else "."
    return marks
