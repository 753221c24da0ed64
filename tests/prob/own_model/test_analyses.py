"""A user's Student-t regression, in each library, through every call that an estimator has."""

import pickle
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pandas as pd
import pyro
import pytest
from scipy import stats

import bpd_prob as bp
from bpd_prob import analysis

pytestmark = pytest.mark.filterwarnings("ignore::bpd_inference.ConvergenceWarning")
LIBRARIES = {"numpyro": numpyro, "pyro": pyro}


def robust(name, X, y=None):
    library = LIBRARIES[name]
    dist = library.distributions
    with library.plate("column", 2):
        slopes = library.sample("slopes", dist.Normal(0.0, 50.0))
    spread = library.sample("spread", dist.HalfNormal(30.0))
    library.deterministic("gap", slopes[0] - slopes[1])
    mean = library.deterministic("mean", 500 + X @ slopes)
    with library.plate("row", len(X)):
        library.sample("y", dist.StudentT(3.0, mean, spread), obs=y)


def make_data(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["u", "v"])
    return X, pd.Series(500 + X @ [30, -10] + 10 * rng.standard_t(3, n), name="price")


X, Y = make_data(120, 0)


@pytest.fixture(scope="module", params=LIBRARIES)
def model(request):
    engine = bp.NUTS(draws=250, warmup=100, chains=2)
    return bp.ModelRegressor(partial(robust, request.param), inference=engine).fit(X, Y)


@pytest.fixture(scope="module")
def exact():
    """The posterior mean and sd of the slopes and the spread, on a grid."""
    axes = np.linspace(24, 36, 41), np.linspace(-16, -4, 41), np.linspace(6, 17, 41)
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    logs = stats.t.logpdf(Y.to_numpy(), 3, 500 + grid[:, :2] @ X.to_numpy().T, grid[:, 2:]).sum(1)
    logs += stats.norm.logpdf(grid, 0, [50, 50, 30]).sum(1)
    mass = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    return mass @ grid, np.sqrt(mass @ (grid - mass @ grid) ** 2)


@pytest.mark.parametrize("engine", ["map", "laplace", "svi", "nuts"])
def test_every_engine_finds_the_posterior(model, exact, engine):
    posterior = (model if engine == "nuts" else model.refit(engine)).posterior_
    assert list(posterior.draws) == ["slopes", "spread", "gap"]
    assert posterior.diagnostics.engine == engine
    assert (
        posterior.diagnostics.r_hat < 1.05 if engine == "nuts" else posterior.diagnostics.converged
    )
    draws = np.dstack([posterior.draws["slopes"], posterior.draws["spread"]]).reshape(-1, 3)
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - exact[0]), 4 / 200**0.5 * exact[1])
    np.testing.assert_allclose(draws.std(axis=0), exact[1] * (engine != "map"), 4 / 400**0.5)


def test_the_predictive_is_the_mixture_over_the_draws_and_covers(model):
    new, y = make_data(400, 1)
    dist, draws = model.predict_dist(new[["v", "u"]]), model.posterior_.thinned(200)
    each = stats.t(3, 500 + draws["slopes"] @ new.to_numpy().T, draws["spread"][:, None])
    np.testing.assert_allclose(dist.log_prob(y), np.log(each.pdf(y).mean(axis=0)))
    frame = dist.to_frame()
    np.testing.assert_allclose(each.cdf(frame["upper"]).mean(axis=0), 0.95, atol=1e-3)
    np.testing.assert_allclose(frame["mean"], each.mean().mean(axis=0), atol=0.05)
    variance = each.var().mean(axis=0) + each.mean().var(axis=0)
    np.testing.assert_allclose(frame["std"], np.sqrt(variance), 0.02)
    # The fitted spread errs by a tenth, which moves the coverage by two points.
    covered = np.mean((frame["lower"] < y) & (y < frame["upper"]))
    assert covered == pytest.approx(0.9, abs=3 * np.hypot(0.02, 0.015))


def test_a_balanced_target_pushes_predictions_outwards(model):
    ends = pd.DataFrame({"u": [-1.5, 1.5], "v": [0.0, 0.0]})
    plain, balanced = (model.predict_dist(ends, target).mean() for target in ("train", "balanced"))
    assert balanced[0] < plain[0] - 1 < plain[1] + 1 < balanced[1]
    assert model.predict_dist(ends, bp.priors.Uniform(480, 490)).quantile(0.999).max() <= 490


