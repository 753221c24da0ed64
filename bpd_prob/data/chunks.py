"""Runs of samples grouped by bag: the unit in which every model reads its data."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Chunk:
    """Samples of m bags: rows `offsets[i]:offsets[i + 1]` of `frame` belong to the i-th.

    Each of the m has at least one row here, and may have more in other chunks.
    """

    frame: pd.DataFrame
    offsets: np.ndarray
    weights: np.ndarray | None = None

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Each bag's weighted sum of per-row values: [rows, k] -> [m, k]."""
        if self.weights is not None:
            values = values * self.weights[:, None]
        return np.add.reduceat(values, self.offsets[:-1], axis=0, dtype=np.float64)

    def rows(self, rows: np.ndarray | slice, offsets: np.ndarray) -> "Chunk":
        """The given rows, grouped anew."""
        weights = None if self.weights is None else self.weights[rows]
        return Chunk(self.frame.iloc[rows], offsets, weights)


class Piece(NamedTuple):
    """A chunk, and the increasing positions [m] of its bags among all the bags."""

    bags: np.ndarray
    chunk: Chunk

    @classmethod
    def grouping(cls, frame: pd.DataFrame, bag: np.ndarray, weights: np.ndarray | None) -> Self:
        """Group rows by their bag positions [rows]."""
        counts = np.bincount(bag)
        bags = np.flatnonzero(counts)
        offsets = offsets_of(counts[bags])
        rows = slice(None) if np.all(bag[1:] >= bag[:-1]) else _stable_order(bag)
        return cls(bags, Chunk(frame, offsets, weights).rows(rows, offsets))

    @property
    def row_bags(self) -> np.ndarray:
        """The bag position of each row."""
        return np.repeat(self.bags, self.chunk.sizes)

    def take(self, positions: np.ndarray) -> "Piece":
        """This piece's share of `bags[positions]`. Positions may repeat."""
        present = np.flatnonzero(np.isin(positions, self.bags))
        local = np.searchsorted(self.bags, positions[present])
        sizes = self.chunk.sizes[local]
        offsets = offsets_of(sizes)
        rows = np.repeat(self.chunk.offsets[local] - offsets[:-1], sizes) + np.arange(offsets[-1])
        return Piece(present, self.chunk.rows(rows, offsets))

    def between(self, start: int, stop: int) -> "Piece":
        """Rows `start:stop`, without a copy."""
        offsets = self.chunk.offsets
        first = np.searchsorted(offsets, start, side="right") - 1
        last = np.searchsorted(offsets[:-1], stop)
        clipped = np.clip(offsets[first : last + 1], start, stop) - start
        return Piece(self.bags[first:last], self.chunk.rows(slice(start, stop), clipped))


def _stable_order(bag: np.ndarray) -> np.ndarray:
    # Sorting values is vectorised and a stable argsort is not, so each value carries its row.
    bits = len(bag).bit_length()
    return np.sort((bag.astype(np.int64) << bits) | np.arange(len(bag))) & (2**bits - 1)


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where runs of the given sizes start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def rows_per_chunk(n_columns: int) -> int:
    """Enough rows to hide the cost of a chunk, and few enough that wide ones stay small."""
    return int(np.clip(2**22 // max(n_columns, 1), 2**10, 2**18))
