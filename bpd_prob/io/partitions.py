"""Passes over a table that is never held whole: a file part by part, or Dask's partitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from bpd_prob.data.storage import Partitions, rows_per_chunk
from bpd_prob.io.tables import DaskTable, ParquetFile, Table, open_table
from bpd_prob.io.text import DelimitedFile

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


def read_on_workers(path: Path, encoding: str = "utf-8", block_bytes: int = 2**26) -> Any:
    """The cells of a text file, a Parquet file or a folder of them, which every worker can open.

    Text is cut at line ends, so a quoted cell that holds a line break may be refused.
    """
    import dask
    import dask.dataframe as dd
    from dask.bytes import read_bytes

    path = path.expanduser().absolute()
    table = None if path.is_dir() else open_table(path, encoding)
    if table is None or isinstance(table, ParquetFile):
        return dd.read_parquet(path, index=False)
    if not isinstance(table, DelimitedFile) or table.is_compressed or not _has_plain_lines(table):
        raise ValueError(
            f"{path.name} cannot be shared out among workers: save it as Parquet, or as "
            "uncompressed UTF-8 text"
        )
    _, (blocks,) = read_bytes([str(path)], delimiter=b"\n", blocksize=block_bytes, sample=False)
    # Counting the lines first lets an error name its row in the whole file.
    counts = dask.compute(*(block.count(b"\n") for block in blocks[:-1]))
    read = dask.delayed(table.read_block)
    parts = [read(*pair) for pair in zip(blocks, accumulate(counts, initial=0), strict=True)]
    return dd.from_delayed(parts, meta=table.read_block(b"", 0))


def _has_plain_lines(table: DelimitedFile) -> bool:
    return "\n".encode(table.encoding) == b"\n"
