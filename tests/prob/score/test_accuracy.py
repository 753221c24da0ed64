import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import bpd_prob as bp


def test_training_target_is_the_conjugate_posterior(model):
    x, kept = np.linspace(2, 8, 7), 1.5**2 / (1.5**2 + 1)
    dist = model.predict_dist(x[:, None], target="train")
    np.testing.assert_allclose(dist.mean(), 5 + kept * (x - 5), atol=0.12)
    np.testing.assert_allclose(dist.std(), np.sqrt(kept), rtol=0.12)


def test_balanced_target_undoes_the_shrinkage(model, data):
    x = np.linspace(3, 7, 5)
    y = model.fitted_.target.resolve("balanced").quantile(np.linspace(0.0005, 0.9995, 1000))
    evidence = stats.norm.pdf(x[:, None], y)
    np.testing.assert_allclose(model.predict(x[:, None]), evidence @ y / evidence.sum(1), atol=0.25)
    assert model.correction_ == 1


@pytest.mark.parametrize("target", ["train", "balanced", bp.priors.Uniform(6, 8)], ids=str)
def test_intervals_cover_labels_drawn_from_the_target(model, data, measure, target):
    priors = {
        "train": model.train_prior_,
        "balanced": model.fitted_.target.resolve("balanced"),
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
        "balanced": model.fitted_.target.resolve("balanced").quantile(levels),
    }.items():
        found = model.predict_dist(new, target=target).quantile(levels).T
        np.testing.assert_allclose(found, np.tile(expected, (4, 1)), atol=0.02)
    assert "no signal" in model.summary()


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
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


def test_tradeoff_agrees_with_new_data(model, measure):
    y = np.random.default_rng(5).normal(5, 1.5, 5000)
    table = model.tradeoff_
    for target in ("train", "balanced"):
        errors = model.predict_dist(measure(y, 6), target=target).mean() - y
        assert table.loc[f"target={target!r}", "MAE"] == pytest.approx(np.abs(errors).mean(), 0.06)
    train, balanced = table.loc["target='train'"], table.loc["target='balanced'"]
    assert train["MAE"] < balanced["MAE"]
    assert train["balanced MAE"] > balanced["balanced MAE"]
    for text in ("balanced: flat", "mean bias", "Choose target='train' if", "wrapped learner ("):
        assert text in model.summary()


def test_a_category_with_many_levels_beats_its_group_means():
    rng = np.random.default_rng(0)
    code, x = rng.integers(150, size=2000), rng.normal(size=2000)
    X = pd.DataFrame({"school": [f"school {i % 150}" for i in code], "x": x})
    y = rng.normal(size=150)[code] + 0.3 * x + 0.2 * rng.normal(size=2000)
    means = pd.Series(y[:1500]).groupby(code[:1500]).mean()[code[1500:]].to_numpy()
    model = bp.DebiasedRegressor(target="train", random_state=0).fit(X[:1500], y[:1500])
    assert np.std(model.predict(X[1500:]) - y[1500:]) < 0.9 * np.std(means - y[1500:])
