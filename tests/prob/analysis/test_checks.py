import numpy as np
import pytest

import bpd_prob as bp
from bpd_prob import analysis


def test_replicates_of_a_sound_model_resemble_the_labels(each):
    model, _, y = each
    prior, posterior = (
        analysis.prior_predictive(model, 40),
        analysis.posterior_predictive(model, 40),
    )
    assert prior.replicated.shape == posterior.replicated.shape == (40, len(y))
    np.testing.assert_allclose(posterior.observed, y)
    assert posterior.table.at["mean", "lower"] < y.mean() < posterior.table.at["mean", "upper"]
    assert prior.replicated.mean(axis=1).std() > 3 * posterior.replicated.mean(axis=1).std()


def test_the_posterior_check_finds_skew_that_a_normal_model_lacks(bags):
    X, y = bags
    y = y + np.random.default_rng(0).exponential(3, len(y))
    check = analysis.posterior_predictive(bp.BLR(n_landmarks=8, random_state=0).fit(X, y))
    assert check.table.at["mean", "p_value"] > 0.1
    assert "skewness" in check.table.notes[-1]


def test_a_prior_in_conflict_with_the_data_is_found_by_both_checks(make_bags):
    X, y = make_bags(60, 0, 20)
    options = {"n_landmarks": 5, "inference": "laplace", "random_state": 0, "noise_prior": 0.5}
    model = bp.BLR(intercept_prior=(4.0, 0.05), weight_scale=0.3, **options).fit(X, y)
    assert "mean" in analysis.prior_predictive(model).table.notes[-1]
    assert (
        "parameters depend on the prior of intercept" in analysis.prior_sensitivity(model).notes[-1]
    )


def test_sensitivity_equals_a_refit_with_the_other_prior(make_bags):
    X, y = make_bags(60, 0, 20)
    options = {"n_landmarks": 5, "inference": "laplace", "random_state": 0}
    model, wider = (bp.BLR(intercept_prior=(1, sd), **options).fit(X, y) for sd in (0.2, 0.6))
    shift = (wider.predict(X) - model.predict(X)) / model.predict_dist(X).std()
    row = analysis.prior_sensitivity(model, factor=3).loc[("intercept", 3)]
    assert row["prediction_shift"] == pytest.approx(np.sqrt(np.mean(shift**2)), rel=1e-3)
    assert row["parameter"] == "intercept"


@pytest.mark.parametrize("name", ["RBFNetwork", "BagRegressor", "BayesianPD", "DebiasedRegressor"])
def test_every_kind_of_prior_can_be_rescaled(fitted, name):
    model = fitted(name)[0]
    posterior = model.posterior_
    table = analysis.prior_sensitivity(model)
    assert (table.drop("doubt_effect", errors="ignore")["parameter_shift"] > 0).all()
    assert table["prediction_shift"].median() < 0.05
    assert model.posterior_ is posterior
