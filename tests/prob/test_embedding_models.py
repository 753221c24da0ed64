"""RBFNetwork, BLR, Shrinkage and BDR against independent calculations."""

from dataclasses import replace

import gpytorch
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

import bpd_prob as bp
from bpd_inference.diagnostics import bulk_ess
from bpd_prob.datasets import gamma_optimal, make_gamma_bags
from bpd_prob.embedding.pipeline import EncodedSample, embed

X, Y = make_gamma_bags(300, random_state=0)
X_NEW, Y_NEW = make_gamma_bags(400, random_state=1)


@pytest.fixture(scope="module")
def bdr():
    return bp.BDR(n_landmarks=20, random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def blr():
    return bp.BLR(n_landmarks=20, random_state=0).fit(X, Y)


def shifted_bags(n, size, seed, **options):
    """Bags whose first feature has the label as its mean, and whose others are noise."""
    rng = np.random.default_rng(seed)
    y = rng.normal(size=n)
    return bp.Bags([rng.normal([v, 0, 0, 0], 1.0, (size, 4)) for v in y], **options), y


def test_embedding_equals_a_group_mean_of_kernel_values():
    sample = EncodedSample.draw(X, seed=0)
    (landmarks,) = sample.landmarks(60, "rbf", 2.0, seed=0)
    values = [
        rbf_kernel(sample.encoder.transform(X[i]), landmarks.points, 1 / 8) for i in range(300)
    ]
    (means,) = embed(X, sample.encoder, [landmarks])
    np.testing.assert_allclose(means, [each.mean(axis=0) for each in values], atol=1e-6)


def test_the_exact_network_is_kernel_ridge_regression_on_the_double_sum():
    bags, y = shifted_bags(50, 15, seed=0)
    model = bp.RBFNetwork(n_landmarks=None, length_scale=2.0, penalty=0.01).fit(bags[:40], y[:40])
    samples = [model.fitted_.design.encoder.transform(bags[i]) for i in range(50)]
    gram = np.array([[rbf_kernel(a, b, 1 / 8).mean() for b in samples[:40]] for a in samples])
    system = np.block([[gram[:40] + 0.01 * np.eye(40), np.ones((40, 1))], [np.ones(40), 0.0]])
    *dual, intercept = np.linalg.solve(system, np.append(y[:40], 0.0))
    np.testing.assert_allclose(model.predict(bags[40:]), gram[40:] @ dual + intercept, atol=1e-7)


def test_a_double_sum_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"limited to 100,000 samples.*n_landmarks=500"):
        bp.RBFNetwork(n_landmarks=None).fit([np.zeros((40_000, 1))] * 3, [0.0, 1.0, 2.0])


def test_nuts_recovers_the_closed_form_posterior():
    model = bp.BLR(n_landmarks=8, noise=0.7, weight_scale=20.0, random_state=0).fit(X, Y)
    (embeddings,) = embed(X, model.fitted_.design.encoder, [model.fitted_.design.landmarks])
    centred = embeddings - embeddings.mean(axis=0)
    covariance = np.linalg.inv(centred.T @ centred / 0.7**2 + np.eye(8) / 20.0**2)
    mean, sd = covariance @ centred.T @ Y / 0.7**2, np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(
        model.fitted_.initial.ridge.weights * model.labels_.scale, mean, rtol=1e-6
    )

    sampled = model.refit("nuts")
    draws = sampled.to_arviz()["posterior"]["weights"].to_numpy()
    assert np.all(np.abs(draws.mean(axis=(0, 1)) - mean) < 4 * sd / np.sqrt(bulk_ess(draws)))
    error = 4 / np.sqrt(2 * bulk_ess((draws - mean) ** 2))
    assert np.all(np.abs(draws.std(axis=(0, 1)) / sd - 1) < error)
    closed, sampled = (each.predict(X_NEW, return_std=True) for each in (model, sampled))
    np.testing.assert_allclose(sampled, closed, atol=0.08)


def test_bdr_mixes_in_few_steps(bdr):
    assert bdr.posterior_.diagnostics.converged
    assert bdr.posterior_.sample_stats["n_steps"].mean() < 16


