"""Formats that are read whole: workbooks, Feather, JSON Lines, and Stata, SPSS and SAS files."""

import codecs
import io
import json
import re
import zipfile
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from bpd_prob.data.cells import from_arrow
from bpd_prob.data.names import listing, notify, present
from bpd_prob.io import files
from bpd_prob.io.text import column_names, data_rows, find_header
from bpd_prob.io.value_labels import Words

ENDINGS = (*files.EXCEL, *files.FEATHER, *files.JSON_LINES, *files.STATISTICAL, *files.PARQUET)


def read_whole(
    path: Path, ending: str, encoding: str | None, sheet: str | None
) -> tuple[pd.DataFrame, dict[Hashable, Words]]:
    """A file's cells, indexed by their rows' numbers, and any value labels of its columns."""
    with files.open_bytes(path) as stream:
        data, codebook = stream.read(), dict[Hashable, Words]()
    if ending in files.EXCEL:
        return _read_sheet(data, path.name, sheet), {}
    if ending in files.STATISTICAL:
        frame, codebook = _read_statistical(data, path, files.STATISTICAL[ending], encoding)
    elif ending in files.JSON_LINES:
        frame = _read_json_lines(data.decode(encoding or "utf-8").removeprefix("\ufeff"))
    else:
        from pyarrow import feather, parquet

        reader = parquet if ending in files.PARQUET else feather
        frame = from_arrow(reader.read_table(pa.BufferReader(data)))
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), codebook


def _read_json_lines(text: str) -> pd.DataFrame:
    """Arrow's reader would round long ids, and refuse NaN or a placeholder among numbers."""
    lines = enumerate(text.split("\n"), 1)
    frame = pd.DataFrame([_record(line, n) for n, line in lines if line.strip()], dtype=object)
    fractional = ("floating", "mixed-integer-float")
    return frame.astype(
        {n: float for n in frame if pd.api.types.infer_dtype(frame[n]) in fractional}
    )


def _record(line: str, number: int) -> dict:
    with suppress(json.JSONDecodeError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise ValueError(f"line {number} is not one JSON object: {line[:80]!r}; correct or remove it")


def _read_sheet(data: bytes, name: str, sheet: str | None) -> pd.DataFrame:
    """A sheet as text, indexed by the rows' numbers in the spreadsheet."""
    options: dict[str, Any] = {"header": None, "dtype": object, "keep_default_na": False}
    with pd.ExcelFile(io.BytesIO(data), engine="openpyxl") as book:
        sheets = book.sheet_names
        chosen = sheets if sheet is None else present([sheet], sheets)
        if not chosen:
            raise ValueError(f"it has no sheet {sheet!r}, but only {listing(sheets, 30)}")
        cells = pd.read_excel(book, chosen[0], **options)
    if sheet is None and len(sheets) > 1:
        notify(
            f"read the first sheet of {name}, {sheets[0]!r}, and not {listing(sheets[1:])}; "
            "sheet= names another"
        )
    cells = cells.astype("str").fillna("").set_axis(cells.index + 1)
    rows = cells.head(100).to_numpy().tolist()
    header = find_header(rows)
    body = cells.iloc[header + 1 :].set_axis(column_names(rows[header], cells.shape[1]), axis=1)
    if body.eq("").any(axis=None) and _has_formulas(data):
        written = pd.read_excel(
            io.BytesIO(data), chosen[0], **options, engine_kwargs={"data_only": False}
        ).iloc[header + 1 : len(cells), : cells.shape[1]]
        is_formula = written.map(lambda cell: str(cell).startswith("=")).to_numpy(bool)
        # A formula may well give a blank, but hardly every formula of a column.
        unsaved = is_formula.any(axis=0) & ~(is_formula & body.ne("").to_numpy()).any(axis=0)
        if unsaved.any():
            notify(
                f"left out {listing(body.columns[unsaved])} of {name}, whose formulas have no "
                "saved values; open the workbook in a spreadsheet program and save it"
            )
            body = body.loc[:, ~unsaved]
    return data_rows(body.mask(body == ""))


def _has_formulas(workbook: bytes) -> bool:
    """A look at the sheets' XML, which is far quicker than reading their cells a second time."""
    with zipfile.ZipFile(io.BytesIO(workbook)) as parts:
        sheets = (name for name in parts.namelist() if "worksheets/" in name)
        return any(re.search(rb"[<:]f[ >]", parts.read(name)) for name in sheets)


def _read_statistical(
    data: bytes, path: Path, kind: str, encoding: str | None
) -> tuple[pd.DataFrame, dict[Hashable, Words]]:
    """Stata, SPSS or SAS. SAS keeps its value labels in a catalogue beside the data."""
    import pyreadstat

    # These files usually name their own encoding. ReadStat knows Python's first name for each.
    encoding = encoding and codecs.lookup(encoding).name.replace("_", "-")
    catalogues = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")

    def read(**options: Any) -> tuple[pd.DataFrame, Any]:
        named = {"encoding": encoding} if encoding else {}
        return getattr(pyreadstat, f"read_{kind}")(io.BytesIO(data), **named, **options)

    try:
        frame, meta = read()
        words = meta.variable_value_labels
        if kind == "sas7bdat" and (found := [file for file in catalogues if file.exists()]):
            formats = pyreadstat.read_sas7bcat(str(found[0]), encoding)[1].value_labels
            words = {n: formats[f] for n, f in meta.variable_to_label.items() if f in formats}
        declared = (
            read(metadataonly=True, user_missing=True)[1].missing_ranges if kind == "sav" else {}
        )
        # A duration comes as a time of day, which would wrap at 24 hours.
        if timed := [name for name in frame if pd.api.types.infer_dtype(frame[name]) == "time"]:
            spans = read(usecols=timed, disable_datetime_conversion=True)[0]
            frame[timed] = spans[timed].apply(pd.to_timedelta, unit="ms" if kind == "dta" else "s")
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(str(error)) from error
    # Integers with blanks come as objects.
    whole = [
        name for name in words if pd.api.types.infer_dtype(frame[name]) in ("integer", "empty")
    ]
    frame = frame.astype({name: float for name in whole if frame[name].dtype == object})
    return frame, {n: _answers(frame[n], own, declared.get(n, [])) for n, own in words.items()}


def _answers(codes: pd.Series, words: Words, declared: list[dict]) -> Words:
    """Without the words for ranges that are `declared` missing, and for Stata's .a to .z."""
    return {
        code: word
        for code, word in words.items()
        if isinstance(code, str) == (codes.dtype.kind == "O")
        and not any(each["lo"] <= code <= each["hi"] for each in declared)
    }
