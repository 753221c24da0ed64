"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bpd_prob.data import DataNotice
from bpd_prob.io import read_bags, read_frame, read_table, write_table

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
    "unicode minus": CLEAN.replace("-", "−"),
}


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data.csv"

    return save


def check(path, **options):
    X, y = read_bags(path, bag="bag", label="y", **options)
    assert list(y.items()) == [("007", 1.5), ("NA", -2), ("7", 4)]
    assert X.schema().names == ("wage", "town=Bern", "town=Zürich")
    expected = [[1200.5, 0, 1], [0.25, 1, 0], [np.nan, 1, 0], [30, 1, 0]]
    np.testing.assert_array_equal(X.schema().encode(pd.concat(list(X))), expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants(save, name, stream):
    check(save(VARIANTS[name]), stream=stream)


def test_other_formats(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    TABLE.to_parquet(tmp_path / "a.parquet")
    TABLE.set_index("bag").to_parquet(tmp_path / "indexed.parquet")
    TABLE.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for source in [*tmp_path.iterdir(), TABLE, TABLE.set_index("bag"), TABLE.convert_dtypes()]:
        check(source)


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
        ("bag,wage,y\na,$10,1\nb,$12,2\n", r"row 2 holds '\$10'"),
        ('bag,y,town\na,1,"Bern\nb,2,Thun\n', "row 2 opens a quote"),
        (HEADER, "no rows"),
        ("", "it is empty"),
    ],
)
def test_faults_are_named(save, text, message):
    with pytest.raises(ValueError, match=message):
        check(save(text))


def test_an_unclear_mark_needs_the_decimal_option(save):
    path = save("x;y\n1,250;1\n2,500;2\n")
    with pytest.raises(ValueError, match=r"row 2 holds '1,250'.*decimal="):
        read_table(path, "y")
    assert read_table(path, "y", decimal=",")[0]["x"].tolist() == [1.25, 2.5]
    assert read_table(path, "y", decimal=".")[0]["x"].tolist() == [1250, 2500]
    assert read_table(save("x;y\n1,250;0,5\n"), "y")[0]["x"].tolist() == [1.25]


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.xls"])
def test_a_file_of_another_kind_is_named(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match=f"cannot read.*{name}"):
        read_frame(tmp_path / name)


def test_long_integer_ids_survive_a_blank_in_parquet(tmp_path):
    ids = pd.array([2**60, 2**60 + 1, None])
    pd.DataFrame({"bag": ids, "x": 1.0}).to_parquet(tmp_path / "a.parquet")
    with pytest.warns(DataNotice, match="1 row without a bag id"):
        assert list(read_bags(tmp_path / "a.parquet", "bag")[0].ids) == [2**60, 2**60 + 1]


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
