"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from bpd_prob.data import Bags, Chunk, DataNotice, align_labels, as_table, label_levels
from bpd_prob.io import partitions, read_bags, read_frame, read_table, write_table

CLEAN = "bag,wage,town,y\n007,1200.5,Zürich,1.5\nNA,,Bern,-2\n007,0.25,Bern,1.5\n7,30,Bern,4\n"
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, BODY = CLEAN.split("\n", 1)
TABLE = pd.DataFrame(
    {
        "bag": ["007", "NA", "007", "7"],
        "wage": [1200.5, np.nan, 0.25, 30],
        "town": ["Zürich", "Bern", "Bern", "Bern"],
        "y": [1.5, -2, 1.5, 4],
    }
)
VARIANTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "grouped decimal commas": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.strip(),
    "padded": CLEAN.replace(",", " , "),
    "cased": "BAG,wage,town,Y\n" + BODY,
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n,,,\n",
    "title": "Wages, by town\n\n" + CLEAN,
    "padded title": "Wages,,,\nExported:,2024-01-01,,\n" + CLEAN,
    "comment": "# by a, b, c, d and e\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the body": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in the header": HEADER + ",\n" + BODY,
    "blank words": CLEAN.replace("NA,,", "NA,N/A,"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", " "),
    "aligned": "# from the survey\n  " + CLEAN.replace(",,", ",.,").replace(",", "   "),
    "spaces and decimal commas": CLEAN.replace(",,", ",NA,").replace(",", " ").replace(".", ","),
    "placeholder": CLEAN.replace("NA,,", "NA,?,"),
    "currency": CLEAN.replace("1200.5", '"$1,200.50"')
    .replace(",0.25", ",$0.25")
    .replace(",30", ",$30"),
    "unicode minus": CLEAN.replace("-", "−"),
}


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data.csv"

    return save


def check(path, read=read_bags, **options):
    X, y = read(path, "bag", "y", **options)
    assert list(y.items()) == [("007", 1.5), ("NA", -2), ("7", 4)]
    assert X.schema().names == ("wage", "town=Bern", "town=Zürich")
    expected = [[1200.5, 0, 1], [0.25, 1, 0], [np.nan, 1, 0], [30, 1, 0]]
    np.testing.assert_array_equal(X.schema().encode(pd.concat(list(X))), expected)


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants(save, name, read):
    check(save(VARIANTS[name]), read)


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
def test_every_format_gives_the_same_bags(read, tmp_path, name):
    FORMATS[name](TABLE, tmp_path / name)
    check(tmp_path / name, read)


def test_tables_in_memory():
    polars = pl.from_pandas(TABLE).with_columns(pl.col("town").cast(pl.Categorical))
    for source in [TABLE.set_index("bag"), TABLE.convert_dtypes(), pa.table(TABLE), polars]:
        check(source)
    assert as_table(polars).columns.equals(TABLE.columns)
    bags = Bags([polars[:1], polars[1:]], covariates=pl.DataFrame({"area": [1, 2]}))
    assert bags[1]["town"].tolist() == ["Bern"] * 3
    assert bags.covariates["area"].tolist() == [1, 2]
    assert align_labels(pl.Series(["yes", "no"]), bags).tolist() == [1, 0]


