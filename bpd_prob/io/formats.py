"""Formats that are read whole: workbooks, Feather, JSON Lines, and Stata, SPSS and SAS files."""

import io
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from bpd_prob.data.cells import from_arrow, to_text
from bpd_prob.data.names import Names, as_list, folded, listing, notify, present
from bpd_prob.io import files
from bpd_prob.io.text import column_names, data_rows, find_header

ENDINGS = (*files.EXCEL, *files.FEATHER, *files.JSON_LINES, *files.STATISTICAL, *files.PARQUET)

# Value labels that say why there is no number.
_NO_ANSWER = re.compile(
    r"\b(missing|refus\w+|do(n.?t| not) know|dk|unknown|no answer|n/?a|niu|inapplicable"
    r"|not (applicable|stated|reported|asked|answered|ascertained|in universe))\b"
)


def read_whole(
    path: Path, ending: str, encoding: str, sheet: str | None, label: Names | None
) -> pd.DataFrame:
    """A file's cells, indexed by their rows' numbers. `label` names the columns to predict."""
    with files.open_bytes(path) as stream:
        data = stream.read()
    if ending in files.EXCEL:
        return _read_sheet(data, path.name, sheet)
    if ending in files.STATISTICAL:
        frame = _read_statistical(data, path, files.STATISTICAL[ending], encoding, label)
    elif ending in files.JSON_LINES:
        frame = _read_json_lines(data.decode(encoding).removeprefix("\ufeff"))
    else:
        from pyarrow import feather, parquet

        reader = parquet if ending in files.PARQUET else feather
        frame = from_arrow(reader.read_table(pa.BufferReader(data)))
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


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
    data: bytes, path: Path, kind: str, encoding: str, label: Names | None
) -> pd.DataFrame:
    """Stata, SPSS or SAS. SAS keeps its value labels in a catalogue beside the data."""
    import pyreadstat

    # These files usually name their own encoding.
    options: dict[str, Any] = {} if encoding == "utf-8" else {"encoding": encoding}
    catalogues = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    try:
        frame, meta = getattr(pyreadstat, f"read_{kind}")(io.BytesIO(data), **options)
        words = meta.variable_value_labels
        if kind == "sas7bdat" and (found := [file for file in catalogues if file.exists()]):
            formats = pyreadstat.read_sas7bcat(str(found[0]), **options)[1].value_labels
            words = {n: formats[f] for n, f in meta.variable_to_label.items() if f in formats}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(str(error)) from error
    predicted = present(as_list(label), frame.columns)
    for name, labels in words.items():
        frame[name] = _with_value_labels(frame[name], labels, name in predicted)
    return frame


def _with_value_labels(codes: pd.Series, labels: dict, is_predicted: bool) -> pd.Series:
    """Categories if every code has a word of its own, and else numbers with blanks for no answer.

    A column to predict is a scale, and keeps its numbers, unless it has just two answers.
    """
    answers = {c: w for c, w in labels.items() if not _NO_ANSWER.search(folded(w))}
    answered = codes.mask(codes.isin(list(labels.keys() - answers.keys())))
    if not answers or not codes.dropna().isin(list(labels)).all():
        return answered
    if is_predicted:
        return answered.map(answers) if len(answers) == 2 else answered
    # Two places may share a name, and must stay apart.
    words = pd.Series(labels)
    words = words.mask(words.duplicated(keep=False), words + " " + to_text(words.index.to_series()))
    return codes.map(words).astype("category")
