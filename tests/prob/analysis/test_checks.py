import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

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


def test_the_check_of_vector_labels_sees_their_correlation(make_bags):
    X, y = make_bags(150, 0, 20)
    shared, own = np.random.default_rng(1).normal(size=(2, 150))
    labels = pd.DataFrame({"a": y + 2 * shared, "b": y + 2 * shared + own})
    joint, apart = (
        analysis.posterior_predictive(model.fit(X, labels)).table.loc["correlation of a and b"]
        for model in (bp.BagRegressor(nonlinear=False, random_state=0), bp.BLR(random_state=0))
    )
    assert joint["observed"] == pytest.approx(labels["a"].corr(labels["b"]))
    assert apart["p_value"] < 0.01
    # The marginals are fitted apart, and their errors take a little of the correlation away.
    assert joint["median"] == pytest.approx(joint["observed"], abs=0.05)


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
def test_a_wild_label_is_kept_but_does_not_fail_the_check(fitted):
    model, X, y = fitted("DebiasedRegressor")
    wild = y.where(np.arange(300) != 7, 9000.0)
    check = analysis.posterior_predictive(clone(model).fit(X, wild))
    assert check.observed[7] == pytest.approx(9000)
    assert check.table.at["maximum", "observed"] == pytest.approx(y.drop(y.index[7]).max())
    assert check.table.at["sd", "p_value"] > 0.05
    assert "leave out 1 label" in repr(check)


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


@pytest.mark.parametrize(
    "name", ["RBFNetwork", "AggregateRegressor", "BayesianPD", "DebiasedRegressor"]
)
def test_every_kind_of_prior_can_be_rescaled(fitted, name):
    model = fitted(name)[0]
    posterior = model.posterior_
    table = analysis.prior_sensitivity(model)
    assert (table["parameter_shift"] > 0).all()
    assert table["prediction_shift"].median() < 0.05
    assert model.posterior_ is posterior
