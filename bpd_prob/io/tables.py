"""One view of everything that can be read: DataFrames, CSV, TSV, Parquet, Excel and Dask."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bpd_prob.data.names import check_distinct, listing, notify
from bpd_prob.data.storage import rows_per_chunk
from bpd_prob.io.text import DelimitedFile, column_names, data_rows, find_header

PARQUET, EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm")
FOREIGN = (".xls", ".ods", ".zip", ".json", ".jsonl")


class Table(Protocol):
    """Raw cells, whose index names the rows in error messages."""

    @property
    def columns(self) -> list: ...

    @property
    def memory(self) -> float:
        """Roughly the bytes that reading all of it would add."""

    def read(self) -> pd.DataFrame: ...

    def parts(self, columns: list) -> Iterator[pd.DataFrame]: ...


@dataclass(frozen=True, eq=False)
class Loaded:
    frame: pd.DataFrame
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
    """Rows are indexed from 1. An index that pandas saved is a column like any other."""

    path: Path

    @property
    def columns(self) -> list:
        return pq.read_schema(self.path).names

    @property
    def memory(self) -> int:
        metadata = pq.read_metadata(self.path)
        return 8 * metadata.num_rows * metadata.num_columns

    def read(self) -> pd.DataFrame:
        return _from_arrow(pq.read_table(self.path), 0)

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        start = 0
        # Without a buffer size, a whole row group is read at once, however large.
        with pq.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(rows_per_chunk(len(columns)), columns=columns):
                yield _from_arrow(batch, start)
                start += batch.num_rows


@dataclass(frozen=True, eq=False)
class DaskTable:
    frame: Any
    memory = float("inf")

    @property
    def columns(self) -> list:
        return list(self.frame.columns)

    def read(self) -> pd.DataFrame:
        return self.frame.compute()

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        return (part.compute() for part in self.frame[columns].to_delayed())


def open_table(source: Any, encoding: str) -> Table:
    """A DataFrame, a Dask DataFrame or a path, whose ending says what kind of file it is."""
    if isinstance(source, pd.DataFrame):
        check_distinct(source.columns)
        return Loaded(source)
    if hasattr(source, "to_delayed"):
        return DaskTable(source)
    if not isinstance(source, str | PathLike):
        raise TypeError(f"expected a path or a DataFrame, but got a {type(source).__name__}")
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise FileNotFoundError(f"there is no file {source}")
    if path.is_dir():
        raise IsADirectoryError(f"{source} is a folder; name one file, or read it with Dask")
    suffix = path.suffix.lower()
    if suffix in FOREIGN:
        raise ValueError(f"cannot read {suffix} files; save {path.name} as CSV, Parquet or .xlsx")
    if suffix not in PARQUET + EXCEL:
        return DelimitedFile.open(path, encoding)
    try:
        if suffix in EXCEL:
            return Loaded(_read_sheet(path))
        check_distinct(pq.read_schema(path).names)
    except (ValueError, KeyError, BadZipFile) as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
    return ParquetFile(path)


def _from_arrow(cells: pa.Table | pa.RecordBatch, start: int) -> pd.DataFrame:
    # Integers with blanks would otherwise become floats, which round long ids.
    frame = cells.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    return frame.set_axis(pd.RangeIndex(start + 1, start + 1 + len(frame)))


def _read_sheet(path: Path) -> pd.DataFrame:
    """The first sheet as text, indexed by the rows' numbers in the spreadsheet."""
    with pd.ExcelFile(path, engine="openpyxl") as book:
        first, *others = book.sheet_names
        cells = pd.read_excel(book, first, header=None, dtype=object, keep_default_na=False)
    if others:
        notify(f"read the first sheet of {path.name}, {first!r}, and not {listing(others)}")
    cells = cells.astype("str").fillna("").set_axis(cells.index + 1)
    rows = cells.head(100).to_numpy().tolist()
    header = find_header(rows)
    body = cells.iloc[header + 1 :].set_axis(column_names(rows[header], cells.shape[1]), axis=1)
    return data_rows(body.mask(body == ""))
