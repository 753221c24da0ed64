"""Where the samples of `Bags` live, and the chunks in which every model reads them.

Samples are held in memory, or in partitions that are read again for each pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pandas as pd

from bpd_prob.data.notation import notations_of
from bpd_prob.data.schema import Census, Schema

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Samples of m bags: rows `offsets[i]:offsets[i + 1]` of `frame` belong to the i-th.

    Each of the m has at least one row here, and may have more in other chunks. With `counts`, a
    row stands for that many samples, and its entry in `weights` is the total weight of them all.
    """

    frame: pd.DataFrame
    offsets: np.ndarray
    weights: np.ndarray | None = None
    counts: np.ndarray | None = None

    @classmethod
    def ungrouped(
        cls, frame: pd.DataFrame, unit_weights: np.ndarray | None, counts: np.ndarray | None
    ) -> "Chunk":
        """Rows as one bag, from the weight of a single sample in each row."""
        weights = unit_weights
        if counts is not None:
            weights = counts if unit_weights is None else counts * unit_weights
        return cls(frame, np.array([0, len(frame)]), weights, counts)

    @property
    def sizes(self) -> np.ndarray:
        """Each bag's number of rows here, whatever their counts."""
        return np.diff(self.offsets)

    @property
    def repeats(self) -> np.ndarray | None:
        """The counts as whole numbers of at least one, for drawing and counting samples."""
        return None if self.counts is None else np.rint(self.counts).astype(np.int64).clip(1)

    @property
    def unit_weights(self) -> np.ndarray | None:
        """The weight of one of the `repeats` of each row."""
        repeats = self.repeats
        return self.weights if self.weights is None or repeats is None else self.weights / repeats

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Each bag's weighted sum of per-row values: [rows, k] -> [m, k]."""
        if self.weights is not None:
            values = values * self.weights[:, None]
        return np.add.reduceat(values, self.offsets[:-1], axis=0, dtype=np.float64)

    def totals(self) -> np.ndarray:
        """Each bag's number of samples, Σw and Σw²: [m, 3]."""
        if self.weights is None:
            return np.repeat(self.sizes[:, None].astype(np.float64), 3, axis=1)
        squares = self.weights**2 if self.counts is None else self.weights**2 / self.counts
        sums = np.add.reduceat(np.column_stack([self.weights, squares]), self.offsets[:-1])
        return np.column_stack([self.n_samples(), sums])

    def n_samples(self) -> np.ndarray:
        """Each bag's number of samples here, which is its number of rows without `counts`."""
        repeats = self.repeats
        return self.sizes if repeats is None else np.add.reduceat(repeats, self.offsets[:-1])

    def rows(self, rows: np.ndarray | slice, offsets: np.ndarray) -> "Chunk":
        """The given rows, grouped anew."""
        weights, counts = (None if v is None else v[rows] for v in (self.weights, self.counts))
        return Chunk(self.frame.iloc[rows], offsets, weights, counts)


class Piece(NamedTuple):
    """A chunk, and the increasing positions [m] of its bags among all the bags."""

    bags: np.ndarray
    chunk: Chunk

    @classmethod
    def grouping(cls, chunk: Chunk, bag: np.ndarray) -> Self:
        """Group a chunk's rows anew by their bag positions [rows]."""
        counts = np.bincount(bag)
        bags = np.flatnonzero(counts)
        offsets = offsets_of(counts[bags])
        rows = slice(None) if np.all(bag[1:] >= bag[:-1]) else _stable_order(bag)
        return cls(bags, chunk.rows(rows, offsets))

    @classmethod
    def joining(cls, pieces: list["Piece"]) -> Self:
        """One piece with the rows of several."""
        chunks = [piece.chunk for piece in pieces]
        weights, counts = (
            None if parts[0] is None else np.concatenate(parts)
            for parts in zip(*((chunk.weights, chunk.counts) for chunk in chunks), strict=True)
        )
        frame = pd.concat([chunk.frame for chunk in chunks])
        # Parts with different categories are joined as plain text.
        frame = frame.astype(dict.fromkeys(chunks[0].frame.select_dtypes("category"), "category"))
        whole = Chunk(frame, np.array([0, len(frame)]), weights, counts)
        return cls.grouping(whole, np.concatenate([piece.row_bags for piece in pieces]))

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


