import io
import sys

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import bpd_prob as bp
from bpd_models.backend import NUMPY
from bpd_prob.estimators.score.default_learners import LabelLink
from bpd_prob.estimators.score.stack import Estimates, Stack


def error(model, X, y):
    return np.abs(model.predict(X) - y).mean()


@pytest.mark.parametrize("n", [3, 40, 2000])
@pytest.mark.parametrize("kind", [np.exp, np.round, np.sign, np.zeros_like])
def test_the_link_increases_and_is_inverted_also_beyond_the_labels(n, kind):
    link, z = LabelLink.fit(kind(np.random.default_rng(0).normal(size=n))), np.arange(-50, 50, 0.1)
    assert np.all(np.diff(link(z)) > 0)
    np.testing.assert_allclose(link.inverse(link(z)), z, atol=1e-9)


def test_rows_that_repeat_training_rows_are_predicted_as_well_as_by_plain_boosting():
    rng = np.random.default_rng(0)
    catalogue = rng.normal(size=(400, 5))
    labels = np.exp(0.5 * catalogue[:, 0]) + 0.3 * np.sign(catalogue[:, 1] * catalogue[:, 2])
    labels += 0.05 * rng.normal(size=400)
    rows = rng.integers(400, size=1800)
    X, y = catalogue[rows], labels[rows]
    models = bp.DebiasedRegressor(target="train", random_state=0), HistGradientBoostingRegressor()
    ours, plain = (error(m.fit(X[:1200], y[:1200]), X[1200:], y[1200:]) for m in models)
    assert ours < 1.1 * plain


def test_trees_add_little_noise_to_a_linear_truth():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3600, 4))
    y = X @ [1.0, 0.5, -0.5, 0.0] + rng.normal(size=3600)
    model = bp.DebiasedRegressor(target="train", random_state=0).fit(X[:600], y[:600])
    exact = LinearRegression().fit(X[:600], y[:600])
    assert error(model, X[600:], y[600:]) < 1.04 * error(exact, X[600:], y[600:])


def test_a_learner_of_pure_noise_does_not_hide_a_weak_one():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 2000))
    y = 0.15 * x + rng.normal(size=2000)
    values = np.c_[0.15 * x, 3 * noise - 0.05 * y]
    stack, _ = Stack.fit(Estimates(values, 0 * y, 1 + 0 * y), y, np.ones(2000), None)
    assert stack.strength == 1
    assert stack.shares[0] > 0.95


def test_predictions_equal_the_likelihood_that_was_fitted(model):
    fit = model.fitted_
    draws, data = fit.posterior.thinned(fit.predictive_draws), fit.problem().data
    each = fit.program.likelihood(NUMPY, draws, data).log_prob(data["y"])
    labels = fit.labels.shift + fit.labels.scale * data["y"]
    found = fit.training_predictive("train", "a test").log_prob(labels)
    np.testing.assert_allclose(found, np.log(np.exp(each).mean(0) / fit.labels.scale), atol=1e-4)


@pytest.mark.parametrize("learner", [None, LinearRegression()], ids=repr)
def test_the_first_stage_shows_progress_on_a_terminal(learner, data, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    bp.DebiasedRegressor(learner, random_state=0).fit(data[0][:60], data[1][:60])
    assert "First stage" in stream.getvalue()


def test_under_the_training_target_a_wrapped_learner_is_no_worse():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 6))
    y = np.exp(0.5 * X[:, 0] + 0.3 * X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=6000))
    learner = HistGradientBoostingRegressor(max_iter=50)
    model = bp.DebiasedRegressor(learner, target="train", random_state=0).fit(X[:2000], y[:2000])
    gaps = [np.abs(each.predict(X[2000:]) - y[2000:]) for each in (model, model.estimator_)]
    excess = gaps[0] - gaps[1]
    assert excess.mean() < 3 * excess.std() / np.sqrt(len(excess))
