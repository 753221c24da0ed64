"""Delimited text files, read as text so that nothing is converted before its role is known.

The separator, the header and the rows of data are found from the first lines.
"""

import codecs
import csv
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from lzma import LZMAError
from pathlib import Path
from typing import IO, Self
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bpd_prob.data.cells import looks_numeric, to_text, written_values
from bpd_prob.data.names import check_distinct, listing
from bpd_prob.io.files import FORMATS, compression_of, open_bytes

_HEAD_LINES = 100
_BLOCK_BYTES = 2**23
# The first wins a tie: commas also serve as decimal marks and in prose, and tabs never do.
_SEPARATORS = "\t;|,"
# Four zero bytes in a row are not text in any encoding.
_BINARY = re.compile(b"\0{4}")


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
        with explained(path, encoding):
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
            with open_bytes(path) as stream:
                if _BINARY.search(stream.read(2**10)):
                    raise ValueError(f"it is not text, and its name is not that of {FORMATS}")
            with io.TextIOWrapper(open_bytes(path), encoding, newline="") as lines:
                text = "".join(islice(lines, _HEAD_LINES)).removeprefix("\ufeff")
            separator, rows = split_rows(text)
            header = find_header(rows)
            is_quoted = header == 1 and bool(re.match(r'("[^"]*".?)+\r?\n"', text))
            if header and _lacks_a_name(rows[header - 1], rows[header], is_quoted):
                header -= 1
                if len(rows[header]) < len(rows[header + 1]):
                    rows[header].insert(0, "")
            if header + 1 == len(rows):
                raise ValueError("it has no rows below its header")
            columns = column_names(rows[header], usual_width(rows[header + 1 :]))
        # A quoted cell may hold line breaks.
        breaks = sum(cell.count("\n") for row in rows[: header + 1] for cell in row)
        return cls(path, encoding, separator, header + 1 + breaks, columns)

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def memory(self) -> int:
        """Roughly the bytes that its cells take once read."""
        return self.path.stat().st_size * (4 if compression_of(self.path) else 1)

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
        return data_rows(cells.to_pandas().set_axis(lines))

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

        with explained(self.path, self.encoding), self._bytes() as stream:
            try:
                with self._open(stream, on_ragged) as reader:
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

    def _bytes(self) -> IO[bytes]:
        stream = open_bytes(self.path) if self.block is None else pa.BufferReader(self.block)
        if self.separator != " ":
            return stream
        with stream:
            text = _single_spaced(stream.read().decode(self.encoding))
        return pa.BufferReader(text.encode(self.encoding))

    def _open(self, stream: IO[bytes], on_ragged: object) -> pa.RecordBatchReader:
        return arrow_csv.open_csv(
            stream,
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
def explained(path: Path, encoding: str) -> Iterator[None]:
    """Turn the ways in which reading fails into one error that names the file."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        OSError,
        EOFError,
        csv.Error,
        BadZipFile,
        LZMAError,
        zlib.error,
    ) as error:
        cause = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            cause = (
                f"it is not {encoding} text; save it as UTF-8, or name its encoding with "
                "encoding=, such as cp1252 or utf-16"
            )
        raise ValueError(f"cannot read {path.name}: {cause}") from error


def split_rows(text: str) -> tuple[str, list[list[str]]]:
    """The separator that gives most rows the same number of cells, and the rows.

    >>> split_rows("a;b\\n1,5;2,5\\n")
    (';', [['a', 'b'], ['1,5', '2,5']])
    """
    splits = {s: list(csv.reader(io.StringIO(text, newline=""), delimiter=s)) for s in _SEPARATORS}

    def agreement(separator: str) -> int:
        rows = [row for row in splits[separator] if _reach(row)]
        width = usual_width(rows)
        # The header may lack a separator that ends the other rows, or have one that they lack.
        fitting = [row for row in rows if len(row) > 1 and _reach(row) <= width <= len(row) + 1]
        return len(fitting) if width > 1 else 0

    best = max(_SEPARATORS, key=agreement)
    spaced = _split_at_spaces(text)
    return (" ", spaced) if spaced else (best, splits[best])


def _split_at_spaces(text: str) -> list[list[str]] | None:
    """The rows, if there is no other separator and nearly all have the header's number of cells."""
    if re.search(f"[{_SEPARATORS}]", re.sub(r'(?m)"[^"]*"|^#.*|(?<=\d),(?=\d)', "", text)):
        return None
    rows = list(csv.reader(io.StringIO(_single_spaced(text), newline=""), delimiter=" "))
    header, *widths = [len(row) for row in rows if row and not row[0].startswith("#")] or [0]
    width = _commonest(widths)
    if header < 2 or width - header not in (0, 1) or widths.count(width) < 0.9 * len(widths):
        return None
    # NumPy's header is a comment with a word for each column. Other comments are one cell.
    for row in rows:
        if row and row[0].startswith("#"):
            cut = 2 if len(row) == width + 1 else len(row)
            row[:cut] = [" ".join(row[:cut])]
    return rows


def _single_spaced(text: str) -> str:
    """Without the spaces that line columns up. Those in quotes stay."""
    return re.sub(r'("[^"]*")|^[ \t]+|[ \t]+(?=[ \t\r\n]|\Z)', r"\1", text, flags=re.MULTILINE)


def _lacks_a_name(above: list[str], row: list[str], is_quoted: bool) -> bool:
    """Whether `above` is a header with one name too few, and not a title above the header `row`.

    R's `write.table` has no cell over the row names, and by default puts the others in quotes.
    """
    names = above[: _reach(above)]
    if not 1 < len(names) == len(row) - 1 or names[0].startswith("#") or names[0].endswith(":"):
        return False
    is_words = all(name and name == name.strip() for name in names) and not _has_number(names)
    return (is_quoted and names == above) or (is_words and _has_number(row))


def usual_width(rows: list[list[str]]) -> int:
    """The commonest number of cells in a row."""
    return _commonest([len(row) for row in rows if _reach(row)])


def find_header(rows: list[list[str]]) -> int:
    """The first row that reaches as far right as most rows do: titles and comments do not.

    >>> find_header([["Survey", "", ""], [], ["", "a", "b"], ["0", "1", "2"]])
    2
    """
    reach = _commonest([_reach(row) for row in rows if _reach(row)])
    for position, (row, below) in enumerate(pairwise([*rows, []])):
        # NumPy writes its header as a comment, directly above the numbers.
        if _reach(row) >= max(reach, 1) and (not row[0].startswith("# ") or _has_number(below)):
            return position
    raise ValueError("it is empty")


def column_names(header: list[str], width: int) -> list[str]:
    """Names without padding. As in pandas, a column without a name is 'Unnamed: <position>'."""
    names = [*header, *[""] * width][: max(width, _reach(header))]
    names[0] = names[0].removeprefix("# ")  # As NumPy writes a header.
    names = [name.strip() or f"Unnamed: {position}" for position, name in enumerate(names)]
    # Years and wavelengths may name columns, but they come in order and once each.
    numbers = pd.Index(pd.to_numeric(names, errors="coerce")).dropna()
    repeated = numbers.has_duplicates and len(set(names)) < len(names)
    is_ordered = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    if repeated or (not is_ordered and len(numbers) == len(names) and any(numbers % 1)):
        raise ValueError(
            f"its first row holds numbers ({listing(names)}), so it seems to have no header; add "
            "a row with the columns' names"
        )
    check_distinct(names)
    return names


def data_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows of text without the blank ones."""
    blank = np.arange(len(frame))
    for _, column in frame.items():
        blank = blank[to_text(column.iloc[blank]).isna()]
        if not len(blank):
            break
    return frame.drop(index=frame.index[blank]) if len(blank) else frame


def _has_number(row: list[str]) -> bool:
    return bool(looks_numeric(written_values(pd.Series(row, dtype="str"))).any())


def _reach(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _commonest(values: list[int]) -> int:
    """The commonest value, and the largest of those that tie."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)
