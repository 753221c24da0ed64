"""Heavy tails, typos, extrapolation and mostly one value, in the two recommended estimators."""

import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV

import bpd_prob as bp

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike all the training:bpd_prob.DataNotice")


def line(**options):
    return bp.DebiasedRegressor(LinearRegression(), random_state=0, **options)


def trend(slope=0.5, start=100.0, noise=3.0, whole=False):
    t = np.arange(600.0)[:, None]
    y = start + slope * t[:, 0] + noise * np.random.default_rng(0).normal(size=600)
    return t, y.round() if whole else y


@pytest.mark.parametrize(("side", "share"), [(1, 1.0), (-1, 1.0), (1, 0.3)])
@pytest.mark.parametrize("as_bags", [False, True], ids=["table", "bags"])
def test_far_quantiles_keep_their_promise_and_means_are_right(side, share, as_bags):
    law, ratios, chances = stats.genpareto(0.4), [], np.array([1e-2, 1e-3, 1e-4])
    for rng in np.random.default_rng(0).spawn(5):
        x = rng.normal(size=(700, 1))
        scale = np.exp(x[:, 0] / 2)
        y = side * scale * law.rvs(700, random_state=rng) * (rng.random(700) < share) + 0.0
        model, X = line(target="train"), x
        if as_bags:
            model = bp.BagRegressor(embedding="additive", nonlinear=False, random_state=0)
            X = list(x[:, None] + rng.normal(size=(700, 10, 1)))
        dist = model.fit(X[:600], y[:600]).predict_dist(X[600:])
        limits = side * dist.quantile(1 - chances if side > 0 else chances) / scale[600:]
        mean = side * dist.mean().mean() / (share * law.mean() * scale[600:].mean())
        ratios.append([*(share * law.sf(limits).mean(axis=1) / chances), mean])
    # Single fits scatter widely, and most of them a little below one.
    *exceeded, mean = np.mean(ratios, axis=0)
    assert np.all((np.array([0.6, 0.3, 0.1]) < exceeded) & (exceeded < np.array([1.5, 2.0, 3.0])))
    assert mean == pytest.approx(1, abs=0.05 + 3 * stats.sem(ratios)[-1])


def test_a_heavy_tail_that_the_features_foretell_keeps_its_precision():
    rng = np.random.default_rng(0)
    x = rng.pareto(2.0, (800, 1))
    dist = line(target="train").fit(x, x[:, 0] + 0.1 * rng.normal(size=800)).predict_dist([[12.0]])
    assert dist.mean()[0] == pytest.approx(12, abs=0.1)
    assert dist.std()[0] < 0.2


@pytest.mark.parametrize("model", [line(), bp.BayesianPD()], ids=["wrapped", "linear"])
def test_a_typo_is_left_out_without_a_second_fit(model):
    x = np.random.default_rng(0).normal(size=(301, 2))
    y = np.r_[x[:300, 0] + x[:300, 1] / 2, 900.0]
    spy = patch.object(type(model), "_prepare", autospec=True, side_effect=type(model)._prepare)
    with spy as prepare, pytest.warns(bp.DataNotice, match="900"):
        model.fit(x[:, :1], y)
    assert prepare.call_count == 1
    assert model.labels_.high < 10


@pytest.mark.parametrize("voucher", ["bounds", "features", "another"])
def test_a_far_label_that_something_vouches_for_is_kept(voucher):
    rng = np.random.default_rng(0)
    y = np.r_[900.0, 800.0 * (voucher == "another"), rng.normal(size=300)]
    x = rng.normal(size=302) + (y if voucher == "features" else np.clip(y, -1, 1))
    model = line(bounds=(None, 1000) if voucher == "bounds" else None).fit(x[:, None], y)
    assert model.labels_.high == 900
    assert 1 - model.train_prior_.cdf(300) > 0.5 / 302


