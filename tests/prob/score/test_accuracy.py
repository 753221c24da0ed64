import numpy as np
import pytest
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import bpd_prob as bp
from bpd_prob.estimators.score.choice import expected_best
from bpd_prob.estimators.score.guard import fit_guard


def test_training_target_is_the_conjugate_posterior(model):
    x, kept = np.linspace(2, 8, 7), 1.5**2 / (1.5**2 + 1)
    dist = model.predict_dist(x[:, None], target="train")
    np.testing.assert_allclose(dist.mean(), 5 + kept * (x - 5), atol=0.12)
    np.testing.assert_allclose(dist.std(), np.sqrt(kept), rtol=0.12)


def test_balanced_target_undoes_the_shrinkage(model, data):
    x = np.linspace(3, 7, 5)
    truth = stats.truncnorm(data[1].min() - x, data[1].max() - x, loc=x)
    np.testing.assert_allclose(model.predict(x[:, None]), truth.mean(), atol=0.25)
    assert model.reweighting_ + model.correction_ >= 0.6


@pytest.mark.parametrize("target", ["train", "balanced", bp.priors.Uniform(6, 8)], ids=str)
def test_intervals_cover_labels_drawn_from_the_target(model, data, measure, target):
    priors = {
        "train": model.train_prior_,
        "balanced": bp.priors.Uniform(*np.sort(data[1])[[0, -1]]),
    }
    y = (priors[target] if isinstance(target, str) else target).sample(3000, 2)
    assert 0.86 < bp.metrics.coverage(y, model.predict_dist(measure(y, 3), target=target)) < 0.94


def test_intervals_widen_where_the_learner_errs():
    def make(n, seed):
        rng = np.random.default_rng(seed)
        y, rough = rng.normal(size=n), rng.random(n) < 0.5
        return np.c_[y + np.where(rough, 0.6, 0.2) * rng.normal(size=n), rough], y

    model = bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0)
    X, y = make(3000, 1)
    covered = bp.metrics.coverage(y, model.fit(*make(1500, 0)).predict_dist(X), average=False)
    for rough in (0, 1):
        assert 0.86 < covered[X[:, 1] == rough].mean() < 0.94


@pytest.mark.parametrize("learner", [DummyRegressor(), KNeighborsRegressor()], ids=repr)
def test_pure_noise_gives_the_target_prior(learner):
    rng = np.random.default_rng(0)
    X, y, levels = rng.normal(size=(300, 3)), rng.exponential(size=300), np.array([0.1, 0.5, 0.9])
    model = bp.DebiasedRegressor(learner, random_state=0).fit(X, y)
    new = rng.normal(size=(4, 3))
    for target, expected in {
        "train": model.train_prior_.quantile(levels),
        "balanced": y.min() + np.ptp(y) * levels,
    }.items():
        found = model.predict_dist(new, target=target).quantile(levels).T
        np.testing.assert_allclose(found, np.tile(expected, (4, 1)), atol=0.02)
    assert "no signal" in model.summary()


@pytest.mark.parametrize("n", [400, 3000])
def test_a_freak_value_of_a_weak_feature_is_not_magnified(n):
    rng = np.random.default_rng(0)
    y = rng.gamma(3.0, size=n)
    X = (np.sqrt(20 / n) * y + rng.normal(size=n))[:, None]
    model = bp.DebiasedRegressor(LinearRegression(), random_state=0).fit(X, y)
    assert "no signal" not in model.summary()
    for target in ("train", "balanced"):
        dist = model.predict_dist(np.array([[-8.0], [8.0]]), target)
        assert np.all(np.abs(dist.mean() - y.mean()) < 3 * np.ptp(y))
        assert np.all(dist.std() < 2 * np.ptp(y))


def test_one_wild_label_moves_little(model, data):
    X, y = data[0][:400], data[1][:400]
    clean, typo = (
        bp.DebiasedRegressor(LinearRegression(), random_state=0).fit(X, labels)
        for labels in (y, np.r_[100 * y[0], y[1:]])
    )
    assert np.median(np.abs(clean.predict(X[:100]) - typo.predict(X[:100]))) < 0.1 * y.std()
    assert "isolated labels" in typo.summary()


def test_guard_falls_back_on_the_learner_when_correcting_harms(model):
    rows = model.fitted_.training.rows
    centre = {name: draws.mean(axis=(0, 1)) for name, draws in model.posterior_.draws.items()}
    predictor, estimate = (
        model.fitted_.predictor(bp.priors.Uniform(-1, 11)),
        model.fitted_.stage.estimate(rows["score"]),
    )
    # With these labels the learner is exact, so any correction is harm.
    exact, weights = rows | {"y": estimate}, np.full(len(estimate), 1 / len(estimate))
    guard = fit_guard(
        lambda each: predictor(centre, each), model.fitted_.stage, exact, weights, weights
    )
    median = predictor(centre, guard(rows)).quantile(np.full(len(estimate), 0.5))
    assert guard.strength == 0
    inner = np.abs(estimate) < 3
    np.testing.assert_allclose(median[inner], estimate[inner], atol=0.01)


def test_a_clear_winner_is_chosen_and_a_tie_is_blended():
    errors = np.abs(np.random.default_rng(0).normal(size=500))
    settings, weights = np.array([0.0, 1.0]), np.full(500, 1 / 500)
    assert expected_best(settings, np.stack([errors, 0.8 * errors]), weights) == 1
    assert expected_best(settings, np.stack([errors, errors[::-1]]), weights) == 0.5


def test_tradeoff_agrees_with_new_data(model, measure):
    y = np.random.default_rng(5).normal(5, 1.5, 5000)
    table = model.tradeoff_
    for target in ("train", "balanced"):
        errors = model.predict_dist(measure(y, 6), target=target).mean() - y
        assert table.loc[f"target={target!r}", "MAE"] == pytest.approx(np.abs(errors).mean(), 0.06)
    train, balanced = table.loc["target='train'"], table.loc["target='balanced'"]
    assert train["MAE"] < balanced["MAE"]
    assert train["balanced MAE"] > balanced["balanced MAE"]
    for text in ("balanced: flat", "mean bias", "Choose target='train' if", "correction ("):
        assert text in model.summary()


def test_many_rows_are_interpolated_within_the_tolerance(model):
    X = np.random.default_rng(0).standard_t(2, (20_000, 1)) + 5
    at = np.r_[np.arange(200), X.argmin(), X.argmax()]
    dist, exact = model.predict_dist(X), model.predict_dist(X[at])
    columns = ["mean", "std", "median", "lower", "upper"]
    found = dist.to_frame()[columns].to_numpy()[at]
    np.testing.assert_allclose(found, exact.to_frame()[columns], atol=dist.tolerance)
    np.testing.assert_allclose(dist.cdf(5.0)[at], exact.cdf(5.0), atol=2e-3)
