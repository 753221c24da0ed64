"""The first pass over a long table: which bags it has, and each one's labels and covariates.

Those are either repeated beside the samples, or joined from a table with a row for each bag.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bpd_prob.data.cells import is_numeric, refuse_cells, to_text
from bpd_prob.data.examples import comparable, key_index
from bpd_prob.data.names import counted, listing, notify
from bpd_prob.data.storage import Piece
from bpd_prob.io.columns import Conversion, Roles


class KeyedRows(NamedTuple):
    """Raw rows, with each one's position in `ids`, or -1 if it was left out."""

    frame: pd.DataFrame
    ids: pd.Index
    bag: np.ndarray
    facts: pd.DataFrame
    weights: np.ndarray | None
    left_out: Counter[str]


class BagTable(NamedTuple):
    """A row for each bag, in order of first appearance: labels and covariates; count, Σw, Σw²."""

    facts: pd.DataFrame
    totals: np.ndarray
    left_out: Counter[str]

    def merge(self, other: "BagTable") -> "BagTable":
        if not len(other.facts) or not len(self.facts):
            either = self if len(self.facts) else other
            return either._replace(left_out=self.left_out + other.left_out)
        facts = pd.concat([self.facts, other.facts])
        bag, ids = number_keys(facts.index.to_frame(index=False))
        totals = _sum_by(bag, np.vstack([self.totals, other.totals]))
        return BagTable(agreed(facts, bag, ids), totals, self.left_out + other.left_out)


@dataclass(frozen=True)
class LongTable:
    """The columns that describe bags. `facts` are the `labels`, by name, and the covariates."""

    keys: dict
    facts: Conversion
    labels: list
    weight: Conversion

    @classmethod
    def of(cls, roles: Roles, decimals: Mapping) -> "LongTable":
        facts, weight = Conversion(roles.facts, decimals), Conversion(roles.weight, decimals)
        return cls(roles.keys, facts, roles.labels, weight)

    @property
    def sources(self) -> list:
        return [*self.keys, *self.facts.sources, *self.weight.sources]

    def rows(self, frame: pd.DataFrame) -> KeyedRows:
        keys, facts = read_keys(frame, self.keys), self.facts(frame)
        weights = self._weights(frame)
        reasons = {
            "without a bag id": keys.isna().any(axis=1).to_numpy(),
            "without a label": facts[self.labels].isna().any(axis=1).to_numpy(),
            "with a weight of zero": np.False_ if weights is None else weights == 0,
        }
        keep, left_out = np.ones(len(frame), dtype=bool), Counter[str]()
        for reason, applies in reasons.items():
            left_out[reason] = int(np.sum(keep & applies))
            keep &= ~applies
        if weights is not None:
            blank, column = keep & np.isnan(weights), frame[self.weight.sources[0]]
            refuse_cells(column, blank, "holds the weights", "give every row a weight")
        bag = np.full(len(frame), -1)
        bag[keep], ids = number_keys(keys[keep])
        return KeyedRows(frame, ids, bag, facts, weights, +left_out)

    def tabulate(self, frame: pd.DataFrame) -> BagTable:
        return tabulate(self.rows(frame))

    def _weights(self, frame: pd.DataFrame) -> np.ndarray | None:
        if not self.weight.columns:
            return None
        weights = self.weight(frame).to_numpy()[:, 0]
        column = frame[self.weight.sources[0]]
        refuse_cells(column, weights < 0, "holds the weights", "a weight cannot be negative")
        return weights


def tabulate(rows: KeyedRows) -> BagTable:
    keep = rows.bag >= 0
    bag = rows.bag[keep]
    if rows.weights is None:
        totals = np.repeat(np.bincount(bag).astype(np.float64)[:, None], 3, axis=1)
    else:
        totals = _sum_by(bag, rows.weights[keep, None] ** np.arange(3))
    return BagTable(agreed(rows.facts[keep], bag, rows.ids), totals, rows.left_out)


