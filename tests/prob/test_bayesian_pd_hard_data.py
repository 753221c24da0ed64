"""Awkward data give `BayesianPD` a sensible answer or a precise refusal."""

import numpy as np
import pytest

import bpd_prob as bp

pytestmark = pytest.mark.filterwarnings("ignore:About .* are unlike")

RNG = np.random.default_rng(0)
Y = RNG.gamma(2.0, size=300)
X = RNG.normal(Y)[:, None]
TEST = np.array([[0.0], [2.0], [6.0]])

methods = pytest.mark.parametrize("method", ["gai", "bmc", "bni"])


@pytest.fixture(scope="module")
def expected():
    return np.stack(bp.BayesianPD().fit(X, Y).predict(TEST, return_std=True))


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (0, 1e9), (1e9, 1)])
def test_units_and_row_order_change_only_the_units(shift, scale):
    # Only zero is taken for a limit without being stated.
    first, second = (bp.BayesianPD(bounds=(low, None) if shift else None) for low in (0, shift))
    expected = first.fit(X, Y).predict(TEST, return_std=True)
    mean, std = second.fit(X[::-1], shift + scale * Y[::-1]).predict(TEST, return_std=True)
    np.testing.assert_allclose(np.stack([mean - shift, std]) / scale, expected, atol=1e-3)


def test_constant_and_duplicated_features_are_harmless(expected):
    def widened(x):
        return np.column_stack([x, x, np.ones(len(x))])

    np.testing.assert_allclose(
        bp.BayesianPD().fit(widened(X), Y).predict(widened(TEST)), expected[0], atol=0.1
    )


def test_one_wild_label_barely_moves_the_predictions(expected):
    with pytest.warns(UserWarning, match="got no weight"):
        model = bp.BayesianPD().fit(X, np.where(np.sort(Y)[-3] == Y, 100 * Y, Y))
    assert abs(model.predict(TEST)[1] - expected[0, 1]) < 0.1 * Y.std()
    assert "wild labels" in model.summary()


@methods
@pytest.mark.parametrize("features", [RNG.normal(size=(300, 3)), np.ones((300, 1))])
def test_without_signal_the_answer_is_the_target_prior(method, features):
    model = bp.BayesianPD(method).fit(features, Y)
    assert "no signal" in model.summary()
    mean, std = model.predict(10 * features[:3], return_std=True)
    balanced = model.fitted_.target.balanced
    assert balanced.mean > 1.2 * Y.mean()
    np.testing.assert_allclose([mean, std], [[balanced.mean] * 3, [balanced.std] * 3], rtol=0.01)
    np.testing.assert_allclose(
        model.predict_dist(features[:3], "train").mean(), Y.mean(), rtol=0.03
    )


@pytest.mark.parametrize("other", [RNG.uniform(0, 8, 300), np.full(300, 4.0)])
def test_a_label_dimension_without_signal_does_not_spoil_the_others(expected, other):
    model = bp.BayesianPD().fit(X, np.column_stack([Y, other]))
    assert model.has_signal_.tolist() == [True, False]
    np.testing.assert_allclose(
        model.predict(TEST), np.column_stack([expected[0], [4] * 3]), atol=0.25
    )


@methods
def test_exact_features_are_not_corrected(method):
    model = bp.BayesianPD(method).fit(Y[:, None], 3 * Y + 1)
    np.testing.assert_allclose(model.predict(TEST), 3 * TEST[:, 0] + 1, atol=0.02)


@methods
@pytest.mark.parametrize("value", [0.0, 7.0])
def test_constant_labels(method, value):
    np.testing.assert_allclose(
        bp.BayesianPD(method).fit(X, np.full(300, value)).predict(TEST), value, atol=1e-4
    )


@methods
def test_mostly_zero_labels(method):
    y = Y * (np.arange(300) % 10 >= 7)
    model = bp.BayesianPD(method, bounds=(0, None)).fit(X - Y[:, None] + y[:, None], y)
    assert model.predict_dist(TEST, "train").median()[0] < 0.01
    assert model.predict(TEST)[2] == pytest.approx(6, abs=1)


@methods
def test_five_rows_with_more_landmarks_than_points(method):
    model = bp.BayesianPD(method, kernel="rbf").fit(X[:5], Y[:5])
    assert np.isfinite(model.predict_dist(1e6 * TEST).to_frame()[["mean", "upper"]]).all(axis=None)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"method": "lds"}, Y, "method must be"),
        ({"method": "bni"}, np.tile(Y[:, None], 10), "limit is 4 dimensions"),
        ({"method": "bmc", "n_components": 3}, Y, "is for method='gai'"),
        ({"bounds": (0, 1)}, Y, "outside bounds"),
        ({"noise": [1, 2]}, Y, "one for each"),
        ({"target": "uniform"}, Y, "target must be"),
    ],
)
def test_bad_arguments_are_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        bp.BayesianPD(**options).fit(X, y)


def test_twenty_thousand_columns_are_solved_in_the_space_of_the_rows():
    rng = np.random.default_rng(0)
    y, wide = rng.normal(size=600), rng.normal(size=(600, 20_000))
    wide[:, :2000] += 0.15 * y[:, None]
    model = bp.BayesianPD(target="train").fit(wide[:200], y[:200])
    assert model.posterior_.draws["weights"].shape[-1] < 250
    frame, new = model.predict_dist(wide[200:]).to_frame(), y[200:]
    assert np.mean((frame["mean"] - new) ** 2) < 0.6
    assert np.mean((frame["lower"] < new) & (new < frame["upper"])) > 0.9 - 3 * 0.015


def test_a_fit_that_could_match_every_label_starts_near_its_noise():
    rng = np.random.default_rng(0)
    y, wide = rng.gamma(3.0, size=100), rng.normal(size=(100, 600))
    wide[:, :50] += 0.3 * y[:, None]
    fit = bp.BayesianPD().fit(wide, y).fitted_
    assert 0.1 < fit.init["noise"] / np.median(fit.posterior.draws["noise"]) < 10
