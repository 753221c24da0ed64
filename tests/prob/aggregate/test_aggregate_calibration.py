"""Intervals cover: under the model's own prior, and on outcomes simulated person by person."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bpd_prob as bp
from bpd_inference import sample_prior
from bpd_models.backend import NUMPY
from bpd_models.programs.aggregate_normal import NormalRegression
from bpd_prob.estimators.aggregate import NormalAggregate

NAMES = ("intercept", "weights", "area_scale")


def inside(pit):
    return np.abs(pit - 0.5) <= 0.45


@pytest.mark.parametrize("family", ["normal", "binomial", "poisson", "multinomial"])
def test_simulation_based_calibration(simulate, family):
    """On three small areas the posterior is the prior's draws, weighted by their likelihood."""
    X, y, *_ = simulate(family, n=3, size=12)
    model = bp.AggregateRegressor(family, inference="map", random_state=0).fit(X, y)
    data, rng = model.problem_.data, np.random.default_rng(0)
    draws = sample_prior(model.program, data, 2000, 0)
    likelihood = model.program.likelihood(NUMPY, draws, data)
    quantities = np.column_stack([draws[name].reshape(2000, -1)[:, 0] for name in NAMES])
    ranks = []
    for truth, labels in enumerate(likelihood.sample(rng)[:200]):
        fit = likelihood.log_prob(labels).sum(axis=1)
        weights, values = special.softmax(fit), np.column_stack([quantities, fit])
        ranks.append(weights @ (values < values[truth]) + rng.random() * weights[truth])
    assert stats.kstest(np.array(ranks), "uniform").pvalue.min() > 0.001


def test_the_closed_form_is_calibrated_for_the_program(simulate):
    X, y, *_ = simulate("normal", n=40)
    model, rng = bp.AggregateRegressor(random_state=0).fit(X, y), np.random.default_rng(0)
    data, family = model.problem_.data, model.fitted_.family
    truths = sample_prior(model.program, data, 100, 0)
    labels = family.shift + family.scale * model.program.likelihood(NUMPY, truths, data).sample(rng)
    ranks = []
    for at, outcomes in enumerate((labels[..., None] - family.centre) / family.spread):
        draws = NormalRegression.of(data, outcomes, 0).draws(400, rng)
        ranks.append(
            [np.mean(draws[n][:, 0] < truths[n][at, 0, 0]) for n in ("weights", "area_scale")]
        )
    assert np.all(np.abs(inside(np.array(ranks)).mean(axis=0) - 0.9) < 3 * 0.3 / np.sqrt(100))


@pytest.mark.parametrize("size", [15, 500])
@pytest.mark.parametrize("family", ["normal", "binomial", "poisson", "multinomial"])
def test_subgroups_and_labels_are_calibrated(simulate, family, size):
    # These areas have no context effects, and allowing for them would hide short intervals.
    X, y, truth, _ = simulate(family, n=600, size=size)
    model = bp.AggregateRegressor(family, context=0, random_state=0).fit(X[:300], y[:300])
    groups = model.predict_subgroups(X[300:450], by="group", y=y[300:450])
    # Over seeds, both coverages have a standard deviation of about 0.02.
    assert inside(groups.pit(truth[900:1350], 0)).mean() == pytest.approx(0.9, abs=0.06)
    assert inside(model.predict_dist(X[300:]).pit(y[300:], 0)).mean() == pytest.approx(
        0.9, abs=0.06
    )


def test_contrasts_cover():
    rng, covered, rows = np.random.default_rng(0), [], pd.DataFrame({"group": ["a", "b"] * 40})
    for _ in range(30):
        share = rng.beta(3, 3, 40)
        people = np.rint(1000 * np.column_stack([1 - share, share]))
        means = rng.normal([5.0, 7.0], 0.3, (40, 2)) + rng.normal(0, 0.4, (40, 1))
        X = bp.Bags.from_rows(rows, [2] * 40, counts=people.ravel())
        y = np.average(means, axis=1, weights=people)
        draws = NormalAggregate.fit(X, y, seed=0).subgroups(X, "group", y).pooled("group")
        gap = np.diff(np.average(means, axis=0, weights=people))[0]
        covered.append(inside(np.mean(draws["b"] - draws["a"] < gap)))
    assert np.mean(covered) > 0.9 - 2 * 0.3 / np.sqrt(30)


def test_allowing_for_context_covers_a_contrast_that_the_classical_assumption_misses(simulate):
    people = simulate("binomial", n=200).people.reshape(-1, 3)
    X, y, truth, people = simulate("binomial", n=200, shift=0.12 * stats.zscore(people[:, 0]))
    rates = np.average(truth.reshape(-1, 3), axis=0, weights=people.reshape(-1, 3))
    ranks = []
    for model in (bp.AggregateRegressor(context=0), bp.AggregateRegressor()):
        groups = model.set_params(random_state=0).fit(X, y).predict_subgroups(X, "group", y)
        draws = groups.pooled("group")
        ranks.append(np.mean(draws["a"] - draws["b"] < rates[0] - rates[1]))
    assert inside(np.array(ranks)).tolist() == [False, True]


def test_the_closed_form_agrees_with_the_estimator(simulate):
    X, y, *_ = simulate("normal")
    model = bp.AggregateRegressor(random_state=0).fit(X, y)
    wanted = model.predict_subgroups(X, by="group", y=y)
    groups = NormalAggregate.fit(X, y, seed=0).subgroups(X, "group", y)
    assert np.mean(np.abs(groups.mean() - wanted.mean()) / wanted.std()) < 0.1
    assert np.median(groups.std() / wanted.std()) == pytest.approx(1, abs=0.15)


def test_the_closed_form_keeps_shares_and_stated_bounds(simulate):
    X, y, truth, people = simulate("multinomial", size=30)
    groups = NormalAggregate.fit(X, 100 * y, seed=0, shares=True).subgroups(X, "group", 100 * y)
    draws = groups.sample(100, 0)
    np.testing.assert_allclose(draws.sum(axis=2), 100)
    totals = (draws * people[:, None]).reshape(100, -1, 3, 3).sum(axis=2)
    np.testing.assert_allclose(totals - 100 * y * X.sizes[:, None], 0, atol=1e-7)
    assert draws.min() >= -1e-9
    assert (
        np.mean(np.abs(groups.mean() - 100 * truth)) < np.mean(np.abs(y.repeat(3, 0) - truth)) * 90
    )
    bounded = NormalAggregate.fit(X, 5 + y[:, 0], seed=0, bounds=np.array([5.0, np.inf]))
    assert bounded.subgroups(X, "group").sample(100).min() == 5
    with pytest.raises(ValueError, match=r"'area 1' has the label 4\.0, outside"):
        bounded.subgroups(X[:2], "group", [5.5, 4.0])


def test_very_wide_samples_are_fitted_on_principal_components():
    rng = np.random.default_rng(0)
    factors = np.repeat(rng.normal(size=(60, 2)), 10, axis=0) + rng.normal(size=(600, 2))
    x = pd.DataFrame(factors @ rng.normal(size=(2, 200)) + 0.3 * rng.normal(size=(600, 200)))
    y = factors[:, 0].reshape(60, 10).mean(axis=1) + 0.1 * rng.normal(size=60)
    f = NormalAggregate.fit(bp.Bags.from_rows(x, [10] * 60), y, seed=0).sample_function(x)
    assert np.corrcoef(f.mean(axis=0), factors[:, 0])[0, 1] > 0.95