def to_piece(ids: pd.Index, features: Conversion, rows: KeyedRows) -> Piece:
    """The converted features of the rows that belong to one of `ids`, grouped by bag."""
    bag = np.append(ids.get_indexer(rows.ids), -1)[rows.bag]
    keep = slice(None) if np.all(bag >= 0) else bag >= 0
    weights = None if rows.weights is None else rows.weights[keep]
    return Piece.grouping(features(rows.frame.iloc[keep]), bag[keep], weights)


def _sum_by(bag: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(bag, column) for column in values.T])


def agreed(facts: pd.DataFrame, bag: np.ndarray, ids: pd.Index) -> pd.DataFrame:
    """The one value that each bag has in each column. A blank agrees with anything."""
    result = pd.DataFrame(index=ids)
    for name, column in facts.items():
        codes, values = pd.factorize(column)
        highest = np.full(len(ids), -1)
        np.maximum.at(highest, bag, codes)
        differs = (codes >= 0) & (codes != highest[bag])
        if differs.any():
            row = np.argmax(differs)
            raise ValueError(
                f"column {name!r} varies within bag {ids[[bag[row]]].tolist()[0]!r} "
                f"({values[codes[row]]} and {values[highest[bag[row]]]}), but a label or "
                "covariate has one value for each bag; correct it, or check the bag's key"
            )
        # Joining parts that have different categories leaves plain text.
        dtype = np.float64 if is_numeric(column.dtype) else "category"
        result[name] = pd.Series(np.asarray(values)).reindex(highest).astype(dtype).array
    return result


def join_labels(
    samples: BagTable, frame: pd.DataFrame, key: list, convert: Conversion, labels: list
) -> BagTable:
    """The bags that have a row in `frame`, with its facts. Unmatched keys are reported.

    Only rows that match a bag are converted, so a fault elsewhere in the table does no harm.
    """
    ids = samples.facts.index
    keys = read_keys(frame, dict(zip(key, key, strict=True)))
    has_key = keys.notna().all(axis=1).to_numpy()
    if not has_key.all():
        notify(f"left out {counted(int(np.sum(~has_key)), 'row')} of the labels without a bag id")
    offered = key_index(keys[has_key])
    wanted, spelled = comparable(ids, offered)
    position = wanted.get_indexer(spelled)
    matched = position >= 0

    found = agreed(convert(frame[has_key][matched]), position[matched], ids)
    has_label = np.isin(np.arange(len(ids)), position)
    has_label &= found[labels].notna().all(axis=1).to_numpy()
    if not has_label.any():
        raise ValueError(
            f"no bag has a label: the samples' ids are {listing(ids)} and the labels' ids are "
            f"{listing(offered)}; check bag= and labels_key="
        )
    if not has_label.all():
        bags, rows = int(np.sum(~has_label)), int(samples.totals[~has_label, 0].sum())
        notify(
            f"left out {counted(bags, 'bag')} ({counted(rows, 'row')}) without a label in the "
            f"labels table: {listing(ids[~has_label])}"
        )
    if not matched.all():
        unused = offered[~matched].unique()
        notify(f"no samples for {counted(len(unused), 'key')} of the labels: {listing(unused)}")
    facts = pd.concat([samples.facts, found], axis=1)[has_label]
    return BagTable(facts, samples.totals[has_label], samples.left_out)


def read_keys(frame: pd.DataFrame, names: Mapping) -> pd.DataFrame:
    """The key columns, renamed. Text keeps its spelling but not its padding; empty is NaN."""
    keys = frame[list(names)].rename(columns=names).reset_index(drop=True)
    for name, column in keys.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            keys[name] = column = pd.Series(column.to_numpy())
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) != "integer":
            keys[name] = to_text(column)
    return keys


def number_keys(keys: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the distinct keys, which are in order of first appearance."""
    positions = keys.groupby([column for _, column in keys.items()], sort=False).ngroup().to_numpy()
    first = np.flatnonzero(np.diff(np.maximum.accumulate(positions), prepend=-1))
    distinct = keys.iloc[first].infer_objects()
    for name, column in distinct.items():
        # A blank makes pandas store integer ids as floats.
        if column.dtype.kind == "f" and np.all((column % 1 == 0) & (column.abs() < 2**63)):
            distinct[name] = column.astype(np.int64)
    return positions, key_index(distinct)
