"""One view of everything that can be read: tables in memory, files, folders and Dask."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import unquote

import pandas as pd
import pyarrow.parquet as pq

from bpd_prob.data.cells import as_pandas, from_arrow, refuse_cells, to_text
from bpd_prob.data.names import check_distinct, listing, notify
from bpd_prob.data.storage import rows_per_chunk
from bpd_prob.io import files, formats
from bpd_prob.io.text import DelimitedFile, explained
from bpd_prob.io.value_labels import Words


class Table(Protocol):
    """Raw cells, whose index names the rows in error messages."""

    @property
    def columns(self) -> list: ...

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that each pass reads again."""

    @property
    def memory(self) -> float:
        """Roughly the bytes that reading all of it would add."""

    def read(self) -> pd.DataFrame: ...

    def parts(self, columns: list) -> Iterator[pd.DataFrame]: ...


@dataclass(frozen=True, eq=False)
class Loaded:
    """A table in memory, with the value labels of its file, if it had any."""

    frame: pd.DataFrame
    codebook: Mapping[Hashable, Words] = field(default_factory=dict)
    paths = ()
    memory = 0

    @property
    def columns(self) -> list:
        return list(self.frame.columns)

    def read(self) -> pd.DataFrame:
        return self.frame

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        yield self.frame[columns]


@dataclass(frozen=True)
class ParquetFile:
    """Rows are indexed from `start` + 1. `keys` are columns that the names of its folders give.

    The columns `as_text` are text in some of the table's files, and so in all.
    """

    path: Path
    keys: dict[str, str | None]
    start: int
    as_text: frozenset[str] = frozenset()

    def read(self, columns: list, group: int | None = None) -> pd.DataFrame:
        """All the rows, or those of one row group."""
        with self._open() as file:
            groups = range(file.num_row_groups) if group is None else [group]
            skipped = sum(file.metadata.row_group(i).num_rows for i in range(group or 0))
            return self._frame(file.read_row_groups(groups, self._own(columns)), columns, skipped)

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        skipped = 0
        with self._open() as file:
            for batch in file.iter_batches(
                rows_per_chunk(len(columns)), columns=self._own(columns)
            ):
                yield self._frame(batch, columns, skipped)
                skipped += batch.num_rows

    def _open(self) -> pq.ParquetFile:
        # Without a buffer size, a whole row group is read at once, however large.
        return pq.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False)

    def _own(self, columns: list) -> list:
        return [name for name in columns if name not in self.keys]

    def _frame(self, cells: Any, columns: list, skipped: int) -> pd.DataFrame:
        index = pd.RangeIndex(cells.num_rows) + self.start + skipped + 1
        keys = {name: pd.Series(key, index, dtype="str") for name, key in self.keys.items()}
        frame = from_arrow(cells).set_axis(index).assign(**keys)[columns]
        for name in self.as_text.intersection(columns):
            frame[name] = text = to_text(frame[name])
            remedy = "7 and 007 may be one value or two, so give the column one type"
            rule = "is text in some files and numbers in others,"
            refuse_cells(text, text.str.fullmatch(r"0\d+").to_numpy(), rule, remedy)
        return frame


