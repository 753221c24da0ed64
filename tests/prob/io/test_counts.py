"""A row with a count gives what the repeated rows give."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.data import Bags, DataNotice
from bpd_prob.io import read_bags

WIDE = "county,black,white,rate\n01,30,70,0.5\n02,0,40,0.75\n03,5,1,0.25\n"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    bag = np.r_[np.arange(20), rng.integers(20, size=100)]
    level = rng.normal(size=20)[bag]
    return pd.DataFrame(
        {
            "bag": [f"b{i}" for i in bag],
            "x": rng.normal(level).round(1),
            "race": rng.choice(["black", "white"], 120),
            "w": rng.choice([0.5, 1, 4], 120),
            "people": np.r_[rng.integers(1, 9, 20), rng.integers(9, size=100)],
            "y": level.round(3),
        }
    )


def repeated(table, **options):
    rows = table.loc[table.index.repeat(table["people"])].drop(columns="people")
    return read_bags(rows, "bag", "y", **options)


def assert_same(bags, expected):
    assert list(bags.ids) == list(expected.ids)
    assert bags.schema() == expected.schema()
    np.testing.assert_allclose(bags.totals, expected.totals)
    for n in (40, 10**6):
        sample, wanted = bags.subsample(n, 1), expected.subsample(n, 1)
        np.testing.assert_array_equal(sample.bag, wanted.bag)
        np.testing.assert_array_equal(*(bags.schema().encode(s.frame) for s in (sample, wanted)))
        np.testing.assert_allclose(sample.weights, 1 if wanted.weights is None else wanted.weights)


@pytest.mark.filterwarnings("ignore:.*fewer than three examples:bpd_prob.DataNotice")
@pytest.mark.parametrize("options", [{"drop": "w"}, {"weight": "w"}])
def test_counts_equal_repeated_rows(read, table, tmp_path, options):
    table.to_csv(tmp_path / "a.csv", index=False)
    X, _ = read(tmp_path / "a.csv", "bag", "y", counts="people", **options)
    expected, _ = repeated(table, **options)
    assert_same(X, expected)
    assert_same(X[[7, 2]].split("race")[0], expected[[7, 2]].split("race")[0])
    whole = X[[7, 2]].collect()
    rows = pd.concat(table.query(f"bag == 'b{i}' and people > 0") for i in (7, 2))
    assert (whole.frame["x"].tolist(), whole.counts.tolist()) == (
        list(rows["x"]),
        list(rows["people"]),
    )
    assert X.chunk(3).counts.sum() == len(expected[3])


def test_bags_take_counts_directly(table):
    ids, parts = zip(*table.groupby("bag", sort=False), strict=True)
    samples, weights, counts = ([part[c] for part in parts] for c in (["x", "race"], "w", "people"))
    bags = Bags(samples, ids=ids, weights=weights, counts=counts)
    assert_same(bags, repeated(table, weight="w")[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BLR", {"n_landmarks": 8}),
        ("RBFNetwork", {"n_landmarks": None}),
        ("Shrinkage", {"n_landmarks": 8}),
        ("BagRegressor", {}),
    ],
)
def test_models_cannot_tell_counts_from_repeated_rows(table, name, options):
    both = read_bags(table, "bag", "y", weight="w", counts="people"), repeated(table, weight="w")
    found, expected = (
        getattr(bp, name)(random_state=0, **options).fit(X, y).predict_dist(X).interval(0.9)
        for X, y in both
    )
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*fewer than three examples:bpd_prob.DataNotice")
def test_a_wide_table_needs_no_reshaping(read, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(WIDE)
    X, y = read(path, "county", "rate", counts={"race": ["black", "white"]})
    groups, _ = X.split("race")
    assert list(groups.ids[:3]) == [("01", "black"), ("01", "white"), ("02", "white")]
    assert (groups.sizes.tolist(), y.tolist()) == ([30, 70, 40, 5, 1], [0.5, 0.75, 0.25])
    assert X.effective_sizes.tolist() == [100, 40, 6]
    again, _ = read(path, **X.reading, schema=X.schema())
    assert_same(again, X)
    assert list(read(path, "county", "rate", counts=["black", "white"])[0].columns) == ["group"]


def test_a_wide_tables_other_columns_are_features_only_if_they_divide_its_areas():
    wide = pd.DataFrame({"area": ["a", "b"], "f": [3, 4], "m": [5, 6], "age": [20, 60], "y": 1.0})
    with pytest.warns(DataNotice, match="'age', which describe whole bags"):
        assert list(read_bags(wide, "area", "y", counts=["f", "m"])[0].columns) == ["group"]
    X, _ = read_bags(wide.assign(area="a"), "area", "y", counts={"sex": ["f", "m"]})
    assert X.split(["age", "sex"])[0].sizes.tolist() == [3, 5, 4, 6]


def test_an_area_without_people_is_named_and_left_out(read, tmp_path):
    (tmp_path / "a.csv").write_text(WIDE.replace("0,40", "0,0"))
    with pytest.warns(DataNotice, match="1 bag with counts of zero: '02'"):
        X, y = read(tmp_path / "a.csv", "county", "rate", counts=["black", "white"])
    assert (X.sizes.tolist(), y.tolist()) == ([100, 6], [0.5, 0.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE.replace(",40", ",-40"), "'white' holds counts but row 3 holds '-40'; give bag '02'"),
        (WIDE.replace(",40", ","), "give bag '02' a count"),
        ("county,black,white,rate\na,.3,.7,.5\nb,.1,.9,.4\n", "they are shares"),
    ],
)
def test_wrong_counts_are_named(read, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.csv", "county", "rate", counts=["black", "white"])


@pytest.mark.parametrize(("counts", "fault"), [([2, -1], "a count that"), ([0, 0], "no samples")])
def test_bags_name_the_bag_with_wrong_counts(counts, fault):
    with pytest.raises(ValueError, match=f"bag 'b' has {fault}"):
        Bags([np.ones((2, 1))] * 2, ids=["a", "b"], counts=[[1, 0], counts])


def test_estimated_counts_need_not_be_whole():
    bags = Bags([[[0.0], [1.0]]], counts=[[7.6, 2.4]])
    assert (bags.sizes[0], bags.effective_sizes[0]) == (10, pytest.approx(10))
    frame, _, weights = bags.subsample(10, 0)
    assert np.average(frame[0], weights=weights) == pytest.approx(0.24)
