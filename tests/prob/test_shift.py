import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import LinearRegression

import bpd_prob as bp
from bpd_prob.shift.ratios import ShiftLikelihood, _propose


def measure(y, seed):
    return (y + np.random.default_rng(seed).normal(size=len(y)))[:, None]


@pytest.fixture(scope="module")
def model():
    y = np.random.default_rng(0).normal(5, 1.5, 1200)
    estimator = bp.DebiasedRegressor(LinearRegression(), inference="map", random_state=0)
    return estimator.fit(measure(y, 1), y)


@pytest.fixture(scope="module")
def shifted(model):
    y = np.random.default_rng(2).normal(6.5, 1.0, 800)
    X = measure(y, 3)
    return X, y, bp.estimate_shift(model, X)


def test_a_shift_is_recovered(model, shifted):
    X, y, shift = shifted
    plain = stats.wasserstein_distance(model.predict_dist(X, target="train").mean(), y)
    assert stats.wasserstein_distance(shift.prior.sample(20_000, 0), y) < 0.5 * plain
    assert shift.probability > 0.999
    low, high = shift.mean_interval(0.99)
    assert low < 6.5 < high < low + 0.5
    assert "mean label 6." in repr(shift)


@pytest.mark.filterwarnings("ignore:.*unlike all the training rows")
def test_a_shift_into_the_training_tail_is_not_overfitted():
    # Few training labels lie there, so the cost varies with them by about 0.07 and is averaged.
    costs, truth = [], bp.priors.GaussianMixture([1.0], [8.0], [1.0])
    for seed in range(0, 80, 10):
        seen, y = np.random.default_rng(seed).normal(5, 1.5, 1200), truth.sample(500, seed + 6)
        model, X = (
            bp.DebiasedRegressor(LinearRegression(), inference="map", random_state=0),
            measure(y, seed + 7),
        )
        model.fit(measure(seen, seed + 1), seen)
        shift = bp.estimate_shift(model, X)
        ours, ideal = (
            bp.metrics.nll(y, model.predict_dist(X, target)) for target in (shift, truth)
        )
        costs.append(ours - ideal)
        low, high = shift.mean_interval(0.99)
        assert low < 8.0 < high
    assert np.mean(costs) < 0.15


def test_the_band_holds_the_true_density(shifted):
    frame = shifted[2].to_frame(0.99)
    truth = (stats.norm(6.5).cdf(frame["right"]) - stats.norm(6.5).cdf(frame["left"])) / (
        frame["right"] - frame["left"]
    )
    assert frame["share"].sum() == pytest.approx(1)
    assert truth.between(frame["lower"] - 0.02, frame["upper"] + 0.02).mean() > 0.85


def test_it_serves_as_a_target_and_is_saved_with_the_model(model, shifted, tmp_path):
    X, y, shift = shifted
    before, after = (model.predict_dist(X, target=target) for target in ("train", shift))
    assert bp.metrics.nll(y, after) < bp.metrics.nll(y, before) - 0.1
    assert 0.86 < bp.metrics.coverage(y, after) < 0.94
    model.refit("map").set_params(target=shift).save(tmp_path / "model.bpd")
    np.testing.assert_array_equal(bp.load(tmp_path / "model.bpd").predict(X), after.mean())


@pytest.mark.parametrize("n", [1, 600])
def test_no_shift_gives_the_training_prior(model, n):
    y = np.random.default_rng(4).normal(5, 1.5, 600)
    X = measure(y, 5)
    shift = bp.estimate_shift(model, X[:n])
    before, after = (model.predict_dist(X, target=target) for target in ("train", shift))
    assert bp.metrics.nll(y, after) - bp.metrics.nll(y, before) < 0.02
    assert shift.probability < 0.7


def test_a_saved_model_estimates_the_same_shift_without_its_rows(model, shifted, tmp_path):
    X, _, shift = shifted
    model.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    assert loaded.fitted_.training is None
    np.testing.assert_allclose(bp.estimate_shift(loaded, X).shares, shift.shares)


@pytest.mark.parametrize("positive", [np.ones, lambda n: np.linspace(1, 3, n) + 1e-3])
def test_a_changed_share_of_zeros_is_recovered(positive):
    def population(n, zeros, seed):
        y = np.r_[np.zeros(int(n * zeros)), positive(n - int(n * zeros))]
        return measure(2 * y, seed), y

    model = bp.BayesianPD().fit(*population(1000, 0.8, 0))
    shift = bp.estimate_shift(model, population(1000, 0.4, 1)[0])
    zero = shift.to_frame(0.99).iloc[0]
    assert zero["atom"]
    assert zero["lower"] < 0.4 < zero["upper"] < zero["lower"] + 0.25
    assert np.exp(shift.prior.log_prob(0.0)) == pytest.approx(zero["share"], abs=1e-3)


def test_bags():
    X, y = bp.datasets.make_gamma_bags(600, sizes=30, random_state=0)
    model = bp.BLR(n_landmarks=20, random_state=0).fit(X[:300], y[:300])
    low = 300 + np.flatnonzero(y[300:] < 5.5)
    shift, truth = bp.estimate_shift(model, X[low]), y.to_numpy()[low]
    plain = stats.wasserstein_distance(model.predict(X[low]), truth)
    assert stats.wasserstein_distance(shift.prior.sample(20_000, 0), truth) < 0.5 * plain


def test_evidence_and_posterior_agree_with_quadrature():
    rng = np.random.default_rng(0)
    share = rng.beta(2, 1.5, 60)
    mixture = ShiftLikelihood(np.c_[1 - share, share], np.array([0.5, 0.5]), 60)
    theta = np.linspace(-8, 8, 4001)
    w = special.expit(theta)[:, None]
    density = np.prod(2 * ((1 - w) * (1 - share) + w * share), axis=1) * stats.norm.pdf(theta)
    draws, log_weights = _propose(mixture, np.array([[0.0], [1.0]]), rng)
    assert np.exp(log_weights).mean() == pytest.approx(np.trapezoid(density, theta), rel=0.03)
    mean = special.softmax(log_weights) @ draws[:, 1]
    assert mean == pytest.approx(np.average(theta, weights=density), abs=0.06)


def test_refusals():
    with pytest.raises(TypeError, match="wrap it in"):
        bp.estimate_shift(LinearRegression(), [[1.0]])
    X, y = bp.datasets.make_vote_shares(30, sizes=5, random_state=0)
    with pytest.raises(ValueError, match="scalar labels only"):
        bp.estimate_shift(bp.BLR(n_landmarks=5, random_state=0).fit(X, y), X)
