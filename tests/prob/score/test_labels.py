"""Labels as they really are, through the two recommended estimators."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LinearRegression, Ridge

import bpd_prob as bp


def as_bags(x, rng):
    return bp.Bags.from_rows(
        np.repeat(x, 6, axis=0) + 0.3 * rng.normal(size=(6 * len(x), 2)), [6] * len(x)
    )


@pytest.fixture(params=["table", "bags"])
def setting(request):
    """An estimator under the training prior, and a function from rows to its inputs."""
    rng = np.random.default_rng(9)
    if request.param == "table":
        return bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0), lambda x: x
    return bp.BagRegressor(nonlinear=False, random_state=0), lambda x: as_bags(x, rng)


def test_the_mean_of_a_yes_no_label_is_its_probability(setting):
    (model, inputs), rng = setting, np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    chance = special.expit(1.5 * x[:, 0] - 2)
    y = np.where(rng.random(1500) < chance, "sick", "healthy")
    dist = model.fit(inputs(x[:1000]), y[:1000]).predict_dist(inputs(x[1000:]))
    assert np.sqrt(np.mean((dist.mean() - chance[1000:]) ** 2)) < 0.06
    assert dist.cdf(0) == pytest.approx(1 - dist.mean())
    assert set(dist.sample(5, 0).ravel()) == {0, 1}
    assert "'sick' is 1" in model.summary()


def test_counts_get_whole_quantiles_and_nearly_the_true_masses(setting):
    (model, inputs), rng = setting, np.random.default_rng(1)
    x = rng.normal(size=(2000, 2))
    rate = np.exp(0.7 * x[:, 0] - 0.5)
    y = rng.poisson(rate)
    dist = model.fit(inputs(x[:1000]), y[:1000]).predict_dist(inputs(x[1000:]))
    quantiles = dist.quantile([0.05, 0.5, 0.95])
    assert np.array_equal(quantiles, quantiles.round())
    assert quantiles.min() == 0
    assert np.mean(stats.poisson.logpmf(y, rate)[1000:] - dist.log_prob(y[1000:])) < 0.05
    assert np.abs(dist.cdf(0) - np.exp(-rate[1000:])).mean() < 0.05


@pytest.mark.parametrize("side", [1, -1], ids=["zeros", "cap"])
def test_a_shared_value_has_its_own_probability(setting, side):
    (model, inputs), rng = setting, np.random.default_rng(2)
    x = rng.normal(size=(2000, 2))
    y = side * np.maximum(x[:, 0] + 0.6 * rng.normal(size=2000), 0)
    dist = model.fit(inputs(x[:1000]), y[:1000]).predict_dist(inputs(x[1000:]))
    assert np.abs(dist.mass(0) - special.ndtr(-x[1000:, 0] / 0.6)).mean() < 0.06
    assert np.min(side * dist.sample(20, 0)) == 0
    # Three standard errors of 1,000 test and 1,000 training rows.
    assert np.mean(np.abs(dist.pit(y[1000:], 5) - 0.5) < 0.45) == pytest.approx(0.9, abs=0.04)


def test_a_rare_cluster_that_the_features_support_is_predicted(setting):
    (model, inputs), rng = setting, np.random.default_rng(3)
    y = np.r_[rng.normal(-15, 0.5, 8), rng.normal(size=1200)]
    model.fit(inputs(np.c_[y + 0.3 * rng.normal(size=1208), rng.normal(size=1208)]), y)
    dist = model.fitted_.predict(*model.inputs(inputs(np.array([[-15.0, 0]]))), "train", "cpu")
    assert dist.mean().item() == pytest.approx(-15, abs=1)


def test_a_wild_label_moves_nothing_and_is_named_and_kept(setting):
    (model, inputs), rng = setting, np.random.default_rng(4)
    x = rng.normal(size=(201, 2))
    X, y = inputs(x), np.r_[x[:200, 0] + 0.4 * rng.normal(size=200), -900.0]
    clean = model.fit(X[:200], y[:200]).predict(X[:50])
    with pytest.warns(bp.DataNotice, match=r"-900\. \(\w+ '200'\)"):
        model.fit(X, y)
    np.testing.assert_allclose(model.predict(X[:50]), clean, atol=1e-6)
    np.testing.assert_allclose(model.to_arviz(4)["observed_data"]["y"], y)


def test_two_modes_are_found():
    rng = np.random.default_rng(5)
    x = rng.uniform(-4, 4, (1500, 1))
    y = x[:, 0] + rng.choice([-1.0, 1.0], 1500) + 0.2 * rng.normal(size=1500)
    model = bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0).fit(x, y)
    left, middle, right = model.predict_dist(np.zeros((3, 1))).log_prob([-1.0, 0.0, 1.0])
    assert min(left, right) > middle + 1


def test_balanced_between_bounds_is_the_uniform_prior(setting):
    (model, inputs), rng = setting, np.random.default_rng(6)
    x = rng.normal(size=(150, 2))
    X = inputs(x)
    model.set_params(bounds=(-6, 6)).fit(X, x[:, 0] + 0.5 * rng.normal(size=150))
    named, stated = (
        model.predict_dist(X, t).mean() for t in ("balanced", bp.priors.Uniform(-6, 6))
    )
    np.testing.assert_allclose(named, stated, atol=1e-9)


def test_a_whole_number_weight_equals_repeating_the_example(setting):
    (model, inputs), rng = setting, np.random.default_rng(7)
    x, counts = rng.normal(size=(120, 2)), rng.integers(0, 4, 120)
    X, y, at = inputs(x), x[:, 0] + 0.5 * rng.normal(size=120), np.repeat(np.arange(120), counts)
    weighted = model.fit(X, y, sample_weight=counts).predict(X, return_std=True)
    np.testing.assert_allclose(
        model.fit(X[at], y[at]).predict(X, return_std=True), weighted, atol=1e-6
    )


def test_weights_undo_biased_sampling(setting):
    (model, inputs), rng = setting, np.random.default_rng(8)
    y = rng.normal(size=3000)
    chance = special.expit(y)
    y, chance = y[kept := rng.random(3000) < chance], chance[kept]
    X = inputs(np.c_[y + 1.5 * rng.normal(size=len(y)), rng.normal(size=len(y))])
    new = inputs(np.zeros((20, 2)))
    assert model.fit(X, y).predict(new).mean() > 0.2
    assert model.fit(X, y, sample_weight=1 / chance).predict(new).mean() == pytest.approx(
        0, abs=0.12
    )


def test_known_label_errors_are_taken_out_of_the_predictions(setting):
    (model, inputs), rng = setting, np.random.default_rng(9)
    x = rng.normal(size=(2500, 2))
    truth, errors = x[:, 0] + 0.5 * rng.normal(size=2500), rng.uniform(0, 1, 1500)
    y = truth[:1500] + errors * rng.normal(size=1500)
    dist = model.fit(inputs(x[:1500]), y, label_std=errors).predict_dist(inputs(x[1500:]))
    assert dist.std().mean() == pytest.approx(0.51, abs=0.07)
    assert bp.metrics.coverage(truth[1500:], dist) == pytest.approx(0.9, abs=0.045)


def test_the_copula_of_vector_labels_reaches_predictions_and_arviz(setting):
    (model, inputs), rng = setting, np.random.default_rng(10)
    x = rng.normal(size=(400, 2))
    noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 400)
    X, y = inputs(x), pd.DataFrame(x + noise, columns=["a", "b"])
    dist = model.fit(X, y).predict_dist(X)
    replicated = model.to_arviz(20)["posterior_predictive"]["y"].to_numpy()
    for draws in (dist.sample(20, 0), replicated):
        found = np.corrcoef((draws - dist.mean()).reshape(-1, 2).T)[0, 1]
        assert found == pytest.approx(0.7, abs=0.09)


def test_the_copula_of_yes_no_labels_is_normalised():
    rng = np.random.default_rng(11)
    x = rng.normal(size=(300, 1))
    y = 1.0 * (x + rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 300) > 0)
    model = bp.DebiasedRegressor(LinearRegression(), target="train", random_state=0).fit(x, y)
    outcomes = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    masses = np.exp(model.predict_dist(np.zeros((4, 1))).log_prob(outcomes))
    assert masses.sum() == pytest.approx(1, abs=0.03)
    assert masses[[0, 3]].sum() > 0.55


@pytest.mark.parametrize("code", [-999.0, -3.4e38])
def test_labels_that_are_codes_count_for_nothing_in_a_fit_or_a_test(setting, code):
    (model, inputs), rng = setting, np.random.default_rng(4)
    x = rng.normal(size=(128, 2))
    X, y = inputs(x), np.r_[x[:120, 0] + 0.4 * rng.normal(size=120), [code] * 8]
    clean = model.fit(X[:120], y[:120]).predict(X[:50])
    with pytest.warns(bp.DataNotice, match="8 labels .* is a code for a missing value"):
        model.fit(X, y)
    np.testing.assert_allclose(model.predict(X[:50]), clean, atol=1e-6)
    with pytest.warns(bp.DataNotice, match="8 labels"):
        assert model.examples(X, y).weights.sum() == 120
    assert model.set_params(bounds=(2 * code, None)).examples(X, y).weights.sum() == 128


@pytest.mark.parametrize("how", ["default", "wrapped", "prefit"])
def test_shares_in_a_table_sum_to_the_whole_and_are_covered(how, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 2))
    drawn = rng.gamma(8 * np.exp(0.5 * np.c_[X[:, 0], 1 + 0 * X[:, 0], -X[:, 1]]))
    Y = 100 * drawn / drawn.sum(axis=1, keepdims=True)
    options = {"estimator": Ridge().fit(X[:50], Y[:50])} if how != "default" else {}
    options["cv"] = "prefit" if how == "prefit" else None
    model = bp.DebiasedRegressor(**options, random_state=0).fit(X[50:400], Y[50:400])
    model.save(tmp_path / "model.bpd")
    dist = bp.load(tmp_path / "model.bpd").predict_dist(X[400:], "train")
    for shares in (model.predict(X[400:]), dist.mean(), dist.sample(3, 0)):
        np.testing.assert_allclose(shares.sum(axis=-1), 100)
    assert bp.metrics.coverage(Y[400:], dist) == pytest.approx(0.9, abs=0.05)
    assert list(model.tradeoff_.index.unique(0)) == [0, 2]
    assert len(bp.analysis.sample_function(model, X[:20], points=3)) == 2 * 3 * 3
