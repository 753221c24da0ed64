"""Giving each column of a table its role, and converting its cells to numbers or categories."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.examples import label_words
from bpd_prob.data.limits import refuse_words, split_marks
from bpd_prob.data.names import (
    Names,
    as_list,
    check_distinct,
    find_columns,
    is_positional,
    listing,
    notify,
    present,
)
from bpd_prob.data.notation import Notation, with_notations
from bpd_prob.data.schema import Schema, case_twins

Counts = Names | Mapping[Hashable, Names]

# The kinds of a label's columns: words, numbers, their marks such as <, and a pair of limits.
WORDS, LABEL, MARK, LOWER, UPPER = "words", "label", "mark", "lower limit", "upper limit"
NUMBERS = (cells.NUMERIC, LABEL, LOWER, UPPER)

NO_FEATURE = "no column is left to serve as a feature; name some in features="


class Column(NamedTuple):
    """A table's column `source`, to be called `name`. An unusable `kind` is passed on as it is."""

    source: Hashable
    name: Hashable
    kind: str

    def numerals(self, raw: pd.Series) -> pd.Series:
        """Its cells of NUMBERS without any marks, and with a blank for an open limit."""
        if self.kind in (LOWER, UPPER):
            sign = "-" if self.kind == LOWER else r"\+?"
            return raw.mask(cells.written_values(raw).str.fullmatch(f"{sign}(inf(inity)?|∞)"))
        return split_marks(raw)[0] if self.kind == LABEL else raw


@dataclass(frozen=True)
class Conversion:
    """`notations` and `spellings` go by the columns' names in the table.

    A category with `spellings`, which are those of the first rows, has its letter cases merged.
    """

    columns: list[Column]
    notations: Mapping[Hashable, Notation]
    spellings: Mapping[Hashable, pd.Index]

    @property
    def sources(self) -> list:
        return list(dict.fromkeys(column.source for column in self.columns))

    @cached_property
    def by_name(self) -> dict[Hashable, Notation]:
        return {column.name: self.notations[column.source] for column in self.columns}

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        values = {column.name: self._convert(frame, column) for column in self.columns}
        return with_notations(pd.DataFrame(values, pd.RangeIndex(len(frame))), self.by_name)

    def _convert(self, frame: pd.DataFrame, column: Column) -> Any:
        raw, notation = frame[column.source], self.notations[column.source]
        if column.kind == cells.NUMERIC:
            return notation.numbers(raw)
        if column.kind in (*NUMBERS, WORDS, MARK):
            return _label_cells(column, notation.blanked(raw), replace(notation, missing=None))
        if column.kind != cells.CATEGORY:
            return raw.array
        given, known = cells.to_categories(notation.blanked(raw)), self.spellings.get(column.source)
        if known is None or not (usual := _merges(known.append(given.categories).unique())):
            return given
        _report_merges(raw.name, {old: new for old, new in usual.items() if old not in known})
        merged = pd.Categorical([usual.get(level, level) for level in given.categories])
        return merged.take(given.codes, allow_fill=True)


def _label_cells(column: Column, raw: pd.Series, notation: Notation) -> Any:
    if column.kind == MARK:
        # A blank has no mark, and must agree with that of its bag's other rows.
        marks = split_marks(raw)[1]
        return np.where(cells.written_values(raw).isna(), np.nan, marks) if marks.any() else marks
    numerals = column.numerals(raw)
    refuse_words(numerals, among_numbers=column.kind != WORDS)
    return label_words(raw) if column.kind == WORDS else notation.numbers(numerals)


def spellings_of(column: pd.Series) -> pd.Index:
    """A column's levels, commonest first, after notice of those that are merged."""
    counts = cells.to_categories(column).value_counts()
    levels = counts.sort_values(ascending=False, kind="stable").index.astype("str")
    _report_merges(column.name, merges := _merges(levels))
    if len(apart := case_twins(levels.drop(list(merges)))):
        notify(f"{listing(apart)} in {column.name!r} are taken for different levels.")
    return levels


def _merges(levels: pd.Index) -> dict[str, str]:
    """The first spelling of a word, such as North, for each of its later ones, such as north.

    Codes stay apart: SOD1 and Sod1 have a digit, AABB and aabb are pairs of letters, and MYC and
    Myc are short and never written in lower case.
    """
    levels, merges = levels.astype("str"), dict[str, str]()
    twins = case_twins(levels)
    for word, spellings in twins.groupby(twins.str.lower()).items():
        is_word = re.fullmatch(r"([^\W\d]|[ '-]){3,}", word) and not re.fullmatch(r"((.)\2)+", word)
        forms = {word, word.upper(), word.title(), word.capitalize()}
        if is_word and forms >= set(spellings) and (word in spellings or len(word) > 5):
            merges |= dict.fromkeys(spellings[1:], spellings[0])
    return merges


def _report_merges(name: Hashable, merges: dict[str, str]) -> None:
    if merges:
        notify(
            f"read {listing(merges)} in {name!r} as {listing(dict.fromkeys(merges.values()))}; "
            "to keep them apart, name the column in categorical="
        )


def numeric_columns(names: Names | None, available: list, role: str) -> list[Column]:
    """Columns that have to hold numbers, such as weights. They keep the names asked for."""
    asked = as_list(names)
    sources = find_columns(asked, available, role)
    return [Column(*pair, cells.NUMERIC) for pair in zip(sources, asked, strict=True)]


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
        raise ValueError(NO_FEATURE)
    return columns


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
        targets: list[Column],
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
        label, joined = [column.name for column in targets], []
        if second is not None:
            there = [name for name in wanted if name not in here]
            targets, joined = [], targets + named_columns(second, there, coded, schema, "covariate")
        if both := present(wanted, label):
            raise ValueError(f"{both[0]!r} is the label and cannot also be a covariate")

        reserved = {column.source: "covariate" for column in facts}
        reserved |= {column.source: "weight" for column in weights}
        reserved |= {column.source: "counts" for column in counted}
        # A copy of the label beside the samples would give the answer away.
        reserved |= dict.fromkeys(present(label, columns), "label")
        reserved |= dict.fromkeys(keys, "bag")
        return cls(
            keys,
            [*targets, *facts],
            joined,
            weights,
            counted,
            group,
            wanted,
            coded,
            reserved,
        )


def count_names(counts: Counts | None) -> list:
    """The columns that a `counts=` argument names."""
    groups = counts.values() if isinstance(counts, Mapping) else [counts]
    return [name for names in groups for name in as_list(names)]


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
