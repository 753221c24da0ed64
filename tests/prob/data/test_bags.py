import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import KFold, cross_val_score

from bpd_prob.data import Bags, DataNotice, align_labels, as_bags, storage


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Bags span chunks, as large ones do."""
    monkeypatch.setattr(storage, "rows_per_chunk", lambda n_columns: 7)


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(size, 2)) for size in (1, 20, 3, 3, 7, 1, 14)]


def sums(chunk):
    return chunk.sum(chunk.frame.to_numpy())


def test_reduce_equals_a_loop_over_bags(arrays):
    weights = [np.arange(1.0, len(array) + 1) for array in arrays]
    bags = Bags(arrays, weights=weights)
    expected = [w @ array for w, array in zip(weights, arrays, strict=True)]
    np.testing.assert_allclose(bags.reduce(sums), expected)
    np.testing.assert_allclose(bags.total_weights, [w.sum() for w in weights])
    np.testing.assert_allclose(bags.effective_sizes, [w.sum() ** 2 / (w @ w) for w in weights])


def test_reduce_merges_maxima_of_negative_values(arrays):
    arrays = [array - 10 for array in arrays]
    highest = as_bags(arrays).reduce(
        lambda chunk: np.maximum.reduceat(chunk.frame.to_numpy(), chunk.offsets[:-1]), np.maximum
    )
    np.testing.assert_array_equal(highest, [array.max(axis=0) for array in arrays])


@pytest.mark.parametrize("key", [[4, 1, 1, -1], slice(1, None, 2), np.arange(7) < 3])
def test_indexing_keeps_everything_in_step(arrays, key):
    ids = np.array(list("abcdefg"))
    bags = Bags(arrays, ids=ids, covariates=pd.DataFrame({"area": np.arange(7.0)}))
    taken, positions = pickle.loads(pickle.dumps(bags[key])), np.arange(7)[key]
    assert list(taken.ids) == list(ids[key])
    assert list(taken.covariates["area"]) == list(positions)
    assert list(taken.sizes) == [len(arrays[i]) for i in positions]
    for bag, i in zip(taken, positions, strict=True):
        np.testing.assert_array_equal(bag, arrays[i])


class BagMean(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        np.testing.assert_allclose(align_labels(y, as_bags(X)), self.predict(X))
        return self

    def predict(self, X):
        return as_bags(X).reduce(sums)[:, 0] / as_bags(X).sizes


@pytest.mark.parametrize("ids", [None, list("gfedcba"), [3, 1, 0, 2, 6, 5, 4]])
@pytest.mark.parametrize("as_list", [False, True])
def test_cross_validation_pairs_bags_with_their_labels(arrays, ids, as_list):
    y = pd.Series([array[:, 0].mean() for array in arrays], index=ids)
    X = arrays if as_list else Bags(arrays, ids=ids)
    folds = KFold(2, shuffle=True, random_state=0)
    np.testing.assert_allclose(cross_val_score(BagMean(), X, y, cv=folds, error_score="raise"), 1)


def test_split_gives_each_value_a_subgroup_with_its_parents_covariates():
    first = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0], "sex": ["m", "f", None, "m"]})
    second = pd.DataFrame({"sex": ["f"], "x": [5.0]})
    bags = Bags([first, second], ids=["p", "q"], covariates=pd.DataFrame({"area": [10, 20]}))
    groups, table = bags.split("Sex")
    assert table.fillna("").to_numpy().tolist() == [[0, "f"], [0, "m"], [0, ""], [1, "f"]]
    assert [list(group["x"]) for group in groups] == [[2], [1, 4], [3], [5]]
    assert list(groups.covariates["area"]) == [10, 10, 10, 20]
    assert groups.ids[1] == ("p", "m")


@pytest.mark.parametrize("where", [(0, 1), (1, 0)], ids=["at the end", "at the start"])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    "box", [np.stack, list, np.ma.masked_invalid, lambda bags: list(map(pd.DataFrame, bags))]
)
def test_rows_of_blanks_that_pad_bags_are_no_samples(box, width, where):
    ragged = [np.full((size, width), float(size)) for size in (2, 5, 1)]
    gaps = [np.multiply(where, 5 - len(bag)) for bag in ragged]
    padded = [
        np.pad(b, (g, (0, 0)), constant_values=np.nan) for b, g in zip(ragged, gaps, strict=True)
    ]
    weights = [np.pad(np.ones(len(b)), g) for b, g in zip(ragged, gaps, strict=True)]
    with pytest.warns(DataNotice, match="left out 7 rows of blanks.*Bags.from_rows"):
        bags = Bags(box(padded), weights=weights)
    assert bags.sizes.tolist() == bags.total_weights.tolist() == [2, 5, 1]
    np.testing.assert_array_equal(bags.collect().frame, np.concatenate(ragged))
    assert Bags.from_rows(np.concatenate(padded), [5, 5, 5]).sizes.tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    "samples",
    [
        [[[1, 1], [np.nan, np.nan], [2, 2]], [[1, 1], [2, 2], [3, 3]]],
        [[[1, 1], [np.nan, 2]], [[1, 1], [2, 2]]],
        [[[1], [np.nan]], [[1], [2], [3]]],
    ],
)
def test_other_blanks_are_samples(samples):
    assert Bags(samples).sizes.tolist() == list(map(len, samples))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        ([], ValueError, "X is empty"),
        (np.ones((4, 2)), TypeError, "one 2-D array or DataFrame of samples per bag"),
        (pd.DataFrame({"x": [1]}), TypeError, "use read_bags"),
        ([np.ones((2, 2)), np.ones((0, 2))], ValueError, "bag 1 is empty"),
        ([np.ones((2, 2)), np.ones((2, 3))], ValueError, "bag 1 has 3 features, but bag 0 has 2"),
        ([np.ones(3)], ValueError, r"bag 0 has shape \(3,\)"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], ValueError, "different columns"),
    ],
)
def test_what_is_not_bags_is_refused(X, error, message):
    with pytest.raises(error, match=message):
        as_bags(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": ["a"]}, "ids has length 1 for 2 bags"),
        ({"weights": [[1.0], [1.0]]}, "a value for each sample"),
        ({"weights": [[1.0], [1.0, -1.0]]}, "positive"),
    ],
)
def test_mismatched_extras_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Bags([np.ones((1, 2)), np.ones((2, 2))], **options)
