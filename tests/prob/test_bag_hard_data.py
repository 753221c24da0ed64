"""The bag models on awkward data, and what their results must not depend on."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp

RNG = np.random.default_rng(0)
Y = RNG.normal(size=60)
SAMPLES = [RNG.normal([y, 0.0], 1.0, (RNG.integers(1, 40), 2)) for y in Y]
MODELS = {
    "exact": partial(bp.RBFNetwork, n_landmarks=None),
    "BLR": partial(bp.BLR, n_landmarks=12),
    "Shrinkage": partial(bp.Shrinkage, n_landmarks=12),
    "BagRegressor": partial(bp.BagRegressor, n_landmarks=12),
}


@pytest.fixture(params=MODELS)
def fit(request):
    return lambda X, y: MODELS[request.param](random_state=0).fit(X, y)


def mixed(x):
    kind = np.where(x[:, 0] > 0, "high", "low")
    return pd.DataFrame({"a": np.where(x[:, 1] > 1, np.nan, x[:, 0]), "kind": kind})


# Samples, and the least R² that counts as having learned from them.
LEARNABLE = {
    "bags of one": ([np.array([[y, np.sin(7 * y)]]) for y in Y], 0.9),
    "identical samples in a bag": ([np.full((5, 2), y) for y in Y], 0.9),
    "constant and duplicate features": ([np.c_[x, x, np.ones(len(x))] for x in SAMPLES], 0.7),
    "two distinct points": ([1.0 * (x[:, :1] > 0) for x in SAMPLES], 0.6),
    "categories and blanks": ([mixed(x) for x in SAMPLES], 0.6),
    "4,096 features": ([RNG.normal(y, 1.0, (2, 4096)) for y in Y], 0.9),
    "features in huge units": ([1e9 + 1e6 * x for x in SAMPLES], 0.7),
}


@pytest.mark.parametrize("name", LEARNABLE)
def test_awkward_features_are_learned_from(fit, name):
    samples, least = LEARNABLE[name]
    model = fit(samples[:45], Y[:45])
    assert model.score(samples[45:], Y[45:]) > least
    assert np.all(np.isfinite(model.predict_dist(samples[45:]).log_prob(Y[45:])))


def test_identical_bags_give_the_labels_mean_and_spread(fit):
    samples = [np.ones((3, 2))] * len(Y)
    dist = fit(samples, Y).predict_dist(samples[:1])
    assert dist.mean().item() == pytest.approx(Y.mean(), abs=0.05)
    # One standard deviation either side, were they normal; two standard errors of such a spread.
    assert np.ptp(dist.interval(0.683)) / 2 == pytest.approx(Y.std(), rel=2 / np.sqrt(2 * len(Y)))


def test_five_bags_give_honest_uncertainty(fit):
    dist = fit(SAMPLES[:5], Y[:5]).predict_dist(SAMPLES[5:])
    assert 0.02 < np.median(dist.std()) < 3
    assert np.all(np.abs(dist.mean()) < 5)


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_labels_are_predicted(fit, value):
    mean, std = fit(SAMPLES, np.full(len(Y), value)).predict(SAMPLES, return_std=True)
    np.testing.assert_allclose(mean, value, atol=1e-5)
    assert np.all(std < 1e-3)


def test_mostly_zero_labels_are_learned(fit):
    y = np.maximum(Y - np.quantile(Y, 0.7), 0.0)
    model = fit(SAMPLES, y)
    assert model.score(SAMPLES, y) > 0.5
    assert np.all(np.isfinite(model.predict_dist(SAMPLES).log_prob(y)))


def test_one_wild_label_moves_little(fit):
    wild = np.where(np.max(Y) == Y, 1e6, Y)
    with pytest.warns(bp.DataNotice, match="got no weight"):
        model = fit(SAMPLES, wild)
    moved = model.predict(SAMPLES) - fit(SAMPLES, Y).predict(SAMPLES)
    assert np.median(np.abs(moved)) < 0.1


def test_far_bags_get_finite_predictions(fit):
    far = [np.full((3, 2), 1e3), np.full((1, 2), -1e300)]
    with pytest.warns(bp.DataNotice, match="unlike all"):
        assert np.all(np.abs(fit(SAMPLES, Y).predict(far, return_std=True)) < 50)


def test_units_of_the_labels_change_only_the_units(fit):
    mean, std = fit(SAMPLES, Y).predict(SAMPLES, return_std=True)
    for shift, scale in [(0.0, 1e-9), (0.0, 1e9), (1e9, 1.0)]:
        found = fit(SAMPLES, shift + scale * Y).predict(SAMPLES, return_std=True)
        np.testing.assert_allclose((found[0] - shift) / scale, mean, atol=1e-4)
        np.testing.assert_allclose(found[1] / scale, std, atol=1e-4)


def test_order_of_rows_and_bags_does_not_matter(fit):
    shuffled = fit([x[::-1] for x in SAMPLES[::-1]], Y[::-1])
    np.testing.assert_allclose(
        shuffled.predict(SAMPLES), fit(SAMPLES, Y).predict(SAMPLES), atol=1e-6
    )


def test_rescaling_survey_weights_changes_nothing(fit):
    weights = [np.exp(np.sin(np.arange(len(x)))) for x in SAMPLES]
    bags, rescaled = (bp.Bags(SAMPLES, weights=[c * w for w in weights]) for c in (1.0, 1e7))
    expected = fit(bags, Y).predict(bags, return_std=True)
    np.testing.assert_allclose(
        fit(rescaled, Y).predict(rescaled, return_std=True), expected, atol=1e-6
    )


def test_a_weighted_bag_is_as_certain_as_its_effective_size():
    model, x = MODELS["Shrinkage"](random_state=0).fit(SAMPLES, Y), RNG.normal(size=(30, 2))
    weighted = bp.Bags([x], weights=[np.r_[np.ones(4), np.full(26, 1e-12)]])
    expected = model.predict([x[:4]], return_std=True)
    np.testing.assert_allclose(model.predict(weighted, return_std=True), expected, atol=1e-8)


def test_two_bags_are_refused(fit):
    with pytest.raises(ValueError, match=r"at least [35] bags"):
        fit(SAMPLES[:2], Y[:2])
