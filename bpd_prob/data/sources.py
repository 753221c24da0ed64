"""Where the samples of `Bags` live: in memory, or in partitions that are read again each pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import pandas as pd

from bpd_prob.data.chunks import Piece, rows_per_chunk
from bpd_prob.data.schema import Schema, count_levels

T = TypeVar("T")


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
        return Schema.fit(self.whole.chunk.frame)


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
        names = list(self.template.select_dtypes("category"))
        counts = {name: count_levels(self.template[name]) for name in names}
        if names:
            for part in self.map(partial(_count_levels, names)):
                counts = {name: counts[name].add(part[name], fill_value=0) for name in names}
        return Schema.from_counts(list(self.columns), counts, left_out={})


Source = InMemory | Partitioned


def _cut(piece: Piece) -> Iterator[Piece]:
    rows, columns = piece.chunk.frame.shape
    step = rows_per_chunk(columns)
    return (piece.between(start, min(start + step, rows)) for start in range(0, rows, step))


def _run(steps: tuple[Callable, ...], task: Callable[[Piece], T], part: Any) -> list[T]:
    for step in steps:
        part = step(part)
    return [task(piece) for piece in _cut(part)]


def _count_levels(names: list, piece: Piece) -> dict:
    return {name: count_levels(piece.chunk.frame[name]) for name in names}