def test_summary_and_arviz_use_the_users_names_and_units(model):
    assert list(model.summary()["Parameters"].index) == ["slopes[0]", "slopes[1]", "spread", "gap"]
    tree = model.to_arviz(draws=40)
    posterior = tree["posterior"]
    assert posterior["slopes"].dims == ("chain", "draw", "column")
    np.testing.assert_array_equal(tree["observed_data"]["y"], Y)
    loc, spread = 500 + posterior["slopes"].values @ X.to_numpy().T, posterior["spread"].values
    expected = stats.t.logpdf(Y.to_numpy(), 3, loc, spread[..., None])
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected)
    assert set(tree["log_prior"].data_vars) == {"slopes", "spread"}
    np.testing.assert_allclose(
        tree["log_prior"]["spread"], stats.halfnorm.logpdf(spread, 0, 30), 1e-6
    )
    levels = stats.t.cdf(tree["posterior_predictive"]["y"], 3, loc, spread[..., None])
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-3


def test_loo_the_checks_and_the_plots(model):
    found = analysis.loo(model)
    assert found["pareto_k"].max() < 0.7
    in_sample = model.predict_dist(X).log_prob(Y).sum()
    assert 1 < in_sample - found["log_density"].sum() < 6  # About three parameters.
    prior, posterior = analysis.prior_predictive(model), analysis.posterior_predictive(model)
    assert posterior.table["p_value"].min() > 0.01
    assert prior.replicated.std() > 1.5 * posterior.replicated.std()
    dist = model.predict_dist(X)
    assert analysis.calibration(Y, dist)["coverage"].mean() == pytest.approx(0.9, abs=0.1)
    effects = analysis.sample_function(model, X, features="u", points=3)
    assert np.polyfit(effects["value"], effects["mean"], 1)[0] == pytest.approx(30, abs=4)
    parts = analysis.decompose(model, X[:20])
    for axes in (
        bp.plot.predictive_check(posterior),
        bp.plot.calibration(Y, dist),
        bp.plot.predicted_against_true(Y, dist),
        bp.plot.map_over_posterior(model),
        bp.plot.decomposition(parts),
    ):
        assert axes.has_data()
    plt.close("all")


def test_it_is_saved_without_its_function_or_its_rows(model, tmp_path):
    model.save(path := tmp_path / "robust.bpd")
    with pytest.raises(bp.ModelFileError, match=r"bp\.load\(path, model=robust\)"):
        bp.load(path)
    with pytest.raises(bp.ModelFileError, match="not the one that was fitted"):
        bp.load(path, model=lambda X, y=None: model.model(2 * X, y))
    for again in (bp.load(path, model=model.model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again.predict(X[:3], True), model.predict(X[:3], True))


def test_numpyro_is_compared_under_two_engines_and_calibrated_by_simulation():
    model = bp.ModelRegressor(partial(robust, "numpyro"), inference="map")
    table = bp.compare(model, X, Y, engines=["map", bp.NUTS(400, 150, 2)], cv=2)
    assert abs(table.loc["map", "nll"] - table.loc["nuts", "nll"]) < 0.05
    assert table.loc["map", "prediction_shift"] < 0.1
    assert table.loc["nuts", "loo_given"] == "nothing"
    assert analysis.simulation_calibration(model.fit(X[:30], Y[:30]), simulations=60).passed


def test_pyro_is_reported_on_and_its_priors_are_varied(tmp_path):
    model = bp.ModelRegressor(partial(robust, "pyro"), inference=bp.Laplace(100)).fit(X, Y)
    text = bp.report(model, X, Y, tmp_path / "report.html", cv=2).read_text()
    assert "less error than always predicting the mean" in text
    assert "robust, in pyro" in text
    moved = analysis.prior_sensitivity(model, factor=30, inference=bp.Laplace(50))[
        "parameter_shift"
    ]
    assert moved["slopes", 1 / 30] > 3 > 0.1 > moved["slopes", 30]
    found = analysis.simulation_calibration(model, simulations=15, inference=bp.Laplace(50))
    assert found.passed
