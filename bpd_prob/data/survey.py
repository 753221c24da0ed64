"""The first pass over a long table: which bags it has, and what each one's rows agree on."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bpd_prob.data.cells import is_numeric, refuse_cells
from bpd_prob.data.chunks import Piece
from bpd_prob.data.conversion import Conversion
from bpd_prob.data.keys import number_keys, read_keys


class Rows(NamedTuple):
    """Raw rows, with each one's position in `ids`, or -1 if it was left out."""

    frame: pd.DataFrame
    ids: pd.Index
    bag: np.ndarray
    facts: pd.DataFrame
    weights: np.ndarray | None
    left_out: Counter[str]


class Survey(NamedTuple):
    """A row for each bag, in order of first appearance: labels and covariates; count, Σw, Σw²."""

    facts: pd.DataFrame
    totals: np.ndarray
    left_out: Counter[str]

    def merge(self, other: "Survey") -> "Survey":
        if not len(other.facts) or not len(self.facts):
            either = self if len(self.facts) else other
            return either._replace(left_out=self.left_out + other.left_out)
        facts = pd.concat([self.facts, other.facts])
        bag, ids = number_keys(facts.index.to_frame(index=False))
        totals = _sum_by(bag, np.vstack([self.totals, other.totals]))
        return Survey(agreed(facts, bag, ids), totals, self.left_out + other.left_out)


@dataclass(frozen=True)
class LongTable:
    """The columns that describe bags. `facts` are the `labels`, by name, and the covariates."""

    keys: dict
    facts: Conversion
    labels: list
    weight: Conversion

    @property
    def sources(self) -> list:
        return [*self.keys, *self.facts.sources, *self.weight.sources]

    def rows(self, frame: pd.DataFrame) -> Rows:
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
        return Rows(frame, ids, bag, facts, weights, +left_out)

    def survey(self, frame: pd.DataFrame) -> Survey:
        return survey(self.rows(frame))

    def _weights(self, frame: pd.DataFrame) -> np.ndarray | None:
        if not self.weight.columns:
            return None
        weights = self.weight(frame).to_numpy()[:, 0]
        column = frame[self.weight.sources[0]]
        refuse_cells(column, weights < 0, "holds the weights", "a weight cannot be negative")
        return weights


def survey(rows: Rows) -> Survey:
    keep = rows.bag >= 0
    bag = rows.bag[keep]
    if rows.weights is None:
        totals = np.repeat(np.bincount(bag).astype(np.float64)[:, None], 3, axis=1)
    else:
        totals = _sum_by(bag, rows.weights[keep, None] ** np.arange(3))
    return Survey(agreed(rows.facts[keep], bag, rows.ids), totals, rows.left_out)


def to_piece(ids: pd.Index, features: Conversion, rows: Rows) -> Piece:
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
