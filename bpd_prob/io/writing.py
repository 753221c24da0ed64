"""Writing results so that a spreadsheet shows their text, and never runs it."""

import csv
import io
from os import PathLike
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from bpd_prob.data.cells import as_pandas
from bpd_prob.io import files

_NOT_WRITTEN = (*files.UNSUPPORTED, *files.STATISTICAL, *files.JSON_LINES, ".xlsm")
_BINARY = (*files.PARQUET, *files.FEATHER, *files.EXCEL)
_SHEET_ROWS = 2**20 - 1
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_SIGNED_NUMBER = r"[-+]\d+(\.\d+)?"


def write_table(frame: pd.DataFrame, path: str | PathLike | IO[str]) -> None:
    """Write the columns, not the index, in the format that the path's ending names, or as CSV.

    A file that is already there is replaced only once the new one is whole.

    Text keeps its spelling. In CSV and TSV it is quoted, and text that a spreadsheet would run as
    a formula gets a leading apostrophe. Excel drops the zeros of "007" from any CSV file, quoted
    or not; in an `.xlsx` file each text cell is marked as text, and stays exactly as it is.

    >>> import sys
    >>> write_table(pd.DataFrame({"id": ["007", "=1+1"], "mean": [0.5, 2.0]}), sys.stdout)
    "id","mean"
    "007",0.5
    "'=1+1",2.0
    """
    frame = as_pandas(frame)
    if not isinstance(path, str | PathLike):
        _write_text(frame, path, ",", None)
        return
    path = Path(path)
    check_table_name(path)
    ending, compression = files.ending_of(path), files.compression_of(path)
    separator = "\t" if ending == ".tsv" else ","
    with files.atomic_write(path) as file:
        if ending in files.PARQUET:
            frame.to_parquet(file, index=False)
        elif ending in files.FEATHER:
            frame.reset_index(drop=True).to_feather(file)
        elif ending in files.EXCEL:
            # openpyxl does not close an archive that it failed to write.
            _write_sheet(frame, book := io.BytesIO())
            file.write(book.getbuffer())
        elif compression == "zstd":  # pandas would need another package for this.
            _write_text(frame, text := io.BytesIO(), separator, None)
            file.write(pa.compress(text.getbuffer(), compression))
        else:
            # Without a name, these two would record that of the temporary file.
            names = {"gzip": {"filename": ""}, "zip": {"archive_name": path.stem}}
            _write_text(
                frame, file, separator, {"method": compression, **names.get(compression or "", {})}
            )


def check_table_name(path: Path) -> None:
    """Refuse a name whose ending promises a format that is not written."""
    ending = files.ending_of(path)
    if ending in _NOT_WRITTEN or (ending in _BINARY and files.compression_of(path)):
        raise ValueError(
            f"cannot write {path.name} in that format; name a .csv, .tsv, .csv.gz, .parquet, "
            ".feather or .xlsx file"
        )


def _write_text(frame: pd.DataFrame, file: IO, separator: str, compression: Any) -> None:
    safe = frame.apply(_defused).set_axis(_defused(frame.columns.to_series()), axis=1)
    safe.to_csv(
        file,
        sep=separator,
        index=False,
        quoting=csv.QUOTE_NONNUMERIC,
        lineterminator="\n",
        compression=compression,
    )


def _defused(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = column.astype("str")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)


def _write_sheet(frame: pd.DataFrame, file: IO[bytes]) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    remedy = "write a .csv or .parquet file"
    if len(frame) > _SHEET_ROWS:
        raise ValueError(
            f"a workbook holds {_SHEET_ROWS:,} rows and there are {len(frame):,}; {remedy}"
        )
    frame = frame.copy(deep=False)
    for position, (name, column) in enumerate(list(frame.items())):
        text = (column if column.dtype.kind in "iuO" else column[:0]).astype("str")
        for cell in (str(name), *text.dropna().unique()):
            if ILLEGAL_CHARACTERS_RE.search(cell):
                raise ValueError(
                    f"a workbook cannot hold the control character in {cell!r}; {remedy}"
                )
        # A spreadsheet keeps 15 digits of a number, and knows no time zones.
        if text.str.fullmatch(r"-?\d{16,}").any() or isinstance(column.dtype, pd.DatetimeTZDtype):
            frame.isetitem(position, column.astype("str"))
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # Text that openpyxl took for a formula or error.
                    cell.data_type = "s"
