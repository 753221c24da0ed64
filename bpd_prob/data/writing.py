"""Writing results so that a spreadsheet shows their text, and never runs it."""

import csv
from os import PathLike
from pathlib import Path
from typing import IO

import pandas as pd

from bpd_prob.data.tables import EXCEL, PARQUET

_FORMULA = r"\s*[=+\-@]|[\t\r]"
_SIGNED_NUMBER = r"[-+]\d+(\.\d+)?"


def write_table(frame: pd.DataFrame, path: str | PathLike | IO[str]) -> None:
    """Write the columns, not the index, as Parquet, Excel, TSV or else CSV, by the path's ending.

    Text keeps its spelling. In CSV and TSV it is quoted, and text that a spreadsheet would run as
    a formula gets a leading apostrophe. Excel drops the zeros of "007" from any CSV file, quoted
    or not; in an `.xlsx` file each text cell is marked as text, and stays exactly as it is.

    >>> import sys
    >>> write_table(pd.DataFrame({"id": ["007", "=1+1"], "mean": [0.5, 2.0]}), sys.stdout)
    "id","mean"
    "007",0.5
    "'=1+1",2.0
    """
    suffixes = Path(str(path).lower()).suffixes if isinstance(path, str | PathLike) else []
    if suffixes and suffixes[-1] in PARQUET:
        frame.to_parquet(path, index=False)
    elif suffixes and suffixes[-1] in EXCEL:
        _write_sheet(frame, path)
    else:
        safe = frame.apply(_defused).set_axis(_defused(frame.columns.to_series()), axis=1)
        separator = "\t" if ".tsv" in suffixes else ","
        safe.to_csv(path, sep=separator, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _defused(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = column.astype("str")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)


def _write_sheet(frame: pd.DataFrame, path: object) -> None:
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # Text that openpyxl took for a formula or error.
                    cell.data_type = "s"
