import numpy as np
import pandas as pd
import pytest

from bpd_prob.data import DataNotice, Schema, Standardiser
from bpd_prob.data.schema import MAX_LEVELS


@pytest.fixture
def schema():
    frame = pd.DataFrame({"age": [30, 40, 50], "code": pd.Categorical(["01", "02", "01"])})
    return Schema.fit(pd.concat([frame] * 3))


def test_encoding_is_described_column_by_column(schema):
    assert schema.names == ("age", "code=01", "code=02")
    assert schema.sources.tolist() == [0, 1, 1]
    assert schema.is_indicator.tolist() == [False, True, True]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"extra": 0, " CODE": ["02", "99", None], "Age": ["1.5", "", "3"]}),
        pd.DataFrame({"age": pd.array([1.5, None, 3]), "code": [2, 99, None]}),
        pd.DataFrame([[1.5, 2], [np.nan, 99], [3, np.nan]]),
    ],
)
def test_new_data_matches_whatever_its_order_and_types(schema, frame):
    expected = [[1.5, 0, 1], [np.nan, 0, 0], [3, 0, 0]]
    np.testing.assert_array_equal(schema.encode(frame), expected)
    np.testing.assert_array_equal(schema.encode(schema.select(frame)), expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"age": [1]}), "feature column 'code' is missing"),
        (pd.DataFrame({"age": ["old"], "code": "01"}), "'age' is numeric but row 0 holds 'old'"),
        (pd.DataFrame({"age": [np.inf], "code": "01"}), "'age' needs finite numbers"),
        (pd.DataFrame([[1.0]]), "X has 1 features, but predict is expecting 2"),
    ],
)
def test_unfit_data_is_refused(schema, frame, message):
    with pytest.raises(ValueError, match=message):
        schema.encode(frame)


def test_a_stray_word_is_an_error_and_never_a_category():
    with pytest.raises(ValueError, match="'wage' is numeric but row 2 holds '12 EUR'"):
        Schema.fit(pd.DataFrame({"wage": [10, 11.5, "12 EUR"]}))


def test_counters_text_and_dates_are_left_out_in_any_row_order():
    frame = pd.DataFrame(
        {
            "n": np.arange(1, 21),
            "note": [f"remark {i}" for i in range(20)],
            "day": pd.date_range("2024-01-01", periods=20),
            "x": np.arange(20) % 3,
        }
    )
    with pytest.warns(DataNotice, match="'n' .row counter., 'note' .near-unique text., 'day'"):
        schema = Schema.fit(frame.sample(frac=1, random_state=0))
    assert schema.describe().query("used")["column"].tolist() == ["x"]
    assert Schema.fit(frame[["n"]]).columns == ("n",)
    assert Schema.fit(pd.DataFrame(frame[["n", "x"]].to_numpy())).columns == (0, 1)


def test_rare_levels_share_an_indicator_that_unseen_ones_do_not():
    common = [f"c{i}" for i in range(MAX_LEVELS)]
    schema = Schema.fit(pd.DataFrame({"k": [*common, *common, "a", "z"] * 3}))
    encoded = schema.encode(pd.DataFrame({"k": ["a", "z", "new"]}))
    assert schema.names[-1] == "k=(other)"
    assert encoded[:, -1].tolist() == encoded.sum(axis=1).tolist() == [1, 1, 0]


def test_numeric_arrays_are_not_copied():
    array = np.ones((5, 2))
    frame = pd.DataFrame(array, copy=False)
    assert np.shares_memory(Schema.fit(frame).encode(frame), array)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_standardising_removes_units(scale, shift):
    rng = np.random.default_rng(0)
    matrix = np.column_stack([rng.normal(size=50), rng.integers(2, size=50), np.full(50, 0.1)])
    matrix[0, 0] = np.nan
    expected = Standardiser.fit(matrix).transform(matrix)
    moved = matrix * scale + shift
    np.testing.assert_allclose(Standardiser.fit(moved).transform(moved), expected, atol=1e-5)
    assert expected[1:, 0].std() == pytest.approx(1)
    assert expected[0].tolist()[::3] == [0, 1]


def test_constant_and_empty_columns_stay_silent_on_new_values():
    standardiser = Standardiser.fit(np.array([[5.0, np.nan], [5.0, np.nan]]))
    assert standardiser.transform(np.array([[1e9, 3.0]]))[0, :2].tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
