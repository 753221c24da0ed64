"""Giving each column of a table its role, and converting its cells to numbers or categories."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.examples import coded_labels, holds_words, label_words
from bpd_prob.data.names import Names, as_list, check_distinct, find_columns, is_positional, present
from bpd_prob.data.schema import Schema

Counts = Names | Mapping[Hashable, Names]

# The kind of a label that is written in words.
WORDS = "words"

_NO_FEATURE = "no column is left to serve as a feature; name some in features="


class Column(NamedTuple):
    """A table's column `source`, to be called `name`. An unusable `kind` is passed on as it is."""

    source: Hashable
    name: Hashable
    kind: str


class Notation(NamedTuple):
    """How a column's numbers are written."""

    decimal: str
    unit: str


@dataclass(frozen=True)
class Conversion:
    """`notations` has an entry for each numeric column, by its name in the table."""

    columns: list[Column]
    notations: Mapping[Hashable, Notation]

    @property
    def sources(self) -> list:
        return [column.source for column in self.columns]

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        values = {column.name: self._convert(frame, column) for column in self.columns}
        return pd.DataFrame(values, index=pd.RangeIndex(len(frame)))

    def _convert(self, frame: pd.DataFrame, column: Column) -> Any:
        raw = frame[column.source]
        if column.kind == cells.NUMERIC:
            return cells.to_numbers(raw, *self.notations[column.source])
        if column.kind == WORDS:
            return label_words(raw)
        return cells.to_categories(raw) if column.kind == cells.CATEGORY else raw.array


def numeric_columns(names: Names | None, available: list, role: str) -> list[Column]:
    """Columns that have to hold numbers, such as weights. They keep the names asked for."""
    asked = as_list(names)
    sources = find_columns(asked, available, role)
    return [Column(*pair, cells.NUMERIC) for pair in zip(sources, asked, strict=True)]


def label_columns(names: Names | None, frame: pd.DataFrame) -> list[Column]:
    """Columns of labels, which hold numbers or else two words such as yes and no."""
    return [
        column._replace(kind=WORDS) if holds_words(frame[column.source]) else column
        for column in numeric_columns(names, frame.columns, "label")
    ]


def named_columns(
    frame: pd.DataFrame, names: list, categorical: list, schema: Schema | None, role: str
) -> list[Column]:
    """Columns that were asked for by name, and so are used whatever they hold."""
    sources = find_columns(names, frame.columns, role)
    fitted = {} if schema is None else dict(zip(schema.columns, schema.kinds, strict=True))
    columns = []
    for source, name in zip(sources, names, strict=True):
        kind = cells.CATEGORY if source in categorical else fitted.get(name)
        kind = kind or cells.infer_kind(frame[source].rename(None))
        columns.append(Column(source, name, cells.IF_USED.get(kind, kind)))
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
            name: cells.CATEGORY if name in categorical else cells.infer_kind(column, written=True)
            for name, column in frame.items()
            if name not in reserved and name not in dropped and not cells.is_padding(column)
        }
        if leave_out:
            left_out = cells.unusable_columns(found)
            used = (name for name in found if name not in left_out)
            found = {name: cells.IF_USED.get(found[name], found[name]) for name in used}
        columns = [Column(name, name, kind) for name, kind in found.items()]
    if not columns:
        raise ValueError(_NO_FEATURE)
    return columns