def test_shrinkage_comes_nearer_the_optimum_than_blr(bdr, blr):
    best = bp.metrics.nll(Y_NEW, gamma_optimal(X_NEW))
    models = bdr, bdr.refit("map"), blr
    full, point, plain = (bp.metrics.nll(Y_NEW, m.predict_dist(X_NEW)) - best for m in models)
    assert max(full, point) < 0.5 < 0.7 < plain


def test_intervals_cover_at_every_bag_size(bdr):
    covered = bp.metrics.coverage(Y_NEW, bdr.predict_dist(X_NEW), average=False)
    np.testing.assert_allclose(pd.Series(covered).groupby(X_NEW.sizes).mean(), 0.9, atol=0.1)


def test_variance_parts_add_up(bdr, blr):
    for model in (blr, bdr):
        parts = bp.analysis.decompose(model, X_NEW).drop(columns="total")
        np.testing.assert_allclose(parts.sum(axis=1), model.predict_dist(X_NEW).std() ** 2)
    assert parts["bag_sampling"].groupby(X_NEW.sizes).mean().is_monotonic_decreasing


def test_the_sample_function_averages_to_the_prediction():
    model = bp.RBFNetwork(n_landmarks=10, random_state=0).fit(X, Y)
    assert model.fitted_.sample_function(X[3], "train", "cpu").mean() == pytest.approx(
        model.predict(X[[3]])[0]
    )


def test_a_target_multiplies_the_predictive_by_target_over_train():
    bags, y = shifted_bags(2000, 2, seed=0)
    model = bp.BLR(n_landmarks=10, random_state=0).fit(bags, y)
    mean, std = model.predict(bags[:20], return_std=True)
    # With normal labels the product is normal again.
    precision = 1 / std**2 - 1 / y.var() + 1 / 0.6**2
    expected = (mean / std**2 - y.mean() / y.var() + 0.5 / 0.6**2) / precision
    target = bp.priors.GaussianMixture(np.ones(1), np.array([[0.5]]), np.array([[[0.6**2]]]))
    np.testing.assert_allclose(model.predict_dist(bags[:20], target).mean(), expected, atol=0.08)


@pytest.mark.parametrize("bounds", [(4.0, 8.0), (4.0, np.inf)])
def test_bounds_truncate_the_predictive(blr, bounds):
    # One draw of the parameters gives one normal.
    point = blr.refit("map")
    point.fitted_ = replace(point.fitted_, point_errors={})
    mean, std = point.predict(X_NEW, return_std=True)
    expected = stats.truncnorm(*((end - mean) / std for end in bounds), mean, std)
    dist = point.set_params(bounds=bounds).predict_dist(X_NEW)
    np.testing.assert_allclose(dist.log_prob(Y_NEW), expected.logpdf(Y_NEW), atol=1e-6)


@pytest.mark.parametrize("estimator", [bp.BLR, bp.Shrinkage])
def test_covariates_and_bag_size_are_recovered(estimator):
    rng = np.random.default_rng(0)
    level, sizes = rng.normal(size=300), rng.integers(20, 200, 300)
    table = pd.DataFrame({"income": rng.normal(50, 10, 300), "kind": rng.choice(["a", "b"], 300)})
    y = level + 0.05 * table["income"] + np.log2(sizes) + rng.normal(0, 0.1, 300)
    samples = [rng.normal(v, 1.0, (size, 1)) for v, size in zip(level, sizes, strict=True)]
    model = estimator(n_landmarks=8, use_bag_size=True, random_state=0)
    summary = model.fit(bp.Bags(samples, covariates=table), y).summary()
    assert summary["Covariates"].loc["income", "mean"] == pytest.approx(0.5, abs=0.05)
    assert float(summary["Model"]["bag size"].split()[3]) == pytest.approx(1.0, abs=0.05)
    with pytest.raises(ValueError, match="these bags have none"):
        model.predict(samples)


def test_vector_labels_are_fitted_together():
    bags, y = shifted_bags(150, 30, seed=0)
    labels = np.column_stack([y, 100 - 5 * y])
    for estimator in (bp.RBFNetwork, bp.BLR, bp.Shrinkage):
        model = estimator(n_landmarks=15, random_state=0).fit(bags[:100], labels[:100])
        assert model.score(bags[100:], labels[100:]) > 0.85