class Partitions(Protocol):
    """A long table in parts, such as a large file or a Dask DataFrame."""

    def map(self, task: Callable[[pd.DataFrame], T]) -> Iterator[T]:
        """The result of the task on each part, in order."""


@dataclass(frozen=True, eq=False)
class InMemory:
    whole: Piece
    n_bags: int

    @property
    def columns(self) -> pd.Index:
        return self.whole.chunk.frame.columns

    @cached_property
    def pieces(self) -> list[Piece]:
        return list(_cut(self.whole))

    def map(self, task: Callable[[Piece], T]) -> Iterator[T]:
        return map(task, self.pieces)

    def transformed(self, step: Callable[[Piece], Piece], n_bags: int) -> "InMemory":
        return InMemory(step(self.whole), n_bags)

    def schema(self) -> Schema:
        return Schema.fit(self.whole.chunk.frame, self.whole.chunk.counts, self.whole.row_bags)


@dataclass(frozen=True, eq=False)
class Partitioned:
    """`steps` turn a partition into a piece whose columns have the dtypes of `template`."""

    partitions: Partitions
    template: pd.DataFrame
    steps: tuple[Callable, ...]
    n_bags: int

    @property
    def columns(self) -> pd.Index:
        return self.template.columns

    def map(self, task: Callable[[Piece], T]) -> Iterator[T]:
        for results in self.partitions.map(partial(_run, self.steps, task)):
            yield from results

    def transformed(self, step: Callable[[Piece], Piece], n_bags: int) -> "Partitioned":
        return replace(self, steps=(*self.steps, step), n_bags=n_bags)

    def schema(self) -> Schema:
        census = reduce(Census.merge, self.map(_census))
        return Schema.of(census, notations_of(self.template)).announced()


Source = InMemory | Partitioned


def _cut(piece: Piece) -> Iterator[Piece]:
    rows, columns = piece.chunk.frame.shape
    step = rows_per_chunk(columns)
    return (piece.between(start, min(start + step, rows)) for start in range(0, rows, step))


def _run(steps: tuple[Callable, ...], task: Callable[[Piece], T], part: Any) -> list[T]:
    for step in steps:
        part = step(part)
    return [task(piece) for piece in _cut(part)]


def _census(piece: Piece) -> Census:
    return Census.of(piece.chunk.frame, piece.chunk.counts, piece.row_bags)


def split_source(source: Source, by: list) -> tuple[Source, pd.DataFrame]:
    """A source whose bags are the subgroups, and their sorted `parent` positions and values.

    A blank is a value like any other.
    """
    if "parent" in by:
        raise ValueError(
            "cannot split by a column named 'parent', which the result uses; rename it"
        )
    found = None
    for part in source.map(partial(_distinct, by)):
        found = pd.concat([found, part], ignore_index=True).drop_duplicates()
    assert found is not None
    groups = found.sort_values(["parent", *by], ignore_index=True)
    return source.transformed(partial(_regroup, groups, by), len(groups)), groups


def _membership(by: list, piece: Piece) -> pd.DataFrame:
    values = {name: np.asarray(piece.chunk.frame[name]) for name in by}
    return pd.DataFrame({"parent": piece.row_bags, **values})


def _distinct(by: list, piece: Piece) -> pd.DataFrame:
    return _membership(by, piece).drop_duplicates()


def _regroup(groups: pd.DataFrame, by: list, piece: Piece) -> Piece:
    rows = pd.MultiIndex.from_frame(_membership(by, piece))
    return Piece.grouping(piece.chunk, pd.MultiIndex.from_frame(groups).get_indexer(rows))