# A column as it was saved, and the numbers that it means.
COLUMNS = {
    **{f"mostly {word}": ([word] * 9 + ["1.5"], [np.nan] * 9 + [1.5]) for word in ("-", "?", "ND")},
    "a unit": (["5 kg", "7.5 kg", "6kg", "5 kg", "NA"], [5, 7.5, 6, 5, np.nan]),
    "a plural": (["1 year", "2 years", "3 years"], [1, 2, 3]),
    "percentages": (["12%", "-0.5 %", ""], [0.12, -0.005, np.nan]),
    "dollars": (["$1,200", "-$5", "($30)"], [1200, -5, -30]),
    "euros": (["1.200,50 €", "3,00\u00a0€"], [1200.5, 3]),
    "a currency code": (["EUR 5", "EUR 7.25"], [5, 7.25]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_numbers_as_people_write_them(read, tmp_path, name):
    written, meant = COLUMNS[name]
    frame = pd.DataFrame({"bag": "a", "x": written * 40, "y": 1.0})
    write_csv(frame, tmp_path / "a.csv")
    X, _ = read(tmp_path / "a.csv", "bag", "y")
    np.testing.assert_allclose(X[0]["x"], meant * 40)
    if name != "euros":  # Only the readers look for decimal commas.
        np.testing.assert_allclose(X.schema().encode(frame)[:, 0], meant * 40)


@pytest.mark.parametrize(
    "levels", [["1 poor", "2 fair", "3 good"], ["1a", "2a", "3a"], ["ND", "SD"], ["+", "-"]]
)
def test_codes_stay_categories(levels):
    X, _ = read_table(pd.DataFrame({"x": levels * 5, "y": 1.0}), "y")
    assert X["x"].tolist() == levels * 5


def test_a_unit_may_not_change_in_a_later_part(read, save, monkeypatch):
    monkeypatch.setattr(partitions, "rows_per_chunk", lambda n_columns: 40)
    path = save("bag,x\n" + "a,1 kg\na,2 kg\na,3 kg\n" * 99 + "a,4 g\na,5 g\na,6 g\n" * 99)
    with pytest.raises(ValueError, match=r"'x' is (in 'kg'|numeric) but row \d+ holds"):
        read(path, "bag")[0].samples(0)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("outcome", np.arange(12) // 2 / 10, "copy of the label"),
        ("outcome", [f"{i // 2}0%" for i in range(12)], "copy of the label"),
        ("X", [2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377], "row counter"),
        ("...1", np.arange(12) * 3, "unnamed index"),
        ("price_index", np.arange(100, 112), None),
        ("X", np.arange(12) % 5, None),
    ],
)
def test_columns_that_would_mislead_are_left_out(read, tmp_path, name, values, reason):
    bag, path = np.arange(12) // 2, tmp_path / "a.csv"
    write_csv(pd.DataFrame({name: values, "bag": bag, "x": 0.5, "y": bag / 10}), path)
    for reader in (partial(read, path, "bag", "y"), partial(read_table, path, "y", drop="bag")):
        with pytest.warns(DataNotice, match=f"'{name}' .{reason}") if reason else nullcontext():
            assert list(reader()[0].columns) == (["x"] if reason else [name, "x"])
        assert list(reader(features=name)[0].columns) == [name]


def test_a_copy_of_a_label_in_a_second_table_or_in_words_is_left_out():
    samples = pd.DataFrame({"bag": range(12), "x": 0.5, "sick": ["yes", "no"] * 6})
    labels = pd.DataFrame({"bag": range(12), "y": [True, False] * 6})[::-1]
    with pytest.warns(DataNotice, match="'sick' .copy of the label"):
        assert list(read_bags(samples, "bag", "y", labels=labels)[0].columns) == ["x"]


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_r_writes_no_name_over_its_row_names(read, save, separator):
    header, *rows = TABLE.to_csv(sep=separator, quoting=csv.QUOTE_NONNUMERIC).splitlines()
    with pytest.warns(DataNotice, match="'Unnamed: 0'"):
        check(save("\n".join([header[3:], *rows])), read)


def test_folders_names_are_columns_and_keep_their_spelling(read, tmp_path):
    frame = pd.DataFrame({"bag": ["007", "7", "a/b", None], "month": ["01", "02", "12", "01"]})
    frame.assign(y=[1, 2, 3, 4]).to_parquet(tmp_path / "a", partition_cols=["bag", "month"])
    with pytest.warns(DataNotice, match="1 row without a bag id"):
        X, y = read(tmp_path / "a", "bag", "y")
    assert list(y.items()) == [("007", 1), ("7", 2), ("a/b", 3)]
    assert pd.concat(list(X))["month"].tolist() == [1, 2, 12]


def test_a_folder_whose_files_differ_is_refused(tmp_path):
    TABLE.to_parquet(tmp_path / "a.parquet")
    TABLE.assign(extra=1).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="only some of its files have the columns 'extra'"):
        read_frame(tmp_path)


@pytest.mark.parametrize("name", ["a.dta", "a.sav"])
def test_value_labels_name_categories_and_blanks(read, tmp_path, name):
    columns = {"bag": [1, 2, 3], "sex": [2, 1, 2], "age": [90, 999, 40], "y": [1, 2, 1]}
    labels = {
        "bag": {1: "Lee", 2: "Lee", 3: "Polk"},
        "sex": {1: "male", 2: "female"},
        "age": {90: "90 or older", 999: "Refused"},
        "y": {1: "Yes", 2: "No", 9: "Don't know"},
        "grade": {1: "poor", 2: "fair", 3: "good"},
    }
    write = pyreadstat.write_dta if name == "a.dta" else pyreadstat.write_sav
    write(
        pd.DataFrame(columns).assign(grade=[3, 1, 2]), tmp_path / name, variable_value_labels=labels
    )
    X, y = read(tmp_path / name, "bag", "y")
    assert y.to_dict() == {"Lee 1": 1, "Lee 2": 0, "Polk": 1}
    assert label_levels(y) == (("No", "Yes"),)
    assert pd.concat(list(X))["sex"].tolist() == ["female", "male", "female"]
    np.testing.assert_array_equal(pd.concat(list(X))["age"], [90, np.nan, 40])
    assert read(tmp_path / name, "bag", "grade")[1].tolist() == [3, 1, 2]