def test_levels_match_in_any_case_unless_the_fit_told_them_apart():
    schema = Schema.fit(pd.DataFrame({"k": ["A", "a", "New York", "north"] * 3}))
    new = pd.DataFrame({"k": [" NORTH", "new  york", "a ", "A", "west", None]})
    with pytest.warns(DataNotice, match="'NORTH', 'new  york' in 'k' as 'north', 'New York'"):
        assert schema.level_codes(new)[0].tolist() == [3, 1, 2, 0, -1, -1]
    assert schema.encode(new).sum(axis=1).tolist() == [1, 1, 1, 1, 0, 0]
    assert schema.unseen(new)[:, 0].tolist() == [False] * 4 + [True] * 2


def test_a_blank_is_unseen_only_in_a_column_that_had_none():
    frame = pd.DataFrame({"a": [0.5, 2], "b": [0.5, None], "c": ["u", "v"], "d": ["u", " "]})
    schema = Schema.fit(pd.concat([frame] * 3))
    assert not schema.unseen(frame).any()
    assert schema.unseen(frame.reindex([9])).tolist() == [[True, False, True, False]]


def test_every_level_of_many_has_a_code():
    districts = [f"d{i}" for i in np.random.default_rng(0).permutation(900) % 300]
    frame = pd.DataFrame({"x": 0.5, "district": districts})
    schema = Schema.fit(frame)
    assert np.array(schema.levels(1))[schema.level_codes(frame)[1]].tolist() == districts
    assert not schema.unseen(frame).any()


@pytest.mark.parametrize(
    "levels", [["AABB", "aabb"], ["SOD1", "Sod1"], ["MYC", "Myc"], ["North", "north"]]
)
def test_a_fit_never_merges_levels(levels):
    with pytest.warns(DataNotice, match="in 'k' are taken for different levels"):
        assert Schema.fit(pd.DataFrame({"k": levels * 3})).categories == (tuple(levels),)


def test_a_level_needs_three_examples_however_many_rows_they_have():
    frame = pd.DataFrame({"k": ["in three"] * 3 + ["in two"] * 20 + ["in one"]})
    with pytest.warns(DataNotice, match="'k' has 2 levels with fewer than three examples"):
        schema = Schema.fit(frame, examples=np.r_[0, 1, 2, np.arange(20) % 2, 3])
    assert schema.categories == (("in three",),)
    assert "in two" not in repr(schema)
    assert schema.unseen(frame)[:, 0].tolist() == [False] * 3 + [True] * 21
    with pytest.warns(DataNotice), pytest.raises(ValueError, match="a level needs three examples"):
        Schema.fit(frame[-3:]).with_features()


BULKS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "yes or no": lambda rng, n: rng.integers(2, size=n).astype(float),
    "incomes": lambda rng, n: rng.lognormal(10, size=n),
}
FLOAT32 = float(np.finfo(np.float32).max)


@pytest.mark.parametrize("bulk", BULKS)
@pytest.mark.parametrize(
    "codes", [[-999], [-999] * 40, [-999.9, -9999], [-FLOAT32], [-3.4e38, 9.96921e36], [-1.797e308]]
)
def test_a_code_that_is_hardly_ever_data_is_the_same_as_a_blank(bulk, codes):
    coded = BULKS[bulk](np.random.default_rng(0), 60)[:, None]
    blank = coded.copy()
    coded[: len(codes), 0], blank[: len(codes)] = codes, np.nan
    with pytest.warns(DataNotice, match="far from all other values, and counts as blank"):
        schema = Schema.fit(pd.DataFrame(coded))
    np.testing.assert_array_equal(schema.encode(pd.DataFrame(coded)), blank)
    assert not schema.unseen(pd.DataFrame(coded)).any()
    clean = Schema.fit(pd.DataFrame(coded[len(codes) :]))
    assert clean.unseen(pd.DataFrame(coded)).sum() == len(codes)


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 2, 5] * 50 + [99],
        [0, 1, 2, 5] * 50 + [100, 999, 9999, -9, -99, -1000],
        [*np.linspace(-1, 1, 300), 1234.5],
        [*np.linspace(-3000, 3000, 20), -999],
        [*np.geomspace(1e36, 1e42, 20), 3.4e38],
    ],
)
def test_every_other_number_is_taken_as_it_comes(values):
    frame = pd.DataFrame({"x": np.array(values, float)})
    encoded = Schema.fit(frame).encode(frame)
    assert encoded[:, 0].tolist() == values
    scaled = Standardiser.fit(encoded).transform(encoded)
    assert np.corrcoef(scaled[:, 0], values)[0, 1] == pytest.approx(1)
