"""Writing results so that a spreadsheet shows their text, and never runs it."""

import csv
from os import PathLike
from pathlib import Path
from typing import IO, Any

import pandas as pd

from bpd_prob.io.atomic import atomic_write
from bpd_prob.io.tables import EXCEL, FOREIGN, PARQUET

# gzip would otherwise record the name of the temporary file.
_COMPRESSION = {".gz": {"method": "gzip", "filename": ""}, ".bz2": "bz2"}
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_SIGNED_NUMBER = r"[-+]\d+(\.\d+)?"


def write_table(frame: pd.DataFrame, path: str | PathLike | IO[str]) -> None:
    """Write the columns, not the index, as Parquet, Excel, TSV or else CSV, by the path's ending.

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
    if not isinstance(path, str | PathLike):
        _write_text(frame, path, ",", None)
        return
    suffixes = Path(path).name.lower().split(".")
    ending = f".{suffixes[-1]}"
    if ending in FOREIGN:
        raise ValueError(f"cannot write {ending} files; name a .csv, .tsv, .parquet or .xlsx file")
    with atomic_write(path) as file:
        if ending in PARQUET:
            frame.to_parquet(file, index=False)
        elif ending in EXCEL:
            _write_sheet(frame, file)
        else:
            _write_text(frame, file, "\t" if "tsv" in suffixes else ",", _COMPRESSION.get(ending))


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
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # Text that openpyxl took for a formula or error.
                    cell.data_type = "s"
