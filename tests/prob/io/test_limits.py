"""Censored labels in files: marks, a pair of limits, and a time with an event."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp

INF = np.inf
CELLS = ["<0.5", "1.5", "> 90", "≤1", "5+", ">=7.25", "2"]
LOW, HIGH = [-INF, 1.5, 90, -INF, 5, 7.25, 2], [0.5, 1.5, INF, 1, INF, INF, 2]


@pytest.fixture(params=["table", "bags", "streamed", "second table"])
def read(request, tmp_path):
    """The labels of some columns that have a row for each example."""

    def labels(columns, **options):
        frame = pd.DataFrame(columns)
        frame["x"], path = np.cos(np.arange(len(frame))), tmp_path / "a.csv"
        if request.param == "table":
            frame.to_csv(path, index=False)
            return bp.read_table(path, **options)[1]
        frame["key"] = [f"k{i}" for i in range(len(frame))]
        if request.param == "second table":
            options["labels"], frame = frame.drop(columns="x")[::-1], frame[["key", "x"]]
        pd.concat([frame, frame.assign(x=frame["x"] ** 3)]).to_csv(path, index=False)
        X, y = bp.read_bags(path, "key", stream=request.param == "streamed", **options)
        assert y.index.equals(X.ids)
        assert list(X.columns) == ["x"]
        return y

    return labels


def test_marks_are_limits(read):
    y = read({"y": CELLS}, label="y")
    assert (y.low.tolist(), y.high.tolist(), y.names) == (LOW, HIGH, ("y",))
    assert y.strict.tolist() == [True, False, True, False, False, False, False]


def test_marks_go_with_decimal_commas_units_and_missing_codes(read):
    with pytest.warns(bp.DataNotice):
        y = read({"y": ["<0,5 mg", "1,25 mg", "99", ">99 mg", "3 mg"]}, label="y", missing=99)
    assert (y.low.tolist(), y.high.tolist()) == ([-INF, 1.25, 99, 3], [0.5, 1.25, INF, 3])


def test_a_pair_of_columns_has_blank_or_infinite_open_ends(read):
    columns = {"a": [1, None, 3, 4, None, -INF], "b": [2, 5, None, INF, None, 1]}
    with pytest.warns(bp.DataNotice, match="without a label"):
        y = read(columns, label="a", upper="b")
    assert (y.low.tolist(), y.high.tolist()) == ([1, -INF, 3, 4, -INF], [2, 5, INF, INF, 1])


@pytest.mark.parametrize("flags", [[1, 0, 1], ["yes", "No", "yes"], [True, False, True]], ids=str)
def test_a_time_without_its_event_is_a_lower_limit(read, flags):
    y = read({"t": [3, 8, 5], "died": flags}, label="t", event="died")
    assert (y.low.tolist(), y.high.tolist(), y.strict[1]) == ([3, 8, 5], [3, INF, 5], True)


@pytest.mark.parametrize("flags", [[1, 2, 2], ["died", "survived", "died"]], ids=str)
def test_events_that_could_be_read_either_way_are_refused(read, flags):
    with pytest.raises(ValueError, match="write 1 or yes"):
        read({"t": [3, 8, 5], "died": flags}, label="t", event="died")


@pytest.mark.parametrize("word", ["ND", "n.d.", "BDL", "<LOD"])
def test_a_word_for_a_hidden_limit_is_a_question(read, word):
    columns = {"y": [word] * 6 + ["1.5", "2.5", "4", "8"]}
    with pytest.raises(ValueError, match=f"{word}.*write the limit.*missing="):
        read(columns, label="y")
    with pytest.warns(bp.DataNotice, match="without a label"):
        assert read(columns, label="y", missing=word).tolist() == [1.5, 2.5, 4, 8]


def test_two_words_with_marks_stay_classes(read):
    assert read({"y": ["<=50K", ">50K", ">50K"]}, label="y").tolist() == [0, 1, 1]


def test_a_vector_keeps_what_is_known_of_it(read):
    with pytest.warns(bp.DataNotice, match="without a label"):
        y = read({"u": [1, None, 3, None], "v": [4, 5, None, None]}, label=["u", "v"])
    np.testing.assert_array_equal(y, [[1, 4], [np.nan, 5], [3, np.nan]])
    y = read({"u": ["<1", None, "3"], "v": [4, 5, 6]}, label=["u", "v"])
    assert y.high.tolist() == [[1, 4], [INF, 5], [3, 6]]
    assert y.is_blank.sum() == 1


def test_a_mark_far_down_a_streamed_file_is_read(tmp_path):
    frame = pd.DataFrame({"key": np.arange(300_000) // 1000, "x": 0.5})
    frame["y"] = frame["key"].astype(str).mask(frame["key"] == 299, ">299")
    frame.to_csv(tmp_path / "a.csv", index=False)
    y = bp.read_bags(tmp_path / "a.csv", "key", "y", stream=True)[1]
    assert y.describe() == "299 exact, 1 above a limit"


@pytest.mark.parametrize(("cell", "message"), [("<0.5", "bp.Censored"), ("ND", "write the limit")])
def test_an_estimator_does_not_advise_dropping_them(cell, message):
    with pytest.raises(ValueError, match=message):
        bp.DebiasedRegressor().fit(np.eye(6), pd.Series([cell, "1", "2", "3", "4", "5"]))
