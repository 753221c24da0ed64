"""The first pass over a long table: which bags it has, and each one's labels and covariates.

Those are either repeated beside the samples, or joined from a table with a row for each bag.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from bpd_models.pairing import comparable, key_index
from bpd_prob.data.cells import is_numeric, refuse_cells, to_text
from bpd_prob.data.names import counted, listing, notify
from bpd_prob.data.storage import Chunk, Piece
from bpd_prob.io.columns import Conversion, Roles
from bpd_prob.io.labels import LabelColumns


class KeyedRows(NamedTuple):
    """Unconverted rows, with each one's position in `ids`, or -1 if it was left out."""

    chunk: Chunk
    ids: pd.Index
    bag: np.ndarray
    facts: pd.DataFrame
    left_out: Counter[str]

    def positions(self, ids: pd.Index) -> np.ndarray:
        """Each row's position among other ids, or -1 if its bag is not one of them."""
        return np.append(ids.get_indexer(self.ids), -1)[self.bag]


class BagTable(NamedTuple):
    """A row for each bag, in order of first appearance: labels and covariates; size, Σw, Σw²."""

    facts: pd.DataFrame
    totals: np.ndarray
    left_out: Counter[str]

    def merge(self, other: "BagTable") -> "BagTable":
        if not len(other.facts) or not len(self.facts):
            either = self if len(self.facts) else other
            return either._replace(left_out=self.left_out + other.left_out)
        ours, theirs = (each.facts.index.to_frame().dtypes for each in (self, other))
        if mixed := [
            name for name in ours.index if is_numeric(ours[name]) != is_numeric(theirs[name])
        ]:
            raise ValueError(
                f"the key {mixed[0]!r} is text in some parts of the table and numbers in others; "
                "give it one type"
            )
        facts = pd.concat([self.facts, other.facts])
        bag, ids = number_keys(facts.index.to_frame(index=False))
        totals = _sum_by(bag, np.vstack([self.totals, other.totals]), len(ids))
        return BagTable(agreed(facts, bag, ids), totals, self.left_out + other.left_out)

    def occupied(self) -> "BagTable":
        """Without the bags whose counts are all zero. Counts that are really shares are refused."""
        sizes, people, squares = self.totals.T
        keep = sizes > 0
        if np.any(sizes > 1) and np.allclose([people[keep], squares[keep]], 1, atol=0.02):
            raise ValueError(
                "the counts add up to one in each bag, so they are shares; multiply them by each "
                "bag's number of people"
            )
        if not keep.all():
            empty = self.facts.index[~keep]
            notify(f"left out {counted(len(empty), 'bag')} with counts of zero: {listing(empty)}")
        return self.only(keep)

    def only(self, keep: np.ndarray) -> "BagTable":
        return BagTable(self.facts[keep], self.totals[keep], self.left_out)


@dataclass(frozen=True)
class LongTable:
    """The columns that describe bags. `facts` are any `labels` and the covariates.

    With a `group`, the table is wide: a row is read as one row for each column of `counts`.
    """

    keys: dict
    facts: Conversion
    labels: LabelColumns
    weight: Conversion
    counts: Conversion
    group: Hashable | None

    @classmethod
    def of(cls, roles: Roles, every: Conversion, labels: LabelColumns) -> "LongTable":
        numbers = roles.facts, roles.weight, roles.counts
        facts, weight, counts = (replace(every, columns=columns) for columns in numbers)
        return cls(roles.keys, facts, labels, weight, counts, roles.group)

    @property
    def sources(self) -> list:
        return [*self.keys, *self.facts.sources, *self.weight.sources, *self.counts.sources]

    def rows(self, frame: pd.DataFrame) -> KeyedRows:
        keys, facts = read_keys(frame, self.keys), self.facts(frame)
        weights = self._weights(frame)
        counts = self.counts(frame).to_numpy(np.float64)
        occupied = (counts != 0).any(axis=1) if self.counts.columns else np.True_
        reasons = {
            "without a bag id": keys.isna().any(axis=1).to_numpy(),
            "without a label": ~self.labels.is_known(facts),
            "with a weight of zero": np.False_ if weights is None else weights == 0,
        }
        keep, left_out = np.ones(len(frame), dtype=bool), Counter[str]()
        for reason, applies in reasons.items():
            left_out[reason] = int(np.sum(keep & applies & occupied))
            keep &= ~applies
        if weights is not None:
            blank, column = keep & occupied & np.isnan(weights), frame[self.weight.sources[0]]
            refuse_cells(column, blank, "holds the weights", "give every row a weight")
        bag = np.full(len(frame), -1)
        bag[keep], ids = number_keys(keys[keep])
        rows = KeyedRows(Chunk.ungrouped(frame, weights, None), ids, bag, facts, +left_out)
        return self._counted(rows, counts) if self.counts.columns else rows

    def tabulate(self, frame: pd.DataFrame) -> BagTable:
        return tabulate(self.rows(frame))

    def _weights(self, frame: pd.DataFrame) -> np.ndarray | None:
        if not self.weight.columns:
            return None
        weights = self.weight(frame).to_numpy()[:, 0]
        column = frame[self.weight.sources[0]]
        refuse_cells(column, weights < 0, "holds the weights", "a weight cannot be negative")
        return weights

    def _counted(self, rows: KeyedRows, counts: np.ndarray) -> KeyedRows:
        """A row for each positive one of `counts` [rows, columns of counts]."""
        frame, weights, kept = rows.chunk.frame, rows.chunk.weights, rows.bag[:, None] >= 0
        for source, wrong in zip(self.counts.sources, (kept & ~(counts >= 0)).T, strict=True):
            area = listing(rows.ids[rows.bag[wrong][:1]])
            remedy = f"give bag {area} a count of zero or more"
            refuse_cells(frame[source], wrong, "holds counts", remedy)
        row, column = np.nonzero(kept & (counts > 0))
        frame = frame.iloc[row]
        if self.group is not None:
            levels = [str(level.name) for level in self.counts.columns]
            frame[self.group] = pd.Categorical.from_codes(column, levels)
        weights = None if weights is None else weights[row]
        chunk = Chunk.ungrouped(frame, weights, counts[row, column])
        return rows._replace(chunk=chunk, bag=rows.bag[row], facts=rows.facts.iloc[row])


