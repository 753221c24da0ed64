import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from bpd_prob import metrics


@pytest.fixture
def skewed():
    rng = np.random.default_rng(0)
    y = rng.gamma(3.0, size=2000)
    return y, 0.6 * y + 1.2 + rng.normal(scale=0.3, size=2000)


def mean_over_bins(position, errors, bins=20, min_count=1):
    edges = np.linspace(position.min(), position.max(), bins + 1)
    cell = np.minimum(np.digitize(position, edges) - 1, bins - 1)
    return np.mean([errors[cell == c].mean() for c in range(bins) if sum(cell == c) >= min_count])


def test_plain_errors_match_scikit_learn(skewed):
    for y, pred in [skewed, [values.reshape(-1, 4) for values in skewed]]:
        assert metrics.mae(y, pred) == pytest.approx(sk.mean_absolute_error(y, pred))
        assert metrics.rmse(y, pred) ** 2 == pytest.approx(sk.mean_squared_error(y, pred))


def test_error_slope_is_a_regression_of_the_error(skewed):
    y, pred = skewed
    assert metrics.error_slope(y, pred) == pytest.approx(np.polyfit(y, pred - y, 1)[0])
    assert metrics.error_slope(y + 1e9, pred + 1e9) == pytest.approx(-0.4, abs=0.02)


@pytest.mark.parametrize("min_count", [1, 5])
def test_balanced_errors_average_over_bins(skewed, min_count):
    y, pred = skewed
    absolute = mean_over_bins(y, np.abs(pred - y), min_count=min_count)
    squared = mean_over_bins(y, (pred - y) ** 2, min_count=min_count)
    assert metrics.balanced_mae(y, pred, min_count=min_count) == pytest.approx(absolute)
    assert metrics.balanced_mse(y, pred, min_count=min_count) == pytest.approx(squared)
    assert metrics.balanced_rmse(y, pred, min_count=min_count) == pytest.approx(squared**0.5)


def test_vector_labels_are_balanced_by_distance_from_the_mean(skewed):
    y, pred = (values.reshape(-1, 2) for values in skewed)
    distance = np.hypot(*(y - y.mean(axis=0)).T)
    expected = mean_over_bins(distance, np.abs(pred - y).mean(axis=1), bins=8)
    assert metrics.balanced_mae(y, pred, bins=8) == pytest.approx(expected)


def test_a_column_of_labels_is_binned_like_scalars(skewed):
    y, pred = skewed
    assert metrics.balanced_mae(y[:, None], pred[:, None]) == metrics.balanced_mae(y, pred)


@pytest.mark.parametrize("shape", [(-1,), (-1, 2)])
def test_one_wild_label_gets_one_bin_and_does_not_collapse_the_others(skewed, shape):
    y, pred = (values.reshape(shape) for values in skewed)
    wild = y.copy()
    wild[0] = 1e6
    weights = metrics.balancing_weights(wild)
    assert weights[0] == weights.max() == pytest.approx(1 / 21, rel=0.2)
    others = np.average(metrics.absolute_errors(wild, pred)[1:], weights=weights[1:])
    assert others == pytest.approx(metrics.balanced_mae(y, pred), rel=0.02)


def test_a_rare_cluster_counts_in_the_balanced_error():
    y = np.r_[np.linspace(-3, 3, 4000), np.linspace(11.5, 12.5, 18)]
    errors = np.where(y > 10, 9.0, 0.0)
    assert metrics.balanced_mae(y, y - errors) == pytest.approx(mean_over_bins(y, errors))


def test_whole_numbers_are_grouped_by_their_own_counts():
    ages = np.repeat(np.arange(1, 91), np.repeat([150, 50, 10], 30))
    table = metrics.errors_by_shot(np.arange(1, 96), np.zeros(95), ages)
    assert table["rows"].tolist() == [95, 30, 30, 35]


def test_any_tensor_is_scored():
    import torch

    pred = torch.tensor([1.0, 4.0], dtype=torch.bfloat16, requires_grad=True)
    assert metrics.mae(torch.tensor([1, 2]), pred) == 1


def test_stated_bounds_are_obeyed():
    weights = metrics.balancing_weights([0, 1, 2, 1000, 2000], bounds=(0, 1000))
    np.testing.assert_allclose(weights, [1 / 6, 1 / 6, 1 / 6, 1 / 2, 0])


def test_constant_labels_weigh_alike():
    np.testing.assert_allclose(metrics.balancing_weights(np.full(4, 3.0)), 0.25)


def test_shot_groups_follow_the_training_counts():
    y_train = np.repeat([0.5, 1.5, 2.5, 3.5], [101, 100, 20, 19])
    groups = metrics.shot_groups([0.1, 1.1, 2.1, 4.0, -1, 9], y_train, bins=4, bounds=(0, 4))
    assert groups["group"].tolist() == ["many", "medium", "medium", "few", "few", "few"]


def test_errors_by_shot_agree_with_the_other_metrics(skewed):
    y, pred = skewed
    table = metrics.errors_by_shot(y, pred, y)
    few = (metrics.shot_groups(y, y)["group"] == "few").to_numpy()
    assert table.loc["all", "balanced_mae"] == pytest.approx(metrics.balanced_mae(y, pred))
    assert table.loc["few", "rmse"] == pytest.approx(metrics.rmse(y[few], pred[few]))
    assert table["rows"].iloc[1:].sum() == len(y)


def test_an_empty_group_is_reported_as_empty(skewed):
    y, pred = skewed
    many = metrics.errors_by_shot(y, pred, y, many=10**6).loc["many"]
    assert many["rows"] == 0
    assert many.drop("rows").isna().all()


@pytest.mark.parametrize("share", [0.05, 0.1])
def test_tail_takes_the_labels_farthest_from_the_mean(skewed, share):
    y, pred = skewed
    tail = np.argsort(-np.abs(y - y.mean()))[: int(share * len(y))]
    assert metrics.tail_mae(y, pred, share=share) == pytest.approx(np.abs(pred - y)[tail].mean())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.mae(np.ones(3), np.ones((3, 1))), "never broadcast"),
        (lambda: metrics.mae([], []), "at least one row"),
        (lambda: metrics.mae([1, 2], [1, np.nan]), "pred holds nan in row 1"),
        (lambda: metrics.mae(pd.Series([1, 2]), pd.Series([1, 2], [1, 0])), "different indexes"),
        (lambda: metrics.balanced_mae([1, 2], [1, 2], min_count=5), "lower min_count"),
        (lambda: metrics.balanced_mae([1, 2], [1, 2], bounds=(2, 1)), "low < high"),
        (lambda: metrics.delta1([0, 1], [1, 1]), "positive"),
        (lambda: metrics.error_slope([1, 1], [1, 2]), "constant"),
        (lambda: metrics.tail_mae([1, 2], [1, 2], share=5), "share"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_frames_match_by_column_name():
    y = pd.DataFrame({"a": [1.0, 2.0], "b": [10.0, 20.0]})
    assert metrics.mae(y, y[["b", "a"]]) == 0
