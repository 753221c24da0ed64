"""Rows that come in order of time or by site."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor

import bpd_prob as bp
from bpd_prob.estimators.score.distance import _run_means
from bpd_prob.estimators.serial import stretches

pytestmark = pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")


def sites(seed, count=160, size=8):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(count), size)
    X = rng.normal(size=(count, 3))[site] + 0.05 * rng.normal(size=(len(site), 3))
    return X, X[:, 0] + rng.normal(size=count)[site] + 0.3 * rng.normal(size=len(site)), site


def series(seed, n=3000):
    """Slow features, and a slow error that a learner can recognise by them."""
    rng = np.random.default_rng(seed)
    slow = signal.lfilter([0.3], [1, -0.95], rng.normal(size=(n, 6)), axis=0)
    return slow[:, :5], slow[:, 0] + slow[:, 5] + 0.2 * rng.normal(size=n), np.arange(n)


def model(**options):
    return bp.DebiasedRegressor(target="train", random_state=0, **options)


def as_bags(X):
    return bp.Bags(list(X[:, None] + 0.1 * np.random.default_rng(0).normal(size=(len(X), 6, 3))))


@pytest.mark.parametrize("kind", ["series", "sites", "stated sites", "wrapped", "bags", "censored"])
def test_new_rows_and_rows_from_among_the_training_rows_each_get_their_own_width(kind):
    found = []
    for seed in range(3):
        X, y, place = (series if kind == "series" else sites)(seed)
        new = place > np.median(place)
        same = ~new & (np.random.default_rng(seed).random(len(y)) < 0.15)
        at = np.flatnonzero(~new & ~same)
        fit = model(estimator=KNeighborsRegressor(3) if kind == "wrapped" else None)
        if kind == "bags":
            X, fit = as_bags(X), bp.BagRegressor(random_state=0)
        seen = (
            bp.Censored(np.minimum(y, 1), np.where(y > 1, np.inf, y)) if kind == "censored" else y
        )
        fit.fit(X[at], seen[at], groups=place[at] if kind == "stated sites" else None)
        assert ("dependence" in fit.summary()["Data"]) == (kind != "stated sites")
        dist = fit.predict_dist(X)
        inside, width = bp.metrics.coverage(y, dist, average=False), dist.std()
        found.append(
            [inside[new].mean(), inside[same].mean(), width[new].mean() / width[same].mean()]
        )
    on_new, on_same, ratio = np.mean(found, axis=0)
    # Random folds alone cover about half of the new rows. The standard error is about 0.025.
    assert on_new > 0.8
    assert 0.86 < on_same < 0.99
    assert ratio > 1.05


@pytest.mark.parametrize("stated", [True, False])
def test_a_few_sites_are_worth_a_few_labels_to_the_prior(stated):
    covered, counts = [], []
    for seed in range(24):
        X, y, site = sites(seed, count=10, size=12)
        fit = model(estimator=Ridge()).fit(X, y, groups=site if stated else None)
        X, y, _ = sites(100 + seed, count=200, size=1)
        covered.append(bp.metrics.coverage(y, fit.predict_dist(X)))
        counts.append(fit.fitted_.target.resolve("train").count)
    assert np.median(counts) < 30
    assert np.mean(covered) > 0.9 - 3 * np.std(covered) / np.sqrt(len(covered))


def test_a_rating_that_occurs_once_in_large_groups_stays_possible():
    X, y, site = sites(0, count=12, size=100)
    y = np.clip(np.round(y + 3), 1, 4)
    y[np.argmax(X[:, 0])] = 5
    prior = model(estimator=Ridge()).fit(X, y, groups=site).fitted_.target.resolve("train")
    assert 1 - prior.cdf(4.5) > 0.5 / len(y)


def test_stretches_end_between_sites():
    site = np.repeat(np.arange(20), np.random.default_rng(0).integers(3, 8, 20))
    y = np.random.default_rng(1).permutation(20)[site] + 1e-3 * np.arange(len(site))
    found = stretches(y)
    assert found.max() + 1 == int(np.sqrt(len(y)))
    # A fifth of evenly spaced ends would.
    assert np.mean(np.diff(site)[np.diff(found) > 0]) > 0.8


@pytest.mark.parametrize("order", ["as drawn", "by label", "by feature"])
def test_sorting_independent_rows_is_no_dependence(order):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = np.sin(3 * X[:, 0]) + X[:, 0] + 0.3 * rng.normal(size=600)
    at = np.argsort({"as drawn": rng.random(600), "by label": y, "by feature": X[:, 0]}[order])
    fit = model(estimator=KNeighborsRegressor()).fit(X[at], y[at])
    assert "dependence" not in fit.summary()["Data"]
    expected = model(estimator=KNeighborsRegressor()).fit(X, y).predict(X[:20])
    np.testing.assert_allclose(fit.predict(X[:20]), expected, atol=1e-6)


@pytest.mark.parametrize("form", ["weights", "repeats", "sorted"])
def test_a_table_of_counts_is_no_dependence(form):
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(200, 3)).round(), rng.integers(1, 5, 200)
    y, at = np.round(X[:, 0] + rng.normal(size=200)), np.repeat(np.arange(200), counts)
    at = {"weights": np.arange(200), "repeats": at, "sorted": at[np.lexsort([y[at], *X[at].T])]}[
        form
    ]
    fit = model(estimator=Ridge()).fit(X[at], y[at], counts if form == "weights" else None)
    assert "dependence" not in fit.summary()["Data"]


def test_sites_that_are_sorted_by_a_yes_no_label_count_as_sorted():
    X, y, _ = sites(0, count=40)
    at = np.argsort(y > 0, kind="stable")
    assert "dependence" not in model(estimator=Ridge()).fit(X[at], y[at] > 0).summary()["Data"]


def test_a_few_large_sites_are_found_among_idle_columns():
    X, y, _ = sites(0, count=12, size=100)
    X = np.c_[X, np.random.default_rng(1).normal(size=(len(y), 20))]
    assert "dependence" in model(estimator=Ridge()).fit(X, y).summary()["Data"]


def test_errors_that_no_learner_can_recall_cost_no_skill():
    """Regions differ in their labels, and only a little in their features."""
    rng, region = np.random.default_rng(0), np.arange(400) // 50
    X = rng.normal(size=(400, 2)) + 0.6 * rng.normal(size=(8, 2))[region]
    y = 0.5 * X[:, 0] + 0.6 * rng.normal(size=8)[region] + rng.normal(size=400)
    fit = model(estimator=Ridge()).fit(X, y)
    assert "dependence" not in fit.summary()["Data"]
    assert fit.correction_ == 1


def test_the_errors_that_are_reported_are_those_of_new_sites():
    X, y, site = sites(0, count=300)
    old, fit = site < 150, model(estimator=KNeighborsRegressor(3))
    real = bp.metrics.mae(y[~old], fit.fit(X[old], y[old]).predict(X[~old]))
    assert fit.tradeoff_.loc["target='train'", "MAE"] == pytest.approx(real, rel=0.2)
    held = bp.analysis.cross_predict(fit, X[old], y[old], cv=3)
    assert "stretches" in held.split
    assert held.value("mae") == pytest.approx(real, rel=0.2)
    shuffled = KFold(3, shuffle=True, random_state=0)
    flattered = bp.analysis.cross_predict(fit, X[old], y[old], cv=shuffled)
    assert "flattered" in flattered.split
    assert flattered.value("mae") < 0.7 * real


def test_a_stated_splitter_costs_the_default_learners_no_rows():
    X, y, _ = series(0)
    y = y + 2 * np.sin(2 * X[:, 1])
    errors = [
        bp.metrics.mae(y[1500:], model(cv=cv).fit(X[:1500], y[:1500]).predict(X[1500:]))
        for cv in (None, TimeSeriesSplit())
    ]
    assert errors[1] < 1.03 * errors[0]


def test_a_saved_model_keeps_its_widths(tmp_path):
    X, y, _ = sites(0, count=60)
    X = pd.DataFrame(X, columns=list("abc"))
    fit = model(estimator=Ridge()).fit(X, y)
    fit.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    pd.testing.assert_frame_equal(
        *(each.predict_dist(X + 0.1).to_frame() for each in (fit, loaded))
    )


def test_an_anchor_is_a_mean_of_three_rows_or_more_and_keeps_to_a_large_group():
    groups = np.repeat(np.arange(6), [4, 7, 1, 1, 3, 2])
    shares = _run_means(np.eye(len(groups)), groups, 3)
    np.testing.assert_allclose(shares.sum(axis=0) > 0, True)
    assert shares.max() <= 1 / 3 + 1e-6
    assert [set(groups[row > 0]) for row in shares[:3]] == [{0}, {1}, {1}]
