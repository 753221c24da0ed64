"""The closed forms of the Gaussian models, against quadrature and simulation."""

import numpy as np
import pytest
from scipy import stats

from bpd_models.backend import NUMPY
from bpd_models.basis import Basis
from bpd_models.label_errors import true_labels
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.priors import Binned, GaussianMixture
from bpd_models.programs.closed_form import exact_draws, scale_errors
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD, LinearPriors
from bpd_models.programs.shifted import Measured


@pytest.mark.parametrize("fixed", [{}, {"noise": np.array(0.7)}, {"weight_scale": np.array(0.4)}])
def test_exact_draws_have_the_moments_of_the_dense_posterior(fixed):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 12))
    x, y = x - x.mean(axis=0), x[:, 0] + 0.5 * rng.normal(size=8)
    priors = LinearPriors(*map(np.array, (1.0, 0.5, 1.0, 0.3)), **fixed)
    data = {"features": x, "y": y, "priors": priors, "basis": Basis.fit(x)}
    drawn = exact_draws(data, 20_000, rng)

    axes = {"noise": np.geomspace(1e-4, 8, 70), "weight_scale": np.geomspace(1e-5, 30, 70)}
    noise, scale = (each.ravel() for each in np.meshgrid(*(axes | fixed).values()))
    kernel = 0.5**2 + scale[:, None, None] ** 2 * (x @ x.T)
    covariance = kernel + noise[:, None, None] ** 2 * np.eye(8)
    dual = np.linalg.solve(covariance, y - 1.0)
    logs = -0.5 * (dual @ (y - 1.0) + np.linalg.slogdet(covariance)[1])
    logs += stats.halfnorm.logpdf(noise) + np.log(noise)
    logs += stats.norm.logpdf(np.log(scale / 0.3), scale=WEIGHT_SCALE_SPREAD)
    shares = np.exp(logs) / np.exp(logs).sum()
    weight = scale**2 * (dual @ x[:, 0])
    variance = scale**2 - scale**4 * (np.linalg.solve(covariance, x[:, 0]) @ x[:, 0])

    found = (
        drawn["noise"],
        np.log(drawn["weight_scale"]),
        drawn["intercept"],
        drawn["weights"][:, 0],
    )
    expected = noise, np.log(scale), 1.0 + 0.5**2 * dual.sum(axis=1), weight
    np.testing.assert_allclose(np.mean(found, axis=1), np.array(expected) @ shares, atol=0.02)
    assert np.mean(found[3] ** 2) == pytest.approx(shares @ (variance + weight**2), rel=0.05)


def test_the_grid_resolves_a_sharp_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50_000, 2))
    x, y = x - x.mean(axis=0), x[:, 0] + 1e-3 * rng.normal(size=50_000)
    priors = LinearPriors(*map(np.array, (0.0, 5.0, 1.0, 1.0)))
    data = {"features": x, "y": y, "priors": priors, "basis": Basis.fit(x)}
    logs = np.log(exact_draws(data, 2000, rng)["noise"] / 1e-3)
    assert logs.std() == pytest.approx(100_000**-0.5, rel=0.05)
    assert abs(logs.mean()) < 3 * logs.std()


def test_scale_errors_turn_a_normal_into_students_t():
    below = stats.norm.cdf(stats.t(5).ppf(0.95) / scale_errors(5, 200))
    assert below.mean() == pytest.approx(0.95, abs=0.002)


@pytest.mark.parametrize(
    "prior",
    [GaussianMixture([0.7, 0.3], [0.0, 2.0], [0.3, 1.0]), Binned([-1, 0, 3], np.log([3.0, 1.0]))],
    ids=["mixture", "bins"],
)
def test_a_measured_label_integrates_over_the_true_one(prior):
    loc, scale, error, y = np.array([[0.5, 2.5], [0.8, 0.8], [0.3, 1.0], [-0.2, 4.0]])
    grid = np.arange(-6, 9, 0.002)[:, None] + 0.001
    true = np.column_stack(
        [Shifted(NUMPY, at + 0 * grid[:, 0], scale[:1], prior).log_prob(grid[:, 0]) for at in loc]
    )
    mass, measured = 0.002 * np.exp(true), Measured(NUMPY, loc, scale, prior, error)
    density, below = (np.sum(mass * f(y, grid, error), 0) for f in (stats.norm.pdf, stats.norm.cdf))
    np.testing.assert_allclose(measured.log_prob(y), np.log(density), atol=1e-4)
    many = Measured(NUMPY, np.tile(loc, (4000, 1)), scale, prior, error)
    share = np.mean(many.sample(np.random.default_rng(0)) <= y, axis=0)
    np.testing.assert_allclose(share, below, atol=4 * 0.5 / np.sqrt(4000))


def test_true_labels_lose_the_errors_and_keep_their_shape():
    rng = np.random.default_rng(0)
    true, errors = rng.exponential(size=3000), rng.uniform(0.2, 0.8, 3000)
    y, bounds = rng.normal(true, errors), np.array([0, np.inf])
    found, _ = true_labels(y, errors, np.ones(3000), bounds)
    assert found.min() > 0
    assert stats.wasserstein_distance(found, true) < stats.wasserstein_distance(y, true) / 2


def test_true_vector_labels_have_the_true_covariance():
    rng, covariance = np.random.default_rng(0), np.array([[1.0, 8.0], [8.0, 100.0]])
    errors = np.tile([0.7, 3.0], (5000, 1))
    y = rng.normal(rng.multivariate_normal([0, 5], covariance, 5000), errors)
    found, _ = true_labels(y, errors, np.ones(5000), None)
    np.testing.assert_allclose(np.cov(found.T), covariance, rtol=0.08)
