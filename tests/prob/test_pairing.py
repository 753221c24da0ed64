"""Labels, weights, groups and label errors are paired with their examples by one rule."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp

N = 12
ARGUMENTS = {
    "y": lambda examples: examples.y,
    "sample_weight": lambda examples: examples.weights,
    "groups": lambda examples: examples.group_names,
    "label_std": lambda examples: examples.label_std,
}


def bags(ids):
    return bp.Bags(list(np.random.default_rng(0).normal(size=(N, 3, 1))), ids=ids)


def table(ids):
    return pd.DataFrame({"x": np.random.default_rng(0).normal(size=N)}, ids)


def as_paired(name, X, values):
    model = bp.BLR() if isinstance(X, bp.Bags) else bp.BayesianPD()
    return ARGUMENTS[name](model.examples(X, **{"y": np.arange(N)} | {name: values}))


SHUFFLED = np.random.default_rng(1).permutation(N)


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("make", [bags, table])
@pytest.mark.parametrize("spelling", ["{}", "{:05}", None])
def test_a_series_is_paired_by_id_however_the_ids_are_stored(name, make, spelling):
    """pandas stores sorted ids that have no gap as a range, which still names the examples."""
    ids = [spelling.format(i) if spelling else i for i in SHUFFLED + 101]
    values = pd.Series(np.arange(1.0, N + 1), pd.RangeIndex(101, 101 + N))
    np.testing.assert_array_equal(as_paired(name, make(ids), values), SHUFFLED + 1)


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize(
    ("X", "index", "message"),
    [
        (bags(SHUFFLED), range(N), "ambiguous"),
        (table(SHUFFLED), range(N), "ambiguous"),
        (table(range(N)), SHUFFLED, "ambiguous"),
        (bags(SHUFFLED + 1), range(N), "lacks '12'"),
        (bags(SHUFFLED), [1] * N, "repeats the ids '1'"),
    ],
)
def test_a_doubtful_index_is_refused(name, X, index, message):
    with pytest.raises(ValueError, match=f"the index of {name} .*{message}.*{name}.to_numpy"):
        as_paired(name, X, pd.Series(np.arange(1.0, N + 1), index))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_rows_without_ids_are_paired_by_position(name):
    values = pd.Series(np.arange(1.0, N + 1), SHUFFLED)
    for X in (table(None).to_numpy(), table(SHUFFLED + 100)):
        np.testing.assert_array_equal(as_paired(name, X, values), values)


def test_weights_may_have_spare_ids_and_labels_may_not():
    values = pd.Series(np.arange(1.0, 31), np.arange(1, 31))
    X = bags(SHUFFLED + 5)
    np.testing.assert_array_equal(as_paired("sample_weight", X, values), SHUFFLED + 5)
    with pytest.raises(ValueError, match=r"has '1', '2', '3', '4', '17', \.+, which X has not"):
        as_paired("y", X, values)


def test_scores_pair_as_the_fit_does():
    X = bags([str(i) for i in SHUFFLED + 101])
    y = np.array([bag.to_numpy().mean() for bag in X])
    weights, model = np.arange(1.0, N + 1), bp.BLR(n_landmarks=3, random_state=0).fit(X, y)
    by_id = [pd.Series(each, SHUFFLED + 101).sort_index() for each in (y, weights)]
    assert model.score(X, *by_id) == model.score(X, y, weights)
    dist = model.predict_dist(X)
    np.testing.assert_array_equal(dist.log_prob(by_id[0]), dist.log_prob(y))
    found, expected = (
        bp.analysis.calibration(a, dist, by=b, bins=2, sample_weight=b)
        for a, b in (by_id, (y, weights))
    )
    pd.testing.assert_frame_equal(found, expected)
