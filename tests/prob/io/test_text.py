"""Text files as people save them give the clean result, or a message that names the cause."""

import csv

import pytest

from bpd_prob.data import DataNotice
from bpd_prob.io import read_frame, read_table

CLEAN = "bag,wage,town,y\n007,1200.5,Zürich,1.5\nNA,,Bern,-2\n007,0.25,Bern,1.5\n7,30,Bern,4\n"


SEMICOLONS = CLEAN.replace(",", ";")


HEADER, BODY = CLEAN.split("\n", 1)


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


@pytest.mark.filterwarnings("ignore:read 'wage' in:bpd_prob.DataNotice")
@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants(save, name, read, check):
    check(save(VARIANTS[name]), read)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_r_writes_no_name_over_its_row_names(read, save, separator, check, clean):
    header, *rows = clean.to_csv(sep=separator, quoting=csv.QUOTE_NONNUMERIC).splitlines()
    with pytest.warns(DataNotice, match="'Unnamed: 0'"):
        check(save("\n".join([header[3:], *rows])), read)


def test_a_saved_index_is_left_out(save, check, clean):
    with pytest.warns(DataNotice, match="'Unnamed: 0'"):
        check(save(clean.to_csv()))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_asked_for_and_never_guessed(save, encoding, check):
    check(save(CLEAN, encoding), encoding=encoding)
    with pytest.raises(ValueError, match=r"not utf-8 text.*encoding="):
        check(save(CLEAN, encoding))


def test_a_wrong_byte_deep_in_a_file_asks_for_the_encoding(save):
    with pytest.raises(ValueError, match="not utf-8 text"):
        read_table(save("a,b\n" + "x,1\n" * 5000 + "é,1\n", "cp1252"))


@pytest.mark.filterwarnings("ignore:read 'wage' in:bpd_prob.DataNotice")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.25", "12 EUR"), "column 'wage' is numeric but row 4 holds '12 EUR'"),
        ("Title\n" + HEADER + "\n\n \n" + BODY.replace("30", "oops"), "row 8 holds 'oops'"),
        (CLEAN.replace("0.25", "inf"), "'wage' needs finite numbers but row 4"),
        (CLEAN.replace("-2", "inf"), "'y' needs finite numbers but row 3"),
        (CLEAN.replace("0.25", "0,25"), r"row 4 has 5 cell\(s\) where the others have 4"),
        (CLEAN + "Total,1230.75,,5\n", "bag 'Total' looks like a row of totals"),
        ("1,1,0.5\n2,1,0.7\n", "first row holds numbers .* no header"),
        ("1.5,7,0.5\n2,1,0.7\n", "first row holds numbers .* no header"),
        ("bag;wage;y\na;945;1\nb;1.585;2\n", "row 3 holds '1.585'.*decimal="),
        ("bag;wage;y\na;2.441 €;1\nb;1.585 €;2\n", "row 2 holds '2.441 €'.*decimal="),
        ("bag;wage;y\na;2.441;0,5\nb;1.585;2\n", "row 2 holds '2.441'.*decimal="),
        ("bag,wage,y\na,1 mW,1\nb,2 mW,2\nc,3 mW,2\nd,4 MW,2", "in 'mW' but row 5 holds '4 MW'"),
        (CLEAN.replace("town", "wage"), "more than one column is named 'wage'"),
        ("bag,wage,y\na,$10,1\nb,€12,2\n", r"row 2 holds '\$10'"),
        ("bag,wage,y\na,1 kg,1\nb,2 kg,2\nc,3 kg,2\nd,4 g,2", "is in 'kg' but row 5 holds '4 g'"),
        ("bag,wage,y\na,<5,1\nb,<7,2\n", "row 2 holds '<5'"),
        ("bag,wage,y\na,1 kg,1\nb,2 kg,2\nc,3 g,2\nd,4 g,2\ne,5 g,1\nf,6 g,1", "holds '1 kg'"),
        ("bag,wage,y\n" + "a,BDL,1\n" * 9 + "b,1.5,2\nb,2,2\nb,3,2\n", "row 2 holds 'BDL'"),
        ("bag wage y\n" + "a 1 1\n" * 30 + "b   2\n", "row 32 has 2 cell"),
        ('bag,y,town\na,1,"Bern\nb,2,Thun\n', "row 2 opens a quote"),
        (HEADER, "no rows"),
        ("", "it is empty"),
    ],
)
def test_faults_are_named(save, read, text, message, check):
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
    ("text", "expected"),
    [
        ("# x y\n1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", {"x": [1, 3], "y": [2, 4]}),
        ("Wages report\nfull name,age\nAnn Lee,3\n", {"full name": ["Ann Lee"], "age": [3]}),
        ('"a" "b"\n"r1" "u" "v"\n', {"Unnamed: 0": ["r1"], "a": ["u"], "b": ["v"]}),
        ('"2019"\t"2020"\n"1"\t4\t5\n', {"Unnamed: 0": [1], "2019": [4], "2020": [5]}),
        ("a,b,\n1,2,3\n4,5,6\n", {"a": [1, 4], "b": [2, 5], "Unnamed: 2": [3, 6]}),
        ("city\nNew York\nSan Jose\n", {"city": ["New York", "San Jose"]}),
        ("Source:,census\nid,2019,2020\na,1,2\n", {"id": ["a"], "2019": [1], "2020": [2]}),
    ],
)
def test_spaces_and_short_lines_are_not_mistaken(save, text, expected):
    assert read_table(save(text), features=list(expected))[0].to_dict("list") == expected
    assert list(read_frame(save(text))) == list(expected)