def without_label_copies(
    features: Conversion, frame: pd.DataFrame, labels: pd.DataFrame
) -> Conversion:
    """Without the columns that repeat a label. `labels` has a row for each row of `frame`."""
    y = coded_labels(labels).select_dtypes(float).to_numpy()
    if not y.size:
        return features
    # A wide table has thousands of columns, and a few rows show that nearly all are no copies.
    differs = pd.Series(False, frame.columns)
    for at in np.flatnonzero(~np.isnan(y).any(axis=1))[:: max(len(y) // 5, 1)]:
        row = pd.to_numeric(frame.iloc[at].astype("str"), errors="coerce").to_numpy(float)
        differs |= ~np.isnan(row) & ~np.isclose(row[:, None], y[at], atol=0.5).any(axis=1)
    copies = [
        column
        for column in features.columns
        if not differs[column.source]
        and _repeats(coded_labels(replace(features, columns=[column])(frame).iloc[:, 0]), y)
    ]
    kept = [column for column in features.columns if column not in copies]
    if copies:
        cells.unusable_columns({column.name: cells.LABEL_COPY for column in copies})
    if not kept:
        raise ValueError(_NO_FEATURE)
    return replace(features, columns=kept)


def _repeats(column: pd.Series, y: np.ndarray) -> bool:
    """Whether a column equals one of `y` [rows, D] where both are filled, and not by chance."""
    for label in y.T if column.dtype.kind == "f" else ():
        both = ~np.isnan(column.to_numpy() + label)
        pair = np.array([column[both], label[both]])
        if np.allclose(pair[0], pair[1], rtol=1e-6, atol=0):
            return len(np.unique(pair[1])) >= (2 if len(y) >= 10 else 3)
        if _is_rounded(*pair) or _is_rounded(*pair[::-1]):
            return True
    return False


def _is_rounded(short: np.ndarray, full: np.ndarray) -> bool:
    """Whether `short` is `full` with fewer decimals, and has too many values to be so by chance."""
    for decimals in range(10):
        if np.allclose(short, short.round(decimals), rtol=1e-12, atol=0):
            is_near = np.all(np.abs(short - full) <= 0.5001 * 10.0**-decimals)
            return bool(is_near) and len(np.unique(short)) >= 10
    return False


def find_notations(
    frame: pd.DataFrame, columns: Iterable[Column], decimal: str | None
) -> dict[Hashable, Notation]:
    """Each numeric column's unit, and its decimal mark as stated or as the table's cells prove."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}, but needs to be '.' or ','")
    numeric = [column.source for column in columns if column.kind == cells.NUMERIC]
    written = {name: frame[name].astype("str") for name in numeric if frame[name].dtype.kind == "O"}
    units = {name: cells.unit_of(text) for name, text in written.items()}
    marks = {} if decimal else _decimal_marks(written, units)
    return {n: Notation(marks.get(n, decimal or "."), units.get(n, "")) for n in numeric}


def _decimal_marks(written: dict[Hashable, pd.Series], units: dict) -> dict[Hashable, str]:
    marks: dict[Hashable, str] = {}
    if not any(text.str.contains(",", regex=False).any() for text in written.values()):
        return marks
    proofs = {name: cells.decimal_proofs(text, units[name]) for name, text in written.items()}
    in_table = {mark for proof in proofs.values() for mark in proof}
    for name, proof in proofs.items():
        if proof:
            marks[name] = max(proof, key=proof.__getitem__)
            continue
        if units[name] in ("$", "£") and "," not in in_table:
            continue
        # What is left looks like 1,234 or 1.234. A comma takes its meaning from the other
        # columns; a point is too common a decimal mark to be read as anything else unasked.
        comma, point = (written[name].str.contains(rf"\d[{mark}]\d").to_numpy() for mark in ",.")
        unclear = np.logical_or(comma & (len(in_table) != 1), point & (in_table == {","}))
        remedy = "its mark could be for decimals or for thousands: pass decimal='.' or decimal=','"
        cells.refuse_cells(written[name], unclear, "is numeric", remedy)
        marks[name] = "," if in_table == {","} else "."
    return marks


@dataclass(frozen=True)
class Roles:
    """Labels and covariates are `facts` if they are beside the samples, and else `joined`.

    `reserved` gives the role of each of the long table's columns that cannot be a feature. In a
    wide table, `counts` has a column for each level of a feature called `group`.
    """

    keys: dict
    facts: list[Column]
    joined: list[Column]
    weight: list[Column]
    counts: list[Column]
    group: Hashable | None
    labels: list
    covariates: list
    categorical: list
    reserved: dict[Hashable, str]

    @property
    def counts_argument(self) -> Counts | None:
        """The `counts=` that finds the same columns in another table."""
        names = [column.name for column in self.counts]
        return next(iter(names), None) if self.group is None else {self.group: names}

    @classmethod
    def find(
        cls,
        frame: pd.DataFrame,
        second: pd.DataFrame | None,
        bag: Names,
        label: Names | None,
        weight: str | None,
        counts: Counts | None,
        covariates: Names | None,
        categorical: Names | None,
        schema: Schema | None,
    ) -> Self:
        names, columns = as_list(bag), list(frame.columns)
        if not names:
            raise ValueError("bag= needs the column that says which bag each row belongs to")
        keys = dict(zip(find_columns(names, columns, "bag"), names, strict=True))
        weights = numeric_columns(weight, columns, "weight")
        group, counted = _count_columns(counts, columns)
        wanted = as_list(covariates) if schema is None else list(schema.columns)
        everywhere = columns if second is None else list(dict.fromkeys([*columns, *second]))
        coded = find_columns(as_list(categorical), everywhere, "categorical")

        here = wanted if second is None else [name for name in wanted if present([name], columns)]
        facts = named_columns(frame, here, coded, schema, "covariate")
        if second is None:
            targets, joined = label_columns(label, frame), []
        else:
            there = [name for name in wanted if name not in here]
            targets, joined = [], label_columns(label, second)
            joined += named_columns(second, there, coded, schema, "covariate")
        if both := present(wanted, as_list(label)):
            raise ValueError(f"{both[0]!r} is the label and cannot also be a covariate")

        reserved = {column.source: "covariate" for column in facts}
        reserved |= {column.source: "weight" for column in weights}
        reserved |= {column.source: "counts" for column in counted}
        # A copy of the label beside the samples would give the answer away.
        reserved |= dict.fromkeys(present(as_list(label), columns), "label")
        reserved |= dict.fromkeys(keys, "bag")
        labels = [column.name for column in targets]
        return cls(
            keys,
            [*targets, *facts],
            joined,
            weights,
            counted,
            group,
            labels,
            wanted,
            coded,
            reserved,
        )


def _count_columns(counts: Counts | None, columns: list) -> tuple[Hashable | None, list[Column]]:
    """The name of a wide table's grouping feature, or None for a long table, and the columns."""
    group: Hashable | None = "group" if len(as_list(counts)) > 1 else None
    if isinstance(counts, Mapping):
        if len(counts) != 1:
            raise ValueError(
                "counts= takes one feature with its columns, such as {'race': ['black', 'white']}; "
                "separate totals for two features do not say how many people have each pair"
            )
        ((group, counts),) = counts.items()
    if group is not None and present([group], columns):
        raise ValueError(
            f"the columns of counts become a feature called {group!r}, but the table has a column "
            "of that name; give the feature another name"
        )
    found = numeric_columns(counts, columns, "counts")
    check_distinct([column.source for column in found])
    return group, found
