import numpy as np
import pandas as pd
import pytest

from bpd_prob.data import DataNotice, Schema, align_labels, label_levels
from bpd_prob.io import read_bags, read_frame, read_table


@pytest.fixture
def table():
    return pd.DataFrame(
        {
            "bag": [2, 1, 2, 3],
            "x": [0.1, 0.2, 0.3, 0.4],
            "code": [1, 2, 2, 1],
            "w": [1.0, 5.0, 3.0, 2.0],
            "area": ["north", "south", None, "north"],
            "y": [20.0, 10.0, 20.0, 30.0],
        }
    )


def test_each_column_takes_its_role(table):
    X, y = read_bags(table, "bag", "y", weight="w", covariates="area", categorical="code")
    assert list(y.items()) == [(2, 20), (1, 10), (3, 30)]
    assert X[0].to_dict("list") == {"x": [0.1, 0.3], "code": ["1", "2"]}
    assert list(X.covariates["area"]) == ["north", "south", "north"]
    np.testing.assert_allclose(X.effective_sizes, [1.6, 1, 1])
    assert list(read_bags(table, "bag", features=["code", "x"])[0].columns) == ["code", "x"]
    assert list(read_bags(table, "bag", "y", drop=["w", "area"])[0].columns) == ["x", "code"]
    assert read_bags(table, "bag")[1] is None


def test_several_labels_and_several_keys(table):
    X, y = read_bags(table, ["bag", "code"], ["y", "w"])
    assert list(X.ids) == list(y.index) == [(2, 1), (1, 2), (2, 2), (3, 1)]
    assert list(y) == ["y", "w"]


def test_unusable_rows_are_counted(table):
    table = table.assign(bag=[2, None, 2, 3], y=[20, 10, 20, None], w=[0, 1, 1, 1])
    message = "1 row without a bag id and 1 row without a label and 1 row with a weight of zero"
    with pytest.warns(DataNotice, match=message):
        X, _ = read_bags(table, "bag", "y", weight="w")
    assert (X.ids.tolist(), X.ids.dtype, X.sizes.tolist()) == ([2], np.int64, [1])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": [1, 2, 3, 4]}, {}, "column 'y' varies within bag 2"),
        ({}, {"covariates": "x"}, "column 'x' varies within bag 2"),
        ({}, {"covariates": "y"}, "is the label"),
        ({}, {"weight": "mass"}, "the weight column 'mass' is missing; the columns are 'bag', 'x'"),
        ({}, {"features": ["x", "y"]}, "'y' is the label column"),
        ({}, {"drop": ["x", "code", "w", "area"]}, "no column is left"),
        ({"w": [1, -1, 1, 1]}, {"weight": "w"}, "row 1 holds '-1'; a weight cannot be negative"),
        ({"w": [1, None, 1, 1]}, {"weight": "w"}, "row 1 .* give every row a weight"),
        ({"y": np.nan}, {}, "no row can be used: there are 4 rows without a label"),
    ],
)
def test_faults_are_named(table, change, options, message):
    with pytest.raises(ValueError, match=message):
        read_bags(table.assign(**change), "bag", "y", **options)


def test_labels_in_a_second_file_match_by_value(tmp_path):
    (tmp_path / "homes.csv").write_text("state,county,x\n 4, 1,0.5\n4,3,1.5\n4,1,2.5\n4,999,0\n")
    rows = ["st,cty,soil,y", "04,003,b,2", "04,001,a,1", "04,001,a,1", "05,001,a,7", "05,001,a,8"]
    (tmp_path / "counties.csv").write_text("\n".join(rows))
    with pytest.warns(DataNotice) as notices:
        X, y = read_bags(
            tmp_path / "homes.csv",
            bag=["state", "county"],
            label="y",
            labels=tmp_path / "counties.csv",
            labels_key=["st", "cty"],
            covariates="soil",
        )
    assert list(y.items()) == [(("4", "1"), 1), (("4", "3"), 2)]
    assert (list(X.sizes), list(X.covariates["soil"])) == ([2, 1], ["a", "b"])
    assert [str(notice.message) for notice in notices] == [
        "left out 1 bag (1 row) without a label in the labels table: ('4', '999')",
        "no samples for 1 key of the labels: ('05', '001')",
    ]


