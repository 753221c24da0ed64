"""Stata and SPSS files mean what they state, and no word in a label decides what is missing."""

import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import bpd_prob as bp
from bpd_prob.data import DataNotice, label_levels

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps its numbers:bpd_prob.DataNotice")


@pytest.fixture(params=["dta", "sav"])
def write(request, tmp_path):
    def write(columns, words, **options):
        frame = pd.DataFrame({"x": 0.5} | columns)
        frame = frame if "bag" in frame else frame.assign(bag=np.arange(len(frame)))
        path = tmp_path / f"a.{request.param}"
        getattr(pyreadstat, f"write_{request.param}")(
            frame, path, variable_value_labels=words, **options
        )
        return path

    return write


def samples(X, name):
    return X.collect().frame[name].tolist()


def test_words_name_categories_and_ids_but_a_scale_to_predict_keeps_its_numbers(read, write):
    words = {
        "bag": {1: "Lee", 2: "Lee", 3: "Polk"},
        "country": {1: "DK", 2: "Refused"},
        "y": {1: "poor", 2: "fair", 3: "good"},
    }
    X, y = read(write({"bag": [1, 2, 3], "country": [2, 1, 2], "y": [3, 1, 3]}, words), "bag", "y")
    assert y.to_dict() == {"Lee 1": 3, "Lee 2": 1, "Polk": 3}
    assert samples(X, "country") == ["Refused", "DK", "Refused"]


@pytest.mark.parametrize(
    ("codes", "words", "expected", "levels"),
    [
        ([0, 1, 0], {0: "Survived", 1: "Died"}, [0, 1, 0], ("Survived", "Died")),
        ([0, 1, 0], {0: "Accepted", 1: "Refused"}, [0, 1, 0], ("Accepted", "Refused")),
        ([1, 1, 1], {0: "Yes", 1: "No", 9: "Unknown"}, [1, 1, 1], ("Yes", "No")),
        ([1, 2, 1], {1: "Yes", 2: "No"}, [1, 0, 1], ("No", "Yes")),
        ([1, 2, 1], {1: "Yes", 2: "No", 8: "Weiß nicht", 9: "Refused"}, [1, 0, 1], ("No", "Yes")),
    ],
)
def test_a_labels_own_zero_and_one_stand(read, write, codes, words, expected, levels):
    path = write({"y": codes}, {"y": words})
    for _, y in (read(path, "bag", "y"), bp.read_table(path, "y", drop="bag")):
        assert (y.tolist(), label_levels(y)) == (expected, (levels,))


@pytest.mark.parametrize("code", [3, 9])
def test_a_declared_missing_code_leaves_yes_and_no(read, tmp_path, code):
    frame = pd.DataFrame({"bag": range(4), "x": 0.5, "y": [1, 2, code, 1]})
    options = {"variable_value_labels": {"y": {1: "Yes", 2: "No", code: "Skipped"}}}
    pyreadstat.write_sav(frame, tmp_path / "a.sav", missing_ranges={"y": [code]}, **options)
    frame = frame.assign(y=pd.Series([1, 2, "a", 1], dtype=object))
    options = {"variable_value_labels": {"y": {1: "Yes", 2: "No", "a": "Skipped"}}}
    pyreadstat.write_dta(frame, tmp_path / "a.dta", missing_user_values={"y": ["a"]}, **options)
    for name in ("a.sav", "a.dta"):
        with pytest.warns(DataNotice, match="1 row without a label"):
            assert read(tmp_path / name, "bag", "y")[1].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("values", "words"),
    [([0, 1, 4], {0: "No missing teeth"}), ([40, 90, 60], {90: "90 or older"})],
)
def test_a_labelled_end_of_a_scale_is_a_number(read, write, values, words):
    with pytest.warns(DataNotice, match="'n' keeps its numbers for .*missing="):
        assert samples(read(write({"n": values}, {"n": words}), "bag")[0], "n") == values


@pytest.mark.parametrize("code", [99, 998, -7])
def test_a_labelled_code_apart_from_the_scale_is_a_question(read, write, code):
    path = write({"age": [40, code, 60], "y": [1, 2, 3]}, {"age": {code: "Keine Angabe"}})
    with pytest.raises(ValueError, match=rf"row 2 holds '{code}'.*Keine Angabe.*missing="):
        read(path, "bag", "y")
    for missing in ([code], "keine angabe", {"Age": code}):
        X, _ = read(path, "bag", "y", missing=missing)
        np.testing.assert_array_equal(samples(X, "age"), [40, np.nan, 60])
    assert samples(read(path, "bag", "y", missing={"age": []})[0], "age") == [40, code, 60]
    assert list(read(path, "bag", "y", drop="age")[0].columns) == ["x"]


@pytest.mark.parametrize(
    ("words", "fitted", "expected"),
    [
        ({1: "North", 2: "South"}, {}, ["North", "South", "4"]),
        ({1: "North"}, {"categorical": "region"}, ["North", "2", "4"]),
        ({}, {"categorical": "region"}, ["1", "2", "4"]),
        ({1: "North"}, {}, [1, 2, 4]),
    ],
)
def test_new_data_are_read_as_the_fit_read_them(read, write, words, fitted, expected):
    path = write({"region": [1, 2] * 3}, {"region": words} if words else {})
    schema = read(path, "bag", **fitted)[0].schema()
    path = write({"region": [1, 2, 4]}, {"region": {1: "North", 2: "South"}})
    assert samples(read(path, "bag", schema=schema)[0], "region") == expected


def test_durations_are_days_and_do_not_wrap(tmp_path):
    frame = pd.DataFrame({"x": 3600.0 * np.array([6, 36, np.nan]), "y": 1.0})
    pyreadstat.write_sav(frame, tmp_path / "a.sav", variable_format={"x": "TIME11"})
    pyreadstat.write_xport(frame, tmp_path / "a.xpt", variable_format={"x": "TIME8."})
    frame["x"] *= 1000
    pyreadstat.write_dta(frame, tmp_path / "a.dta", variable_format={"x": "%tcHH:MM:SS"})
    for name in ("a.sav", "a.xpt", "a.dta"):
        with pytest.warns(DataNotice, match="read 'x' in durations"):
            X, _ = bp.read_table(tmp_path / name, "y")
        np.testing.assert_array_equal(X["x"], [0.25, 1.5, np.nan])
    frame = pd.DataFrame({"x": [datetime.date(1970, 1, 3)], "y": 1.0})
    pyreadstat.write_sav(frame, tmp_path / "a.sav")
    with pytest.warns(DataNotice, match="read 'x' in dates"):
        assert bp.read_table(tmp_path / "a.sav", "y", features="x")[0]["x"].tolist() == [2]


@pytest.mark.parametrize(("stored", "named"), [("latin-1", "latin-1"), ("utf-8", "utf-8")])
def test_a_stated_encoding_is_used(read, tmp_path, stored, named):
    """This version of the format does not name its encoding."""
    town = "Zürich".encode(stored).decode("latin-1")
    pd.DataFrame({"bag": [1], "town": [town]}).to_stata(tmp_path / "a.dta", write_index=False)
    assert samples(read(tmp_path / "a.dta", "bag", encoding=named)[0], "town") == ["Zürich"]
