"""Yes/no labels, counts and labels with many zeros, through every analysis and figure."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn.linear_model import LinearRegression

import bpd_prob as bp
from bpd_prob import analysis


def simulate(kind, n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, n)
    some = rng.random(n) < special.expit(1.5 * x - 0.5)
    y = {
        "yes/no": 1.0 * some,
        "counts": 1.0 * rng.poisson(np.exp(0.6 * x)),
        "zeros": some * rng.gamma(4, 25 * np.exp(0.2 * x)),
    }
    return x[:, None], y[kind]


def regressor(**options):
    return bp.DebiasedRegressor(LinearRegression(), random_state=0, **options)


@pytest.fixture(scope="module", params=["yes/no", "counts", "zeros"])
def case(request):
    X, y = simulate(request.param, 800, 1)
    model = regressor().fit(X, y)
    return model, X, y, analysis.held_out(model, *simulate(request.param, 600, 0))


def test_the_pit_of_the_true_poisson_model_is_uniform_and_seeded():
    X, y = simulate("counts", 2000, 0)
    rate, values = np.exp(0.6 * X), np.arange(20.0)
    prior = bp.priors.Binned.fit(np.repeat(values, 50))
    dist = bp.Predictive.from_cells(prior, values[:-1] + 0.5, stats.poisson.logpmf(values, rate))
    u = analysis.pit(y, dist)
    below, up_to = stats.poisson.cdf([y - 1, y], rate[:, 0])
    assert np.all((below - 0.01 <= u) & (u <= up_to + 0.01))
    assert stats.kstest(u, "uniform").pvalue > 0.01
    # The inputs came from the same seed, and must not show in the PIT.
    assert abs(np.corrcoef(u, X[:, 0])[0, 1]) < 0.06
    np.testing.assert_array_equal(u, analysis.pit(y, dist))
    assert not np.array_equal(u, analysis.pit(y, dist, random_state=1))
    assert "no sign" in analysis.calibration(y, dist).notes[-1]
    assert "too low" in analysis.calibration(y + (y == 0), dist).notes[-1]


def test_a_sound_model_is_found_calibrated(case):
    held = case[3]
    table = held.calibration()
    assert table.attrs["faults"] == {}
    assert held.value("coverage") == table.at["all", "coverage"] == pytest.approx(0.9, abs=0.04)
    ax = bp.plot.calibration(held.y, held.dist("train"), ax=Figure().subplots())
    np.testing.assert_allclose(*ax.lines[-1].get_data(), atol=0.07)


def test_replicates_land_on_the_atoms(case):
    model, _, y, _ = case
    check = analysis.posterior_predictive(model, 100)
    np.testing.assert_allclose(check.observed, y, rtol=1e-12)
    assert check.table.at["share of 0", "observed"] == pytest.approx(np.mean(y == 0))
    assert np.mean(check.replicated == 0) == pytest.approx(np.mean(y == 0), abs=0.03)
    assert np.all(check.replicated % 1 == 0) == np.all(y % 1 == 0)
    assert check.table.loc[["mean", "minimum", "share of 0"], "p_value"].min() > 0.05


def test_loo_scores_an_atom_by_its_probability(case):
    model, X, y, held = case
    found = analysis.loo(model, draws=200, max_rows=100)["log_density"]
    expected = model.predict_dist(X[found.index], "train").log_prob(y[found.index])
    assert np.abs(found - expected).mean() < 0.1
    tree = model.to_arviz(draws=8)
    pointwise = tree.log_likelihood["y"].mean(["chain", "draw"]).to_numpy()[found.index]
    assert np.abs(pointwise - found).mean() < 0.1
    np.testing.assert_array_equal(tree.observed_data["y"] == 0, y == 0)
    assert held.has_mass[held.y == 0].all()


def test_the_marginals_lose_no_atom_at_their_ends(case):
    _, _, y, held = case
    ax = bp.plot.marginals(y, held.dist().sample(2, 0), "train", ax=Figure().subplots())
    train, _, target = (p.get_data().values * np.diff(p.get_data().edges) for p in ax.patches)
    assert train.sum() == pytest.approx(1)
    np.testing.assert_allclose(target, train, atol=0.03)


def test_an_estimated_shift_is_drawn_with_the_band_of_its_atoms(case):
    model, X, y, _ = case
    shift = bp.estimate_shift(model, X[np.asarray(y) > 0])
    ax = bp.plot.marginals(y, model.predict(X), shift, ax=Figure().subplots())
    zero, bar = shift.to_frame().query("atom").iloc[0], ax.containers[0][0]
    ends = np.cumsum([bar.get_y(), bar.get_height()]) * bar.get_width()
    np.testing.assert_allclose(ends, zero[["lower", "upper"]].astype(float))
    assert bar.get_x() < 0 < bar.get_x() + bar.get_width()


def test_a_yes_no_label_is_drawn_as_shares_against_probabilities():
    model = regressor(target="train").fit(*simulate("yes/no", 800, 1))
    X, y = simulate("yes/no", 2000, 0)
    ax = bp.plot.predicted_against_true(y, model.predict_dist(X), ax=Figure().subplots())
    shares, probabilities = np.asarray(ax.collections[0].get_offsets()).T
    assert len(shares) == 10
    assert shares.mean() == pytest.approx(y.mean())
    np.testing.assert_allclose(shares, probabilities, atol=0.12)


def test_words_are_scored_by_the_levels_of_the_fit():
    X, y = simulate("yes/no", 200, 1)
    words = pd.Series(np.where(y == 1, "dog", "cat"))
    model = regressor().fit(X, words)
    only_dogs = analysis.held_out(model, X[y == 1], words[y == 1].str.upper())
    assert np.all(only_dogs.y == 1)
    np.testing.assert_array_equal(analysis.cross_predict(model, X, words, cv=2).y, y)