@dataclass(frozen=True)
class ParquetTable:
    """A Parquet file, or a folder of them. A folder such as `month=01` gives a column of text."""

    members: list[ParquetFile]
    columns: list
    memory: int

    @classmethod
    def open(cls, root: Path) -> Self:
        members, first, start = list[ParquetFile](), list[str](), 0
        text, numbers = set[str](), set[str]()
        for path in _parquet_files(root) if root.is_dir() else [root]:
            metadata = pq.read_metadata(path)
            types = metadata.schema.to_arrow_schema()
            stored = types.names
            text |= {each.name for each in types if "string" in str(each.type)}
            numbers |= {
                each.name for each in types if re.match("u?int|double|float", str(each.type))
            }
            if root.is_dir():  # pandas saves the row numbers of some parts and not of others.
                stored = [name for name in stored if not name.startswith("__index_level_")]
            pairs = (
                part.split("=", 1) for part in path.relative_to(root).parts[:-1] if "=" in part
            )
            keys = {
                unquote(name): None if key == "__HIVE_DEFAULT_PARTITION__" else unquote(key)
                for name, key in pairs
                if unquote(name) not in stored
            }
            first = first or [*stored, *keys]
            check_distinct(stored)
            if odd := set(first) ^ {*stored, *keys}:
                raise ValueError(f"only some of its files have the columns {listing(sorted(odd))}")
            members.append(ParquetFile(path, keys, start))
            start += metadata.num_rows
        members = [replace(each, as_text=frozenset(text & numbers)) for each in members]
        return cls(members, first, 8 * start * len(first))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(member.path for member in self.members)

    def read(self) -> pd.DataFrame:
        return pd.concat([member.read(self.columns) for member in self.members])

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        return (part for member in self.members for part in member.parts(columns))


@dataclass(frozen=True, eq=False)
class DaskTable:
    """`delayed(columns)` gives a Dask task for each part, which returns those columns of it."""

    columns: list
    delayed: Callable[[list], list]
    paths: tuple[Path, ...] = ()
    memory = float("inf")

    def read(self) -> pd.DataFrame:
        import dask

        return pd.concat(dask.compute(*self.delayed(self.columns)))

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        return (part.compute() for part in self.delayed(columns))


def open_table(source: Any, encoding: str | None = None, sheet: str | None = None) -> Table:
    """A table in memory, a Dask DataFrame, or a path whose ending says what kind of file it is."""
    source = as_pandas(source)
    if isinstance(source, str | PathLike):
        return _open_path(Path(source), encoding, sheet)
    if isinstance(source, Loaded | DelimitedFile | ParquetTable | DaskTable):
        return source
    if sheet is not None:
        raise ValueError("sheet= is for a workbook, and this is a table in memory")
    if isinstance(source, pd.DataFrame):
        check_distinct(source.columns)
        return Loaded(source)
    if is_dask(source):
        return DaskTable(list(source.columns), lambda columns: source[columns].to_delayed())
    raise TypeError(f"expected a path or a DataFrame, but got a {type(source).__name__}")


def is_dask(source: Any) -> bool:
    """Whether this is a Dask DataFrame. Dask is optional, so its class cannot be named."""
    return hasattr(source, "to_delayed")


def _open_path(given: Path, encoding: str | None, sheet: str | None) -> Table:
    path = given.expanduser().absolute()
    if not path.exists():
        raise FileNotFoundError(f"there is no file {given}")
    with explained(path, encoding or "utf-8"):
        is_zip = files.compression_of(path) == "zip"
        ending = files.ending_of(Path(files.member_of(path)) if is_zip else path)
        if sheet is not None and ending not in files.EXCEL:
            raise ValueError("it is not a workbook, so it has no sheets; leave out sheet=")
        if path.is_dir() or files.is_parquet(path):
            return ParquetTable.open(path)
        if ending in files.UNSUPPORTED:
            raise ValueError(
                f"{ending} files are not supported; save it as CSV, or as {files.FORMATS}"
            )
        if ending in formats.ENDINGS:
            frame, codebook = formats.read_whole(path, ending, encoding, sheet)
            check_distinct(frame.columns)
            return Loaded(frame, codebook)
    return DelimitedFile.open(path, encoding or "utf-8")


def _parquet_files(folder: Path) -> list[Path]:
    """In the order of their numbers, without the hidden files that Spark and Dask leave."""
    found = [
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(re.fullmatch("[._][^=]*", part) for part in path.relative_to(folder).parts)
    ]
    found.sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
    others = [path for path in found if not files.is_parquet(path)]
    if others == found:
        raise ValueError("it is a folder without Parquet files; name one file in it")
    if others:
        names = listing(path.name for path in others)
        notify(f"read the Parquet files in {folder.name}, and left out {names}")
    return [path for path in found if path not in others]