def test_a_blank_feature_does_not_vouch_for_a_far_label():
    rng = np.random.default_rng(0)
    y = np.r_[900.0, rng.normal(size=300)]
    year = np.r_[np.nan, 2000 - y[1:] + rng.normal(size=300)]
    with pytest.warns(bp.DataNotice, match="far beyond all the others"):
        model = bp.BayesianPD().fit(year[:, None], y)
    assert model.labels_.high < 10


@pytest.mark.parametrize("target", ["train", "balanced"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"slope": -0.5, "start": 900.0},
        {"noise": 20.0},
        {"slope": 0.1, "noise": 1.0, "whole": True},
    ],
    ids=["rising", "falling", "noisy", "whole"],
)
def test_a_trend_is_followed_with_intervals_that_widen(target, options):
    t, y = trend(**options)
    dist = line(target=target).fit(t[:500], y[:500]).predict_dist(t[500:])
    assert bp.metrics.rmse(y[500:], dist.mean()) < 1.3 * options.get("noise", 3.0)
    assert bp.metrics.coverage(y[500:], dist) > 0.85
    assert dist.std()[-1] > 1.1 * dist.std()[0]
    assert np.all(dist.median() % 1 == 0) == options.get("whole", False)


def test_an_extrapolated_predictive_is_one_distribution_whatever_is_predicted_beside_it():
    t, y = trend()
    model, grid = line().fit(t[:500], y[:500]), np.arange(300, 420, 0.05)
    dist = pickle.loads(pickle.dumps(model.predict_dist(np.full((len(grid), 1), 506.0))))
    mass = 0.05 * np.exp(dist.log_prob(grid))
    assert mass.sum() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(dist.cdf(grid), np.cumsum(mass), atol=0.01)
    assert dist.mean()[0] == pytest.approx(mass @ grid / mass.sum(), abs=0.05)
    alone, beside = (model.predict_dist(rows) for rows in ([[250.0]], [[250.0], [900.0]]))
    pd.testing.assert_frame_equal(alone.to_frame(), beside.to_frame()[:1], rtol=1e-5)
    assert beside.log_prob(1e4)[0] == pytest.approx(alone.log_prob(1e4)[0])


def test_a_trend_stops_at_bounds_at_a_cap_at_zero_and_at_a_stated_target():
    t, y = trend()
    model = line(target="train").fit(t[:500], y[:500])
    assert model.predict_dist(t[-1:], bp.priors.Uniform(0, 360)).quantile(0.99) <= 360
    assert 360 < model.set_params(bounds=(None, 380)).predict_dist(t[-1:]).quantile(0.99) <= 380
    assert line().fit(t[:500], y[:500].clip(max=330)).predict_dist(t[-1:]).median() == 330
    falling = np.abs(trend(-0.5, 250.0)[1][:500])
    assert 0 <= line().fit(t[:500], falling).predict_dist(t[-1:]).quantile(0.01) < 5


def test_the_default_learners_follow_a_plane_into_a_corner_that_they_never_saw():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(1200, 2))
    y, seen = 20 + x.sum(axis=1) + 0.02 * rng.normal(size=1200), x.sum(axis=1) < 1.4
    model = bp.DebiasedRegressor(random_state=0).fit(x[seen], y[seen])
    assert model.predict([[0.9, 0.9]])[0] > y[seen].max() + 0.1


@pytest.mark.parametrize("kind", ["default", "wrapped", "counts", "bags"])
def test_the_chance_of_the_commonest_value_is_learned_apart_from_the_amount(kind):
    # Claims are rarer where they are larger, so their mean says nothing of their chance.
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2500, 1))
    chance = special.expit(1.5 * x[:, 0] - 1.5)
    y = (rng.random(2500) < chance) * rng.gamma(2.0, size=2500) / chance
    y, model = np.ceil(y) if kind == "counts" else y, line(target="train")
    if kind == "default":
        model = bp.DebiasedRegressor(target="train", random_state=0)
    if kind == "bags":
        model = bp.BagRegressor(embedding="additive", nonlinear=False, random_state=0)
        x = list(x[:, None] + 0.1 * rng.normal(size=(2500, 4, 1)))
    found = 1 - model.fit(x[:2000], y[:2000]).predict_dist(x[2000:]).mass(0)
    assert np.abs(found - chance[2000:]).mean() < 0.3 * np.abs(chance - chance.mean()).mean()
    assert "commonest value" in model.summary()


