import numpy as np
import pandas as pd
import pytest

from bpd_prob.data import DataNotice, Schema, Standardiser
from bpd_prob.data.schema import MAX_LEVELS


@pytest.fixture
def schema():
    frame = pd.DataFrame({"age": [30, 40, 50], "code": pd.Categorical(["01", "02", "01"])})
    return Schema.fit(frame)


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
    schema = Schema.fit(pd.DataFrame({"k": [*common, *common, "a", "z"]}))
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
