import copy
from dataclasses import replace

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpd_prob as bp
from bpd_prob import analysis


def assert_loo_is(model, brute_force, at=slice(None)):
    """Where Pareto k is under ½, so that the weights have a variance, which is on most rows."""
    tree, ours = model.to_arviz(), analysis.loo(model, draws=4000)
    theirs = arviz_stats.loo(tree, pointwise=True).elpd_i.to_numpy()
    in_sample = np.log(np.exp(tree.log_likelihood["y"]).mean(["chain", "draw"])).to_numpy()
    sound = ours["pareto_k"].to_numpy() < 0.5
    assert sound.mean() > 0.8
    np.testing.assert_allclose(ours["log_density"], theirs, atol=0.02)
    theirs, in_sample, sound = theirs[at], in_sample[at], sound[at]
    np.testing.assert_allclose(theirs[sound], brute_force[sound], atol=0.15)
    error, optimism = (np.sum((each - brute_force)[sound]) for each in (theirs, in_sample))
    assert abs(error) < 0.25 * optimism


def test_loo_of_the_closed_form_agrees_with_the_dense_formula(make_bags):
    X, y = make_bags(40, 0, sizes=20)
    model = bp.BLR(n_landmarks=4, length_scale=2.0, noise=0.5, weight_scale=3.0, random_state=0)
    features = model.fit(X, 100 + y).fitted_.training.rows["features"]
    covariance = 1e6 + 3.0**2 * features @ features.T + 0.5**2 * np.eye(40)
    exact = []
    for i, rest in enumerate(~np.eye(40, dtype=bool)):
        gain = np.linalg.solve(covariance[rest][:, rest], covariance[rest, i])
        sd = np.sqrt(covariance[i, i] - gain @ covariance[rest, i])
        exact.append(stats.norm.logpdf(y[i], gain @ y[rest], sd))
    assert_loo_is(model, np.array(exact))


@pytest.mark.filterwarnings("ignore::bpd_inference.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_loo_of_bdr_under_nuts_agrees_with_refitting(make_bags):
    X, y = make_bags(30, 1)
    model = bp.BDR(n_landmarks=3, length_scale=2.0, eta=1.0, within_scale=1.0, random_state=0)
    training, refitted = model.fit(X, y).fitted_.training, []
    for i, rest in list(enumerate(~np.eye(30, dtype=bool)))[::2]:
        other = copy.copy(model)
        fewer = replace(training, rows={k: v[rest] for k, v in training.rows.items()})
        other.fitted_ = replace(model.fitted_, training=fewer)
        other = other.refit(bp.NUTS(draws=600, warmup=200, chains=1))
        refitted.append(other.predict_dist(X[[i]]).log_prob(y[[i]])[0])
    assert_loo_is(model, np.array(refitted), slice(None, None, 2))


def test_an_outlier_gets_a_high_pareto_k(make_bags):
    X, y = make_bags(30, 0, sizes=20)
    X, y[0] = [X[0] + 6, *(X[i] for i in range(1, 30))], -2.0
    found = analysis.loo(bp.BLR(n_landmarks=8, noise=0.3, random_state=0).fit(X, y))
    assert found["pareto_k"].iloc[0] > found.attrs["good_k"] > found["pareto_k"].median()


def test_a_weighted_row_is_left_out_whole():
    X, y = np.random.default_rng(0).normal(size=(2, 30))
    bags, weights = [[[x], [x + 0.1]] for x in X], np.resize([0.5, 1.5, 0.0], 30)
    model = bp.BLR(n_landmarks=2, length_scale=2.0, noise=1.0, weight_scale=1.0, random_state=0)
    rows = model.fit(bags, y, sample_weight=weights).fitted_.training.rows
    design, exact = np.c_[np.ones(30), rows["features"]], []
    for i, rest in enumerate(~np.eye(30, dtype=bool)):
        weighted = design.T * (rows["weight"] * rest)
        covariance = np.linalg.inv(weighted @ design + np.diag([1e-3, 1, 1]))
        sd = np.sqrt(1 + design[i] @ covariance @ design[i])
        exact.append(stats.norm.logpdf(y[i], design[i] @ covariance @ weighted @ y, sd))
    np.testing.assert_allclose(analysis.loo(model, draws=4000)["log_density"], exact, atol=0.08)


def test_a_point_estimate_explains_why_it_has_no_loo(fitted):
    model = fitted("Shrinkage")[0]
    with pytest.raises(ValueError, match=r"point estimate.*refit"):
        analysis.loo(model)
    with pytest.warns(bp.DataNotice, match=r"loo and loo_pit will fail.*point estimate.*refit"):
        model.to_arviz()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_arviz_works_on_vector_labels(make_bags, tmp_path):
    X, y = make_bags(60, 0, sizes=20)
    labels = pd.DataFrame({"up": y, "km/h": np.random.default_rng(1).normal(-10 * y)})
    model = bp.BLR(n_landmarks=4, length_scale=2.0, random_state=0).fit(X, labels)
    tree = model.to_arviz(draws=1000)
    found, expected = arviz_stats.loo_pit(tree), model.predict_dist(X).cdf(labels)
    np.testing.assert_allclose(np.c_[found["y_up"], found["y_km_h"]], expected, atol=0.12)
    ours = analysis.loo(model)["log_density"]
    np.testing.assert_allclose(arviz_stats.loo(tree, pointwise=True).elpd_i, ours, atol=0.1)
    assert tree.posterior_predictive["y"]["label"].to_numpy().tolist() == ["up", "km/h"]
    assert np.isfinite(arviz_stats.psense(tree, var_names="intercept")["intercept"]).all()
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")


def test_to_arviz_limits_its_draws(fitted):
    model = fitted("BLR")[0]
    few, every = model.to_arviz(draws=40), model.to_arviz()
    assert few.posterior_predictive["y"].shape == (4, 10, 240)
    np.testing.assert_allclose(few.log_likelihood["y"], every.log_likelihood["y"][:, :10])


@pytest.mark.parametrize("key", ["school", ["school", "year"]])
def test_to_arviz_names_rows_by_their_ids(key):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 1)), columns=["x"])
    frame = frame.assign(school=np.arange(40) // 4 + 100, year=2000, y=np.arange(40) // 4)
    X, y = bp.read_bags(frame, bag=key, label="y", features="x")
    tree = bp.BLR(n_landmarks=3, random_state=0).fit(X, y).to_arviz(8)
    assert tree.observed_data["row"].to_numpy().tolist() == [
        i if key == "school" else str(i) for i in X.ids
    ]
