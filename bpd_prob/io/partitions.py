"""Passes over a table that is never held whole: a file part by part, or on Dask's workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow.parquet as pq

from bpd_prob.data.names import notify
from bpd_prob.data.storage import rows_per_chunk
from bpd_prob.io.files import compression_of
from bpd_prob.io.tables import DaskTable, ParquetTable, Table
from bpd_prob.io.text import DelimitedFile

T = TypeVar("T")

# Results wait in memory to be merged, so only this many partitions are computed at a time.
_WINDOW = 64


@dataclass(frozen=True, eq=False)
class TableParts:
    """Some columns of a table, whose files have to keep the `version_of` that they first had.

    Dask's tasks run on its current scheduler, which reruns those that a dead worker held.
    """

    table: Table
    columns: list
    version: list

    def map(self, task: Callable[[pd.DataFrame], T]) -> Iterator[T]:
        columns = list(dict.fromkeys(self.columns))
        self._check_unchanged()
        if isinstance(self.table, DaskTable):
            yield from _on_workers(task, self.table.delayed(columns))
        else:
            yield from map(task, self.table.parts(columns))
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        for path, then, now in zip(
            self.table.paths, self.version, version_of(self.table), strict=True
        ):
            if then != now:
                raise ValueError(f"{path.name} has changed since read_bags read it; call it again")


def version_of(table: Table) -> list[tuple[int, int]]:
    """The size of each of a table's files, and the time when it was last written."""
    return [(facts.st_size, facts.st_mtime_ns) for facts in map(Path.stat, table.paths)]


def first_rows(table: Table) -> pd.DataFrame:
    """Enough rows to tell the columns' types."""
    parts, wanted = [], rows_per_chunk(len(table.columns)) // 4
    for part in table.parts(table.columns):
        parts.append(part)
        if sum(map(len, parts)) >= wanted:
            break
    return pd.concat(parts) if parts else table.read()


def on_workers(table: Table, block_bytes: int = 2**26) -> Table:
    """A file that Dask's workers read in parts, by the same rules as one process would.

    Text is cut at line ends, so a quoted cell that holds a line break may be refused.
    """
    from dask import compute, delayed

    if isinstance(table, ParquetTable):
        readers = [
            partial(member.read, group=group)
            for member in table.members
            for group in range(pq.read_metadata(member.path).num_row_groups)
        ]
    elif isinstance(table, DelimitedFile) and _can_be_cut(table):
        spans = list(pairwise(_line_starts(table.path, block_bytes)))
        # Counting the lines first lets an error name its row in the whole file.
        counts = compute(*(delayed(_count_lines)(table.path, span) for span in spans[:-1]))
        starts = zip(spans, accumulate(counts, initial=0), strict=True)
        readers = [partial(_read_lines, table, span, before) for span, before in starts]
    else:
        notify(
            "this process reads the data, since workers can share only Parquet files and "
            "uncompressed text"
        )
        return table
    return DaskTable(table.columns, partial(_delayed_reads, readers), table.paths)


def _on_workers(task: Callable[[pd.DataFrame], T], parts: list) -> Iterator[T]:
    import dask

    # As a node of the graph, the task and its arrays travel once and not with each partition.
    shared = dask.delayed([task], traverse=False)
    for start in range(0, len(parts), _WINDOW):
        window = parts[start : start + _WINDOW]
        yield from dask.compute(*(dask.delayed(_apply)(shared, part) for part in window))


def _apply(tasks: list[Callable[[pd.DataFrame], T]], part: pd.DataFrame) -> T:
    return tasks[0](part)


def _delayed_reads(readers: list, columns: list) -> list[Any]:
    from dask import delayed

    return [delayed(partial(read, columns))() for read in readers]


def _can_be_cut(table: DelimitedFile) -> bool:
    return not compression_of(table.path) and "\n".encode(table.encoding) == b"\n"


def _line_starts(path: Path, block_bytes: int) -> list[int]:
    """Positions about `block_bytes` apart at which a line starts, and then the file's size."""
    starts, size = [0], path.stat().st_size
    with path.open("rb") as file:
        while starts[-1] < size:
            starts.append(min(file.seek(starts[-1] + block_bytes) + len(file.readline()), size))
    return starts


def _read_span(path: Path, span: tuple[int, int]) -> bytes:
    with path.open("rb") as file:
        return file.read(span[1] - file.seek(span[0]))


def _count_lines(path: Path, span: tuple[int, int]) -> int:
    return _read_span(path, span).count(b"\n")


def _read_lines(
    table: DelimitedFile, span: tuple[int, int], before: int, columns: list
) -> pd.DataFrame:
    return table.read_block(_read_span(table.path, span), before)[columns]