def test_ids_that_differ_only_in_zeros_are_not_merged():
    samples = pd.DataFrame({"bag": ["1", "001"], "x": 0.5, "y": 0})
    labels = pd.Series({"001": 2, "1": 1}, name="y").rename_axis("bag")
    X, y = read_bags(samples, "bag", "y", labels=labels)
    assert y.to_dict() == {"1": 1, "001": 2}
    assert list(X.columns) == ["x"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"bag": [1, 1, 2, 3], "y": [1, 5, 2, 3]}, "column 'y' varies within bag 1"),
        ({"bag": ["a"], "y": [1]}, "no bag has a label"),
        ({"key": [1], "y": [1]}, "key column 'bag' is missing"),
    ],
)
def test_faults_in_the_labels_table_are_named(table, labels, message):
    with pytest.raises(ValueError, match=message):
        read_bags(table, "bag", "y", labels=pd.DataFrame(labels))


def test_counters_text_and_dates_are_used_only_when_named(tmp_path):
    frame = pd.DataFrame(
        {
            "n": range(12),
            "note": [f"remark {i}" for i in range(12)],
            "day": pd.date_range("1970-01-02", periods=12),
            "flag": [True, False] * 6,
            "y": 1.0,
        }
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    for source in (frame, tmp_path / "a.csv"):
        with pytest.warns(DataNotice, match="'n' .row counter., 'note' .*, 'day' .date."):
            assert read_table(source, "y")[0].to_dict("list") == {"flag": [1, 0] * 6}
        with pytest.warns(DataNotice, match="read 'day' in dates"):
            X, _ = read_table(source, "y", features=["n", "note", "day"])
        schema = Schema.fit(pd.concat([X] * 3))
        assert schema.kinds == ("numeric", "category", "numeric")
        assert X["day"].tolist() == list(range(1, 13))
        unlabelled, _ = read_table(source)
        np.testing.assert_array_equal(schema.encode(unlabelled), schema.encode(X))


def test_a_schema_reads_new_data_with_the_fitted_types(tmp_path):
    train = pd.DataFrame({"code": ["01", "1", "A"], "kind": list("uvu"), "x": 0.5})
    schema = Schema.fit(read_table(pd.concat([train] * 3), categorical="code")[0])
    (tmp_path / "new.csv").write_text("X,notes,kind,Code\n,7,,01\n,eight,,1\n")
    X, _ = read_table(tmp_path / "new.csv", schema=schema)
    expected = [[1, 0, 0, 0, 0, np.nan], [0, 1, 0, 0, 0, np.nan]]
    np.testing.assert_array_equal(schema.encode(X), expected)


def test_kept_rows_can_be_found_in_the_raw_frame(tmp_path):
    (tmp_path / "a.csv").write_text("name,x,y\n01,1,\n\n02,2,5\n")
    with pytest.warns(DataNotice, match="1 row without a label"):
        X, _ = read_table(tmp_path / "a.csv", "y", drop="name")
    assert read_frame(tmp_path / "a.csv").loc[X.index, "name"].tolist() == ["02"]


def test_accents_match_however_they_are_stored():
    joined, apart = "K\u00f6ln", "Ko\u0308ln"
    samples = pd.DataFrame({"city": [joined, "Bonn"], joined: [joined, "Bonn"]})
    labels = pd.DataFrame({"city": [apart, "Bonn"], "y": [1.0, 2.0]})
    X, y = read_bags(samples, bag="city", label="y", labels=labels)
    assert y.to_dict() == {joined: 1.0, "Bonn": 2.0}
    assert X[[0, 1] * 3].schema().encode(pd.DataFrame({apart: [apart]})).tolist() == [[0.0, 1.0]]


@pytest.mark.parametrize(("zero", "one"), [("FALSE", "TRUE"), ("No", "Yes"), ("alive", "dead")])
def test_two_words_are_read_as_yes_and_no(read, tmp_path, zero, one):
    """The file is sorted, so that its first part holds one of the words only."""
    path = tmp_path / "a.csv"
    rows = [f"b{i // 100},{i % 7},{word}" for i, word in enumerate([one] * 200 + [zero] * 100)]
    path.write_text("\n".join(["bag,x,y", *rows, "b9,1,NA"]))
    with pytest.warns(DataNotice, match="1 row without a label"):
        (_, y), (_, by_row) = read(path, "bag", "y"), read_table(path, "y")
    assert (y.tolist(), by_row.sum()) == ([1, 1, 0], 200)
    assert label_levels(y) == label_levels(by_row[:5]) == ((zero, one),)
    path.write_text("\n".join(["bag,x,y", *rows[:200]]))
    X, alike = read(path, "bag", "y")
    assert align_labels(alike, X, label_levels(y)).tolist() == [1, 1]


def test_a_label_of_three_words_is_refused(table):
    with pytest.raises(ValueError, match="the label 'y' holds 'a', 'b', 'c', but a label is"):
        read_bags(table.assign(y=list("abac")), "bag", "y")