def test_a_learner_that_needs_positive_labels_gets_only_such_for_its_hurdle():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = 1 + (x[:, 0] + rng.normal(size=400) > 1) * rng.gamma(2.0, size=400)
    logged = TransformedTargetRegressor(LinearRegression(), func=np.log, inverse_func=np.exp)
    low, high = (
        bp.DebiasedRegressor(logged, target="train").fit(x, y).predict_dist([[-1], [2]]).mass(1)
    )
    assert low > 0.9 > 0.4 > high


def test_a_doubtful_signal_counts_in_part():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 12, 1))
    found = [line().fit(own, own[:, 0] + rng.normal(size=12)).correction_ for own in x]
    assert {0.0, 1.0} < set(found)


def test_score_is_under_the_models_own_target_so_a_search_keeps_the_debiasing():
    rng = np.random.default_rng(0)
    y = rng.normal(size=3000)
    X = (y + rng.normal(size=3000))[:, None]
    # Too little noise undoes none of the shrinkage, which is what plain R² likes best.
    search = GridSearchCV(bp.BayesianPD(inference="map"), {"noise": [0.05, 1.0]}, cv=2).fit(X, y)
    assert search.best_params_ == {"noise": 1.0}
    model = line(bounds=(-4.5, 4.5)).fit(X, y)
    even = rng.uniform(-2.5, 2.5, 3000)
    flat = model.set_params(target=bp.priors.Uniform(-2.5, 2.5))
    expected = (
        1
        - np.mean((flat.predict((even + rng.normal(size=3000))[:, None]) - even) ** 2) / even.var()
    )
    assert flat.score(X, y) == pytest.approx(expected, abs=0.04)
    plain = model.set_params(target="train")
    assert plain.score(X, y) == pytest.approx(1 - np.mean((plain.predict(X) - y) ** 2) / y.var())


def test_a_predictive_names_its_target():
    t, y = trend()
    model, stated = line().fit(t, y), bp.priors.Uniform(0, 500)
    assert [model.predict_dist(t[:2], each).target for each in (None, "train", stated)] == [
        "balanced",
        "train",
        repr(stated),
    ]
    assert "balanced" in repr(model.predict_dist(t[:2]))
    assert model.predict_dist(t[:2]).to_frame().attrs["target"] == "balanced"


@pytest.mark.parametrize(
    "model", [bp.BayesianPD(), bp.DebiasedRegressor(cv="prefit")], ids=["linear", "prefit"]
)
def test_a_module_follows_bounds_that_are_set_after_the_fit(model):
    import torch

    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1))
    model.fit(x, 2 * x[:, 0] + rng.normal(size=300)).set_params(bounds=(-3, 3))
    found = model.to_module()(torch.tensor([[2.5]]))["mean"].item()
    assert found == pytest.approx(model.predict([[2.5]])[0], abs=0.02)
    assert found < 3


def test_starting_from_some_rows_finds_the_mode_for_all(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 1))
    model = line().fit(x, np.exp(x[:, 0] / 2) * rng.pareto(3.0, 5000))
    started = model.program.quadratic(model.problem_.data)
    monkeypatch.setattr("bpd_models.programs.score._BLOCK_ROWS", 5000)
    plain = model.program.quadratic(model.problem_.data)
    gap = started.mode["coefficients"] - plain.mode["coefficients"]
    assert gap @ plain.precision @ gap < 1e-3
    assert started.iterations < plain.iterations
