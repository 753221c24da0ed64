"""A written table is what its name says, and keeps its ids."""

import csv
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pytest

from bpd_prob.io import read_frame, write_table


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("p.CSV.GZ", b"\x1f\x8b"),
        ("p.csv.gzip", b"\x1f\x8b"),
        ("p.csv.bz2", b"BZh"),
        ("p.csv.xz", b"\xfd7zXZ"),
        ("p.tsv.zst", b"\x28\xb5\x2f\xfd"),
        ("p.csv.zip", b"PK"),
        ("p.xlsx", b"PK"),
        ("p.feather", b"ARROW1"),
    ],
)
def test_a_written_file_is_what_its_name_says_and_keeps_long_ids(tmp_path, name, start):
    ids = [2**60, 2**60 + 1]
    write_table(pd.DataFrame({"id": ids, "mean": 0.5}), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert list(map(int, read_frame(tmp_path / name)["id"])) == ids


@pytest.mark.parametrize(
    ("name", "ids", "message"),
    [
        ("p.xlsx", range(2**20), "a workbook holds 1,048,575 rows and there are 1,048,576"),
        ("p.xlsx", ["a", "b\x07"], r"cannot hold the control character in 'b\\x07'"),
        ("p.csv.lz4", [1], "cannot write p.csv.lz4 in that format"),
        ("p.dta", [1], "cannot write p.dta in that format"),
        ("p.parquet.gz", [1], "cannot write p.parquet.gz in that format"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, name, ids, message):
    with pytest.raises(ValueError, match=message):
        write_table(pd.DataFrame({"id": ids}), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_an_output_that_is_open_elsewhere_is_named_and_kept(tmp_path, monkeypatch, clean):
    def refuse_as_windows_does(draft, target):
        raise PermissionError(13, "Access is denied", str(draft))

    (path := tmp_path / "p.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", refuse_as_windows_does)
    with pytest.raises(PermissionError, match=r"p\.csv: it is open in another program"):
        write_table(clean, path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_written_ids_stay_text_and_never_become_formulas(tmp_path):
    ids = ["007", "NA", "-5", "=1+1", "@sum", "-a", "#N/A"]
    frame = pd.DataFrame({"=id": ids, "mean": -1.5})
    for name in ("a.csv", "a.xlsx", "a.parquet"):
        write_table(frame, tmp_path / name)
    rows = csv.reader((tmp_path / "a.csv").read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    expected = ["007", "NA", "-5", "'=1+1", "'@sum", "'-a", "#N/A"]
    assert list(rows) == [["'=id", "mean"], *([text, -1.5] for text in expected)]
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(v, "s") for v in ["=id", *ids]]
    pd.testing.assert_frame_equal(read_frame(tmp_path / "a.parquet"), frame)


def test_a_workbook_takes_a_polars_table_and_ids_with_a_time_zone(tmp_path):
    frame = pd.DataFrame({"id": pd.to_datetime(["2020-01-01 12:00+00:00"])})
    write_table(
        pl.DataFrame({name: list(column) for name, column in frame.items()}), tmp_path / "p.xlsx"
    )
    assert read_frame(tmp_path / "p.xlsx")["id"].tolist() == ["2020-01-01 12:00:00+00:00"]
