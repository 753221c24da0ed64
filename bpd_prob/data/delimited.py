"""CSV and TSV files, read as text so that nothing is converted before its role is known."""

import codecs
import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bpd_prob.data import layout

_HEAD_LINES = 100
_BLOCK_BYTES = 2**23


@dataclass(frozen=True)
class DelimitedFile:
    """Rows are indexed by their line in the file, counting from 1 as an editor does.

    With a `block`, it stands for only those bytes of the file, which follow `header_lines` lines.
    """

    path: Path
    encoding: str
    separator: str
    header_lines: int
    columns: list
    block: bytes | None = None

    @classmethod
    def open(cls, path: Path, encoding: str) -> Self:
        with _explained(path, encoding):
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
            with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as stream:
                text = "".join(islice(stream, _HEAD_LINES)).removeprefix("\ufeff")
            separator, rows = layout.split_rows(text)
            header = layout.find_header(rows)
            if header + 1 == len(rows):
                raise ValueError("it has no rows below its header")
            columns = layout.column_names(rows[header], layout.usual_width(rows[header + 1 :]))
        # A quoted cell may hold line breaks.
        breaks = sum(cell.count("\n") for row in rows[: header + 1] for cell in row)
        return cls(path, encoding, separator, header + 1 + breaks, columns)

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in (".gz", ".bz2", ".zst")

    @property
    def memory(self) -> int:
        """Roughly the bytes that its cells take once read."""
        return self.path.stat().st_size * (4 if self.is_compressed else 1)

    def read(self) -> pd.DataFrame:
        skipped: list[int] = []
        with self._reader(skipped) as reader:
            return self._frame(reader.read_all(), 0, skipped)

    def read_block(self, block: bytes, lines_before: int) -> pd.DataFrame:
        """The rows in a run of the file's whole lines."""
        header = max(self.header_lines - lines_before, 0)
        # Arrow refuses an input without any line.
        body = b"".join(block.split(b"\n", header)[header:]) or b"\n"
        return replace(self, header_lines=lines_before + header, block=body).read()

    def parts(self, columns: list) -> Iterator[pd.DataFrame]:
        start, skipped = 0, list[int]()
        with self._reader(skipped) as reader:
            for batch in reader:
                yield self._frame(batch, start, skipped)[columns]
                start += batch.num_rows

    def _frame(self, cells: pa.Table, start: int, skipped: list[int]) -> pd.DataFrame:
        lines = np.arange(start, start + cells.num_rows) + self.header_lines + 1
        lines += np.searchsorted(np.array(skipped) - np.arange(len(skipped)), lines, side="right")
        # Arrow lets a quote that is never closed swallow the rest of the file.
        last = cells.column(cells.num_columns - 1)[-1].as_py() if len(lines) else None
        if last and last.endswith("\n") and self.separator in last:
            raise ValueError(f"row {lines[-1]} opens a quote that is never closed; close it")
        return layout.data_rows(cells.to_pandas().set_axis(lines))

    @contextmanager
    def _reader(self, skipped: list[int]) -> Iterator[pa.RecordBatchReader]:
        """Lines of nothing but separators are passed over, and noted in `skipped`."""
        ragged, unseen = [], 0 if self.block is None else self.header_lines

        def on_ragged(row: arrow_csv.InvalidRow) -> str:
            row = row._replace(number=row.number + unseen)
            if row.text.strip(f'{self.separator} \t"\x1a'):
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        with _explained(self.path, self.encoding):
            try:
                with self._open(on_ragged) as reader:
                    yield reader
            except pa.ArrowInvalid as error:
                if not ragged:
                    raise
                row = ragged[0]
                raise ValueError(
                    f"row {row.number} has {row.actual_columns} cell(s) where the others have "
                    f"{row.expected_columns}: {row.text[:80]!r}; complete or remove the row, and "
                    f"put quotes round any cell that holds {self.separator!r}"
                ) from error

    def _open(self, on_ragged: object) -> pa.RecordBatchReader:
        return arrow_csv.open_csv(
            self.path if self.block is None else pa.BufferReader(self.block),
            arrow_csv.ReadOptions(
                column_names=self.columns,
                skip_rows=self.header_lines if self.block is None else 0,
                encoding=self.encoding,
                block_size=_BLOCK_BYTES,
                use_threads=False,  # Only then does a faulty row come with its number.
            ),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(self.columns, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


@contextmanager
def _explained(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OSError, csv.Error) as error:
        cause = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            cause = (
                f"it is not {encoding} text; save it as UTF-8, or name its encoding with "
                "encoding=, such as cp1252 or utf-16"
            )
        raise ValueError(f"cannot read {path.name}: {cause}") from error
