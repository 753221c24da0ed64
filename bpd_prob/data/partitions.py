"""Passes over a table that is never held whole: a file part by part, or Dask's partitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

from bpd_prob.data.chunks import rows_per_chunk
from bpd_prob.data.sources import Partitions
from bpd_prob.data.tables import DaskTable, Table

T = TypeVar("T")

# Results wait in memory to be merged, so only this many partitions are computed at a time.
_WINDOW = 64


@dataclass(frozen=True, eq=False)
class Streamed:
    table: Table
    columns: list

    def map(self, task: Callable[[pd.DataFrame], T]) -> Iterator[T]:
        return map(task, self.table.parts(self.columns))


@dataclass(frozen=True, eq=False)
class Distributed:
    """Tasks run on Dask's current scheduler, which reruns those that a dead worker held."""

    frame: Any

    def map(self, task: Callable[[pd.DataFrame], T]) -> Iterator[T]:
        import dask

        parts = self.frame.to_delayed()
        # As a node of the graph, the task and its arrays travel once and not with each partition.
        shared = dask.delayed([task], traverse=False)
        for start in range(0, len(parts), _WINDOW):
            window = parts[start : start + _WINDOW]
            yield from dask.compute(*(dask.delayed(_apply)(shared, part) for part in window))


def partitions_of(table: Table, columns: list) -> Partitions:
    columns = list(dict.fromkeys(columns))
    if isinstance(table, DaskTable):
        return Distributed(table.frame[columns])
    return Streamed(table, columns)


def first_rows(table: Table) -> pd.DataFrame:
    """Enough rows to tell the columns' types."""
    parts, wanted = [], rows_per_chunk(len(table.columns)) // 4
    for part in table.parts(table.columns):
        parts.append(part)
        if sum(map(len, parts)) >= wanted:
            break
    return pd.concat(parts) if parts else table.read()


def _apply(tasks: list[Callable[[pd.DataFrame], T]], part: pd.DataFrame) -> T:
    return tasks[0](part)