@pytest.mark.parametrize("estimator", [bp.BLR, bp.Shrinkage])
def test_priors_are_stated_in_label_units_and_have_effect(estimator):
    priors = {"intercept_prior": (7.0, 0.001), "noise_prior": 0.25, "weight_scale_prior": 3.0}
    summary = estimator(n_landmarks=5, **priors, random_state=0).fit(X, Y).summary()
    assert "HalfNormal(scale 0.25)" in summary
    assert "LogNormal(median 3," in summary
    assert summary["Parameters"].loc["intercept", "mean"] == pytest.approx(7.0, abs=0.01)


def test_learning_the_kernel_finds_the_feature_that_matters():
    rng = np.random.default_rng(0)
    samples = [rng.normal(rng.normal(size=3), 0.3, (8, 3)) for _ in range(300)]
    y = np.array([np.cos(2 * x[:, 0]).mean() for x in samples])
    fixed = bp.Shrinkage(n_landmarks=6, representers=4, length_scale=1.0, random_state=0)
    learned = clone(fixed).set_params(learn=True).fit(samples[:150], y[:150])
    lengths = learned.fitted_.design.landmarks.length_scale
    assert 2 * lengths[0] < lengths[1:].min()
    assert learned.score(samples[150:], y[150:]) > 0.85
    assert fixed.fit(samples[:150], y[:150]).score(samples[150:], y[150:]) < 0.7


def test_a_users_kernel_is_learned_on_a_copy():
    (bags, y), kernel = shifted_bags(40, 10, seed=0), gpytorch.kernels.RQKernel()
    model = bp.Shrinkage(n_landmarks=6, kernel=kernel, prior_covariance="rbf", learn="kernel")
    assert model.set_params(random_state=0).fit(bags, y).score(bags, y) > 0.7
    assert model.fitted_.design.landmarks.state["raw_lengthscale"] > 0
    assert kernel.raw_lengthscale == 0


def test_grid_search_takes_bags():
    search = GridSearchCV(bp.BLR(random_state=0), {"n_landmarks": [1, 20]}, cv=2)
    assert search.fit(*shifted_bags(80, 20, seed=0)).best_params_ == {"n_landmarks": 20}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bp.BLR(n_landmarks=None), "n_landmarks must be a positive integer"),
        (bp.BLR(length_scale=[1.0, 2.0]), "for 4 features"),
        (bp.BLR(length_scale={"age": 1.0}), "give one length for each"),
        (bp.BLR(noise=-1.0), "noise must be a positive number"),
        (bp.BDR(prior_covariance="flat"), "prior_covariance must be one of"),
        (bp.BDR(learn="weights"), "learn takes"),
        (bp.BDR(target="even"), "target must be"),
    ],
)
def test_bad_arguments_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*shifted_bags(10, 3, seed=0))


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        bp.BLR(n_landmarks=8),
        bp.BLR(n_landmarks=8, kernel="matern", use_bag_size=True),
        bp.RBFNetwork(n_landmarks=8),
        bp.Shrinkage(n_landmarks=8),
    ],
    ids=repr,
)
def test_the_shortcut_to_the_mean_equals_the_predictive_mean(model, vector):
    rng = np.random.default_rng(0)
    sizes, centres, area = rng.integers(2, 30, 80), rng.normal(size=80), rng.normal(size=80)
    rows = rng.normal(np.repeat(centres, sizes)[:, None], size=(sizes.sum(), 2))
    X = bp.Bags.from_rows(rows, sizes, weights=rng.uniform(1, 3, len(rows)), covariates=area)
    y = rng.normal(np.column_stack([centres + area, -centres]), 0.3)
    model = clone(model).set_params(random_state=0).fit(X, y if vector else y[:, 0])
    expected = model.predict_dist(X).mean()
    np.testing.assert_allclose(model.fitted_.normal_mean(X, "cpu"), expected, atol=1e-8)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)


def test_the_mean_of_many_samples_loses_nothing_to_single_precision():
    X, y = bp.datasets.make_gamma_bags(1500, sizes=60, random_state=0)
    model = bp.BLR(random_state=0).fit(X[:300], y[:300])
    exact = [model.predict(X[start : start + 50], True) for start in range(0, len(X), 50)]
    mean, std = np.concatenate(exact, axis=1)
    assert np.all(np.abs(model.predict(X) - mean) < 1e-3 * std)