def tabulate(rows: KeyedRows) -> BagTable:
    """The bags of some rows. A bag whose counts are all zero has totals of zero."""
    keep, chunk = rows.bag >= 0, rows.chunk
    bag, n_bags = rows.bag[keep], len(rows.ids)
    if chunk.weights is None:
        totals = np.repeat(np.bincount(bag).astype(np.float64)[:, None], 3, axis=1)
    else:
        singly = replace(chunk, offsets=np.arange(len(keep) + 1))
        totals = _sum_by(bag, singly.totals()[keep], n_bags)
    return BagTable(agreed(rows.facts[keep], bag, rows.ids), totals, rows.left_out)


def to_piece(ids: pd.Index, features: Conversion, rows: KeyedRows) -> Piece:
    """The converted features of the rows that belong to one of `ids`, grouped by bag."""
    bag = rows.positions(ids)
    keep = slice(None) if np.all(bag >= 0) else bag >= 0
    chunk = rows.chunk.rows(keep, rows.chunk.offsets)
    return Piece.grouping(replace(chunk, frame=features(chunk.frame)), bag[keep])


def _sum_by(bag: np.ndarray, values: np.ndarray, n_bags: int) -> np.ndarray:
    return np.column_stack([np.bincount(bag, column, n_bags) for column in values.T])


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
    samples: BagTable, frame: pd.DataFrame, key: list, convert: Conversion, labels: LabelColumns
) -> BagTable:
    """The bags that have a row in `frame`, with its facts. Unmatched keys are reported.

    Only rows that match a bag are converted, so a fault elsewhere in the table does no harm.
    """
    ids = samples.facts.index
    if len(key) != ids.nlevels:
        raise ValueError(
            f"the bags' ids have {ids.nlevels} part(s), but the labels' have {len(key)}"
        )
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
    has_label &= labels.is_known(found)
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
    return samples._replace(facts=pd.concat([samples.facts, found], axis=1)).only(has_label)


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
        _refuse_rounded_ids(column)
        # A blank makes pandas store integer ids as floats.
        if column.dtype.kind == "f" and np.all(column % 1 == 0):
            distinct[name] = column.astype(np.int64)
    return positions, key_index(distinct)


def _refuse_rounded_ids(ids: pd.Series) -> None:
    """Long ids lose digits as floats, or as a spreadsheet's 1.23457E+17, and their bags merge."""
    if ids.dtype.kind == "f":
        rounded = ids[np.spacing(ids.abs()) > 1]
    else:
        rounded = ids[ids.astype("str").str.fullmatch(r"\d[.,]\d{4,}[eE]\+[1-9]\d")]
    if len(rounded):
        raise ValueError(
            f"the ids in column {ids.name!r} have been rounded, as in {listing(rounded[:1])}, so "
            "different bags may share one; load or save the original ids as text or as integers"
        )
