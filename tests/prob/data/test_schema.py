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


def test_levels_match_in_any_case_unless_the_fit_told_them_apart():
    schema = Schema.fit(pd.DataFrame({"k": ["A", "a", "New York", "north"]}))
    new = pd.DataFrame({"k": [" NORTH", "new  york", "a ", "A", "west", None]})
    assert schema.level_codes(new)[0].tolist() == [3, 1, 2, 0, -1, -1]
    assert schema.encode(new).sum(axis=1).tolist() == [1, 1, 1, 1, 0, 0]
    assert schema.unseen(new)[:, 0].tolist() == [False] * 4 + [True] * 2


def test_a_blank_is_unseen_only_in_a_column_that_had_none():
    frame = pd.DataFrame({"a": [0.5, 2], "b": [0.5, None], "c": ["u", "v"], "d": ["u", " "]})
    schema = Schema.fit(frame)
    assert not schema.unseen(frame).any()
    assert schema.unseen(frame.reindex([9])).tolist() == [[True, False, True, False]]


def test_every_level_of_many_has_a_code():
    districts = [f"d{i}" for i in np.random.default_rng(0).permutation(900) % 300]
    frame = pd.DataFrame({"x": 0.5, "district": districts})
    schema = Schema.fit(frame)
    assert np.array(schema.levels(1))[schema.level_codes(frame)[1]].tolist() == districts
    assert not schema.unseen(frame).any()


BULKS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "ages": lambda rng, n: rng.integers(18, 90, n).astype(float),
    "yes or no": lambda rng, n: rng.integers(2, size=n).astype(float),
    "counts": lambda rng, n: rng.poisson(2, n).astype(float),
    "skewed": lambda rng, n: rng.lognormal(size=n),
}


@pytest.mark.parametrize("bulk", BULKS)
@pytest.mark.parametrize(
    ("n", "codes"), [(12, [-999]), (600, [-999]), (600, [-999] * 120), (600, [-999, 998, 9999])]
)
def test_a_missing_code_is_the_same_as_a_blank(bulk, n, codes):
    coded = BULKS[bulk](np.random.default_rng(0), n)[:, None]
    blank = coded.copy()
    coded[: len(codes), 0], blank[: len(codes)] = codes, np.nan
    found, expected = Standardiser.fit(coded), Standardiser.fit(blank)
    np.testing.assert_allclose(found.transform(coded), expected.transform(blank))
    beyond = np.array([[-1000.0], [2000.0]])
    linear = (beyond - expected.centre) * expected.factor
    np.testing.assert_allclose(found.transform(beyond)[:, :1], linear)


def test_a_lone_wild_cell_neither_sets_the_scale_nor_has_leverage():
    matrix = np.random.default_rng(0).normal(size=(300, 1))
    matrix[7] = 1234.5
    standardiser = Standardiser.fit(matrix)
    result = standardiser.transform(matrix)
    assert (result[7].tolist(), np.delete(result, 7).std()) == ([0], pytest.approx(1))
    assert standardiser.describe(Schema.fit(pd.DataFrame(matrix)))[0].startswith("1234.5 in x0")


@pytest.mark.parametrize("n", [30, 600])
def test_real_extremes_are_kept(n):
    """Each heavy-tailed column may lose its extreme with a chance of one in a thousand."""
    rng, shape = np.random.default_rng(0), (n, 500)
    tails = rng.lognormal(0, 2, shape), rng.pareto(1, shape), rng.standard_cauchy(shape)
    assert len(set(Standardiser.fit(np.hstack(tails)).outliers[:, 0])) <= 7  # Poisson(1.5)
    cluster = np.r_[rng.normal(50, 1, 6), rng.normal(size=n - 6)]
    doses, rare = np.resize([0, 1, 10, 100], n), 500.0 * (np.arange(n) == 3)
    assert not len(Standardiser.fit(np.column_stack([cluster, doses, rare])).outliers)