def test_a_sheet_is_chosen_by_name_and_formulas_without_values_are_left_out(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": ["read me"]}).to_excel(book, sheet_name="About", index=False)
        TABLE.assign(double="=2*B2").to_excel(book, sheet_name="Data", index=False)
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


def test_a_saved_index_is_left_out(save):
    with pytest.warns(DataNotice, match="'Unnamed: 0'"):
        check(save(TABLE.to_csv()))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_asked_for_and_never_guessed(save, encoding):
    check(save(CLEAN, encoding), encoding=encoding)
    with pytest.raises(ValueError, match=r"not utf-8 text.*encoding="):
        check(save(CLEAN, encoding))


def test_a_wrong_byte_deep_in_a_file_asks_for_the_encoding(save):
    with pytest.raises(ValueError, match="not utf-8 text"):
        read_table(save("a,b\n" + "x,1\n" * 5000 + "é,1\n", "cp1252"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.25", "12 EUR"), "column 'wage' is numeric but row 4 holds '12 EUR'"),
        ("Title\n" + HEADER + "\n\n \n" + BODY.replace("30", "oops"), "row 8 holds 'oops'"),
        (CLEAN.replace("0.25", "inf"), "'wage' needs finite numbers but row 4"),
        (CLEAN.replace("-2", "inf"), "'y' needs finite numbers but row 3"),
        (CLEAN.replace("0.25", "0,25"), r"row 4 has 5 cell\(s\) where the others have 4"),
        (CLEAN + "Total,1230.75,,5\n", "row 6 .* looks like a row of totals"),
        (CLEAN.replace("town", "wage"), "more than one column is named 'wage'"),
        ("bag,wage,y\na,$10,1\nb,€12,2\n", r"row 2 holds '\$10'"),
        ("bag,wage,y\na,<5,1\nb,<7,2\n", "row 2 holds '<5'"),
        ("bag,wage,y\na,1 kg,1\nb,2 kg,2\nc,3 g,2\nd,4 g,2\ne,5 g,1\nf,6 g,1", "holds '1 kg'"),
        ("bag,wage,y\n" + "a,BDL,1\n" * 9 + "b,1.5,2\nb,2,2\nb,3,2\n", "row 2 holds 'BDL'"),
        ("bag wage y\n" + "a 1 1\n" * 30 + "b   2\n", "row 32 has 2 cell"),
        ('bag,y,town\na,1,"Bern\nb,2,Thun\n', "row 2 opens a quote"),
        (HEADER, "no rows"),
        ("", "it is empty"),
    ],
)
def test_faults_are_named(save, read, text, message):
    with pytest.raises(ValueError, match=message):
        check(save(text), read)


def test_an_unclear_mark_needs_the_decimal_option(save):
    path = save("x;y\n1,250;1\n2,500;2\n")
    with pytest.raises(ValueError, match=r"row 2 holds '1,250'.*decimal="):
        read_table(path, "y")
    assert read_table(path, "y", decimal=",")[0]["x"].tolist() == [1.25, 2.5]
    assert read_table(path, "y", decimal=".")[0]["x"].tolist() == [1250, 2500]
    assert read_table(save("x;y\n1,250;0,5\n"), "y")[0]["x"].tolist() == [1.25]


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
    (tmp_path / name).write_text(CLEAN)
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


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("p.CSV.GZ", b"\x1f\x8b"),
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
        ("p.dta", [1], "cannot write p.dta in that format"),
        ("p.parquet.gz", [1], "cannot write p.parquet.gz in that format"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, name, ids, message):
    with pytest.raises(ValueError, match=message):
        write_table(pd.DataFrame({"id": ids}), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_an_output_that_is_open_elsewhere_is_named_and_kept(tmp_path, monkeypatch):
    def refuse_as_windows_does(draft, target):
        raise PermissionError(13, "Access is denied", str(draft))

    (path := tmp_path / "p.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", refuse_as_windows_does)
    with pytest.raises(PermissionError, match=r"p\.csv: it is open in another program"):
        write_table(TABLE, path)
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# x y\n1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", {"x": [1, 3], "y": [2, 4]}),
        ("Wages report\nfull name,age\nAnn Lee,3\n", {"full name": ["Ann Lee"], "age": [3]}),
        ("city\nNew York\nSan Jose\n", {"city": ["New York", "San Jose"]}),
        ("Source:,census\nid,2019,2020\na,1,2\n", {"id": ["a"], "2019": [1], "2020": [2]}),
    ],
)
def test_spaces_and_short_lines_are_not_mistaken(save, text, expected):
    assert read_table(save(text))[0].to_dict("list") == expected
