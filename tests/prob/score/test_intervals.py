"""Coverage of 90% intervals and bands where the truth is known."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import bpd_prob as bp

quiet = pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")


def bags_around(centres, sizes, rng):
    sizes = np.broadcast_to(sizes, len(centres))
    return bp.Bags([c + rng.laplace(size=(n, 2)) for c, n in zip(centres, sizes, strict=True)])


def assert_covers(shares):
    """Within three standard errors of the band of 85 to 95%, over several training sets."""
    error = np.std(shares, ddof=1) / np.sqrt(len(shares))
    assert abs(np.mean(shares) - 0.9) < max(0.05, 3 * error)


@quiet
@pytest.mark.parametrize(("part", "n"), [("tables", 12), ("bags", 12)])
def test_the_calibration_grid_at_a_small_size(part, n, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    calibration = importlib.import_module("calibration")
    runs = pd.DataFrame(
        [calibration.one_run(part, kind, n, seed) for kind in calibration.KINDS for seed in (0, 1)]
    )
    for _, shares in runs.items():
        assert_covers(shares)


@pytest.mark.parametrize("repeat", ["twice", "bootstrap", "entities", "stated groups"])
def test_repeated_rows_do_not_flatter_a_learner_that_remembers_them(repeat):
    shares = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-2, 2, (600, 2))
        y = x[:, 0] + rng.gumbel(0, 0.5, 600)
        at = {"twice": np.tile(np.arange(150), 2), "bootstrap": rng.integers(150, size=150)}
        at = at.get(repeat, np.repeat(np.arange(150), 5))
        rows = x[at] + 0.01 * rng.normal(size=(len(at), 2)) * (len(at) > 300)
        groups = at if repeat == "stated groups" else None
        labels = y[at] + 0.01 * rng.normal(size=len(at)) * (groups is not None)
        model = bp.DebiasedRegressor(KNeighborsRegressor(1), target="train", random_state=0)
        dist = model.fit(rows, labels, groups=groups).predict_dist(x[150:])
        shares.append(bp.metrics.coverage(y[150:], dist))
    assert_covers(shares)


def test_every_bag_twice_is_the_same_fit():
    rng = np.random.default_rng(0)
    y = rng.normal(size=40)
    X, at, model = (
        bags_around(y, 8, rng),
        np.tile(np.arange(40), 2),
        bp.BagRegressor(random_state=0),
    )
    once = model.fit(X, y).predict(X, return_std=True)
    np.testing.assert_allclose(model.fit(X[at], y[at]).predict(X, return_std=True), once, atol=1e-6)
    assert "copies" in model.summary()
    assert len(model.problem_.data["y"]) == 80


def test_bags_of_one_entity_are_held_out_together():
    rng = np.random.default_rng(1)
    traits, y = rng.normal(size=(500, 2)), rng.normal(size=500)
    y, at = y + traits[:, 0], np.repeat(np.arange(100), 3)
    model = bp.BagRegressor(random_state=0).fit(bags_around(5 * traits[at], 60, rng), y[at])
    assert "entities" in model.summary()
    dist = model.predict_dist(bags_around(5 * traits[100:], 60, rng))
    # Three standard errors of 100 training and 400 test entities.
    assert bp.metrics.coverage(y[100:], dist) == pytest.approx(0.9, abs=0.1)


@quiet
def test_ten_rows_correct_a_frozen_model():
    shares = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        truth = rng.logistic(size=210)
        guesses = 3 + 0.5 * (truth + rng.normal(0, 0.6, 210))
        model = bp.DebiasedRegressor(cv="prefit", target="train", random_state=0)
        dist = model.fit(guesses[:10], truth[:10]).predict_dist(guesses[10:])
        shares.append(bp.metrics.coverage(truth[10:], dist))
    assert_covers(shares)


@quiet
def test_a_correction_on_a_narrow_cohort_extends_beyond_it():
    rng = np.random.default_rng(2)
    cohort, others = rng.uniform(4, 6, 400), rng.uniform(7, 9, 500)
    identity = FrozenEstimator(LinearRegression().fit([[0.0], [1.0]], [0.0, 1.0]))
    model = bp.DebiasedRegressor(identity, bounds=(0, 12), random_state=0)
    model.fit(rng.normal(cohort, 0.4)[:, None], cohort)
    dist = model.predict_dist(rng.normal(others, 0.4)[:, None])
    assert np.sqrt(np.mean((dist.mean() - others) ** 2)) < 0.4 * 1.25
    assert bp.metrics.coverage(others, dist) > 0.82


def test_a_label_that_is_the_mean_of_its_bag():
    rng = np.random.default_rng(3)
    X = bags_around(rng.uniform(-2, 2, 600), rng.integers(3, 30, 600), rng)
    y = np.array([X[i][1].mean() for i in range(600)])
    dist = (
        bp.BagRegressor(nonlinear=False, random_state=0).fit(X[:200], y[:200]).predict_dist(X[200:])
    )
    assert bp.metrics.coverage(y[200:], dist) == pytest.approx(0.9, abs=0.08)
    assert np.median(dist.std()) < 0.02


@pytest.mark.parametrize("noise", [1e-3, 1e-5])
def test_a_nearly_exact_learner_keeps_its_precision(noise):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(800, 2))
    y = X[:, 0] + noise * rng.normal(size=800)
    model = bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0)
    dist = model.fit(X[:300], y[:300]).predict_dist(X[300:])
    assert np.median(dist.std()) == pytest.approx(noise, rel=0.25)
    assert np.median(np.abs(dist.mean() - y[300:])) < noise


def test_bags_that_are_smaller_than_any_in_training_are_covered_and_flagged():
    rng = np.random.default_rng(4)
    y = rng.normal(size=600)
    model = bp.BagRegressor(random_state=0).fit(bags_around(y[:150], 100, rng), y[:150])
    with pytest.warns(bp.DataNotice, match="unlike all the training bags"):
        dist = model.predict_dist(bags_around(y[150:], 4, rng))
    assert bp.metrics.coverage(y[150:], dist) > 0.8
    assert dist.to_frame()["far"].all()


@pytest.mark.parametrize("model", [bp.DebiasedRegressor(cv=2), bp.BayesianPD()], ids=repr)
def test_an_unseen_cell_gives_what_is_known_without_its_column(model):
    rng = np.random.default_rng(5)
    code, x = rng.integers(4, size=1000), rng.normal(size=1000)
    X = pd.DataFrame({"site": np.array(list("abcd"))[code], "dose": x})
    y = 2 * code + x + 0.2 * rng.normal(size=1000)
    model.set_params(target="train", random_state=0).fit(X[:500], y[:500])
    new, some = X[500:], np.arange(500) % 2 == 0
    for changed, variance in ({"site": "z"}, 5.04), ({"dose": np.nan}, 1.04):
        mixed = new.where(pd.Series(~some, new.index), new.assign(**changed), axis=0)
        with pytest.warns(bp.DataNotice, match="250 of 500 rows"):
            frame = model.predict_dist(mixed).to_frame()
        assert frame["std"][some].mean() == pytest.approx(variance**0.5, rel=0.15)
        assert frame["far"][some].all()
        np.testing.assert_allclose(frame["mean"][~some], model.predict(new[~some]))
        assert np.mean(((frame["lower"] < y[500:]) & (y[500:] < frame["upper"]))[some]) > 0.82


@quiet
def test_a_band_on_a_table_holds_the_first_stage_error():
    inside = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(150, 3))
        y = X[:, 0] + 0.1 * X[:, 1] + 0.5 * rng.normal(size=150)
        model = bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0).fit(X, y)
        band = bp.analysis.sample_function(model, X[:40], features=[1], points=2).iloc[-1]
        truth = 0.1 * (band["value"] - X[:40, 1].mean())
        inside.append(band["lower"] <= truth <= band["upper"])
    # Under 90% coverage, fewer than 15 of 20 has a probability of 1%.
    assert np.sum(inside) >= 15
