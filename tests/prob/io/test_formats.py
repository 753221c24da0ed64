"""Every format gives the same bags, and an unreadable file is named."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from bpd_prob.data import Bags, Chunk, DataNotice, align_labels, as_table
from bpd_prob.io import read_frame, read_table


def write_zstd(frame, path):
    path.write_bytes(pa.compress(frame.to_csv(index=False).encode(), "zstd", asbytes=True))


def write_folder(frame, path):
    """As Spark and Dask do, with part numbers that sort differently as text."""
    path.mkdir()
    frame[:1].to_parquet(path / "part.2.parquet", index=False)
    frame[1:].to_parquet(path / "part.10.parquet", index=False)
    (path / "_SUCCESS").touch()


def write_csv(frame, path):
    frame.to_csv(path, index=False)


FORMATS = {
    **dict.fromkeys(["a.csv.gz", "A.CSV.GZ", "a.csv.Bz2", "a.csv.xz", "a.csv.ZIP"], write_csv),
    "a [1].csv": write_csv,
    "a.csv.ZST": write_zstd,
    "a[1].parquet": pd.DataFrame.to_parquet,
    "a.parquet.gzip": lambda frame, path: frame.to_parquet(path, compression="gzip"),
    "indexed.PARQUET": lambda frame, path: frame.set_index("bag").to_parquet(path),
    "folder[1]": write_folder,
    "a.feather": pd.DataFrame.to_feather,
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    "a.dta": lambda frame, path: frame.to_stata(path, write_index=False, version=118),
    "a.dta.zip": lambda frame, path: frame.to_stata(path, write_index=False, version=118),
    "a.SAV": pyreadstat.write_sav,
    "a.xpt": pyreadstat.write_xport,
    "a.sas7bdat": pyreadstat.write_sas7bdat,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_bags(read, tmp_path, name, check, clean):
    FORMATS[name](clean, tmp_path / name)
    check(tmp_path / name, read)


def test_tables_in_memory(check, clean):
    polars = pl.from_pandas(clean).with_columns(pl.col("town").cast(pl.Categorical))
    for source in [
        clean.set_index("bag").rename_axis("Bag"),
        clean.convert_dtypes(),
        pa.table(clean),
        polars,
    ]:
        check(source)
    assert as_table(polars).columns.equals(clean.columns)
    bags = Bags([polars[:1], polars[1:]], covariates=pl.DataFrame({"area": [1, 2]}))
    assert bags[1]["town"].tolist() == ["Bern"] * 3
    assert bags.covariates["area"].tolist() == [1, 2]
    assert align_labels(pl.Series(["yes", "no"]), bags).tolist() == [1, 0]


def test_folders_names_are_columns_and_keep_their_spelling(read, tmp_path):
    frame = pd.DataFrame({"bag": ["007", "7", "a/b", None], "month": ["01", "02", "12", "01"]})
    frame.assign(y=[1, 2, 3, 4]).to_parquet(tmp_path / "a", partition_cols=["bag", "month"])
    with pytest.warns(DataNotice, match="1 row without a bag id"):
        X, y = read(tmp_path / "a", "bag", "y")
    assert list(y.items()) == [("007", 1), ("7", 2), ("a/b", 3)]
    assert pd.concat(list(X))["month"].tolist() == [1, 2, 12]


def test_a_folder_whose_files_differ_is_refused(tmp_path, clean):
    clean.to_parquet(tmp_path / "a.parquet")
    clean.assign(extra=1).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="only some of its files have the columns 'extra'"):
        read_frame(tmp_path)


@pytest.mark.parametrize("first", [["1", "2"], pd.Categorical(["1", "2"])])
@pytest.mark.parametrize("second", [[1, 2], [1.0, 2.0]])
def test_a_key_that_is_text_in_one_file_and_numbers_in_another(read, tmp_path, first, second):
    for name, key in (("a", first), ("b", second)):
        pd.DataFrame({"k": key, "x": 0.5, "y": [3.0, 4]}).to_parquet(tmp_path / f"{name}.parquet")
    X, y = read(tmp_path, "k", "y")
    assert (y.to_dict(), X.sizes.tolist()) == ({"1": 3, "2": 4}, [2, 2])
    pd.DataFrame({"k": ["01"], "x": 0.5, "y": 3.0}).to_parquet(tmp_path / "c.parquet")
    with pytest.raises(ValueError, match="'k' is text in some files and numbers in others"):
        read(tmp_path, "k", "y")


def test_durations_in_a_workbook_are_numbers(tmp_path):
    book = openpyxl.Workbook()
    for row in [("x", "y"), *((datetime.timedelta(hours=h), 1.0) for h in (6, 36, 60))]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(DataNotice, match="read 'x' in durations"):
        assert read_table(tmp_path / "a.xlsx", "y")[0]["x"].tolist() == [0.25, 1.5, 2.5]


def test_a_sheet_is_chosen_by_name_and_formulas_without_values_are_left_out(
    read, tmp_path, check, clean
):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": ["read me"]}).to_excel(book, sheet_name="About", index=False)
        clean.assign(double="=2*B2").to_excel(book, sheet_name="Data", index=False)
    with pytest.warns(DataNotice, match="'double' of a.xlsx, whose formulas have no saved values"):
        check(tmp_path / "a.xlsx", read, sheet="data")
    with pytest.raises(ValueError, match="no sheet 'x', but only 'About', 'Data'"):
        check(tmp_path / "a.xlsx", read, sheet="x")


@pytest.mark.parametrize(
    ("name", "message"), [("a.rds", r"\.rds files are not supported"), ("a.bin", "it is not text")]
)
def test_an_unsupported_format_is_named_as_such(tmp_path, name, message):
    (tmp_path / name).write_bytes(np.arange(200).tobytes())
    with pytest.raises(ValueError, match=message):
        read_frame(tmp_path / name)


@pytest.mark.parametrize(
    "name",
    [
        "a.parquet",
        "a.xlsx",
        "a.csv.gz",
        "a.xls",
        "a.dta",
        "a.sav",
        "a.sas7bdat",
        "a.feather",
        "a.jsonl",
        "a.zip",
        "a.xz",
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, name):
    (tmp_path / name).write_text("bag,x,y\n" + "a,1,2\n" * 9)
    with pytest.raises(ValueError, match=f"cannot read.*{name}"):
        read_frame(tmp_path / name)


def test_long_integer_ids_survive_a_blank_in_parquet(read, tmp_path):
    ids = [2**60 + i for i in range(40)]
    table = pa.table({"bag": [*ids, None], "x": np.ones(41)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=25)
    with pytest.warns(DataNotice, match="1 row without a bag id"):
        X, _ = read(tmp_path / "a.parquet", "bag")
    assert list(X.ids) == ids
    assert X.reduce(Chunk.totals)[:, 0].tolist() == [1] * 40


def test_json_lines_keep_long_ids_and_take_what_python_writes(read, tmp_path):
    ids, values = [2**63 + 1, 2**63 + 2, 2**63 + 3], [float("nan"), "n/a", 0.1]
    lines = [json.dumps({"bag": bag, "x": x}) for bag, x in zip(ids, values, strict=True)]
    (path := tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"x": 1}']))
    with pytest.warns(DataNotice, match="1 row without a bag id"):
        X, _ = read(path, "bag")
    assert list(X.ids) == ids
    np.testing.assert_array_equal(pd.concat(list(X))["x"], [np.nan, np.nan, 0.1])
    path.write_text("\n".join([*lines, "[1]"]))
    with pytest.raises(ValueError, match="line 4 is not one JSON object"):
        read(path, "bag")


def test_a_folder_loses_no_file_silently(read, tmp_path, clean, check):
    """Hive gives its files no ending, and pandas saves the row numbers of a filtered part."""
    clean[:1].to_parquet(tmp_path / "000000_0")
    clean[1:].set_axis([9, 2, 4]).to_parquet(tmp_path / "1.parquet.gzip", compression="gzip")
    check(tmp_path, read)
    (tmp_path / "late.csv").write_text("bag,wage,town,y\n")
    with pytest.warns(DataNotice, match="and left out 'late.csv'"):
        check(tmp_path, read)


@pytest.mark.parametrize(
    "ids", [[2.0**60, 1.0], np.float32([2**25, 1]), ["1.15292E+18", "1"], ["1,15292E+18", "1"]]
)
def test_ids_that_were_rounded_before_they_were_saved_are_refused(read, tmp_path, ids):
    pd.DataFrame({"bag": ids, "x": 0.5}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="the ids in column 'bag' have been rounded"):
        read(tmp_path / "a.parquet", "bag")


def test_formulas_without_values_are_found_among_typed_numbers(tmp_path, clean):
    clean.assign(double=[2401, "=2*B3", "=2*B4", 60]).to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.warns(DataNotice, match="left out 'double' of a.xlsx, whose formulas"):
        assert list(read_frame(tmp_path / "a.xlsx")) == list(clean)
