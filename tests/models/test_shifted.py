"""The shifted likelihood against quadrature, for every kind of prior."""

import numpy as np
import pytest
from scipy import stats

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.boxes import Boxes, Grid
from bpd_models.likelihoods.reweighted import Reweighted, condensed, density_ratio
from bpd_models.likelihoods.shifted import Shifted, ShiftedForFitting, knots_for
from bpd_models.priors import Binned, Empirical, GaussianMixture, Independent, Uniform

MIXTURE = GaussianMixture([0.3, 0.7], [-1.0, 2.0], [0.25, 1.0])
BINNED = Binned([-2.0, 0.0, 0.5, 3.0], [0.0, 2.0, -1.0])
COVARIANCES = [[[1.0, 0.6], [0.6, 0.5]], [[0.3, -0.1], [-0.1, 2.0]]]
SCALAR = {
    "flat": None,
    "mixture": MIXTURE,
    "bounded mixture": GaussianMixture([0.3, 0.7], [-1.0, 2.0], [0.25, 1.0], bounds=(-1, 2)),
    "binned": BINNED,
    "uniform": Uniform(-1, 3),
    "empirical": Empirical([0.0, 1.0], smooth=MIXTURE),
}
VECTOR = {
    "flat": None,
    "mixture": GaussianMixture([0.4, 0.6], [[0.0, 1.0], [2.0, -1.0]], COVARIANCES),
    "uniform": Uniform([-1, 0], [1, 3]),
    "independent": Independent((BINNED, MIXTURE)),
    "grid": Grid((BINNED.edges, np.array([-1.0, 1.0, 2.0])), np.log([[1, 5], [9, 1], [2, 2]])),
}
N_SAMPLES = 4000
# The quadrature's error, in probability and in standard deviations.
CELL_ERROR = 1e-3


def cdf(dist, y):
    columns = zip(dist.marginals, np.reshape(y, (len(y), -1)).T, strict=True)
    return np.transpose([part.cdf(column) for part, column in columns]).reshape(y.shape)


@pytest.mark.parametrize("prior", SCALAR.values(), ids=SCALAR)
def test_scalar_density_cdf_moments_and_samples_agree(prior):
    step = 1e-3
    y = np.arange(-8, 8, step) + step / 2

    def at(n):
        return Shifted(NUMPY, np.full((1, n), 0.4), np.array([[0.9]]), prior)

    mass = np.exp(at(len(y)).log_prob(y)[0]) * step
    mean = mass @ y
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    moments = [mean, mass @ (y - mean) ** 2]
    np.testing.assert_allclose(np.ravel(at(1).moments()), moments, atol=2 * CELL_ERROR)
    np.testing.assert_allclose(cdf(at(len(y)), y + step / 2), np.cumsum(mass), atol=CELL_ERROR)
    drawn = at(N_SAMPLES).sample(np.random.default_rng(0))[0]
    assert stats.kstest(cdf(at(N_SAMPLES), drawn), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("loc", [-300.0, -25.0, -9.0, 0.4, 9.0, 25.0, 300.0])
def test_a_truncated_cdf_is_accurate_however_far_the_evidence_is(loc):
    prior = GaussianMixture([1.0], [0.0], [1.0], bounds=(-1, 2))
    sd, levels = 0.5**0.5, np.r_[1e-4, 0.01, 0.3, 0.5, 0.9, 0.9999]
    y = stats.truncnorm((-1 - loc / 2) / sd, (2 - loc / 2) / sd, loc / 2, sd).ppf(levels)
    found = cdf(Shifted(NUMPY, np.full(len(y) + 2, loc), np.ones(1), prior), np.r_[-3, y, 5])
    np.testing.assert_allclose(found, np.r_[0, levels, 1], atol=2 * CELL_ERROR)
    np.testing.assert_allclose([found[1], 1 - found[-2]], 1e-4, rtol=0.1)


@pytest.mark.parametrize("scale", [1e-5, 0.1, 1.0, 30.0])
@pytest.mark.parametrize("loc", [0.0, -4.0, 20.0])
def test_a_normal_prior_gives_the_normal_posterior_at_any_distance_and_width(loc, scale):
    product = Shifted(NUMPY, np.array([loc]), np.array([scale]), GaussianMixture([1], [0], [1]))
    exact, levels = (
        stats.norm(loc / (1 + scale**2), scale / np.hypot(1, scale)),
        np.r_[0.01, 0.5, 0.95],
    )
    found = np.r_[product.marginals[0].quantiles(levels, 0.0)[:, 0], product.moments()[0]]
    np.testing.assert_allclose(found, [*exact.ppf(levels), exact.mean()], atol=0.02 * exact.std())


@pytest.mark.parametrize("scale", [1e-6, 1.0])
def test_a_prior_that_is_flat_for_a_million_units_leaves_the_evidence_alone(scale):
    product = Shifted(NUMPY, np.array([-3.0, 2.0]), np.array([scale]), Uniform(-1e6, 1e6))
    mean, variance = product.moments()
    np.testing.assert_allclose(mean, [-3, 2], atol=10 * CELL_ERROR * scale, rtol=0)
    np.testing.assert_allclose(variance, scale**2, rtol=0.02)


@pytest.mark.parametrize("prior", VECTOR.values(), ids=VECTOR)
def test_vector_density_marginals_and_samples_agree(prior):
    step, kind = 0.05, Boxes if isinstance(prior, Grid) else Shifted
    axis = np.arange(-6, 6, step) + step / 2
    y = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)

    def at(n):
        return kind(NUMPY, np.tile([0.4, 0.8], (1, n, 1)), np.array([[[0.9, 0.6]]]), prior)

    mass = np.exp(at(len(y)).log_prob(y)[0]) * step**2
    mean = mass @ y
    covariance = (y - mean).T * mass @ (y - mean)
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(np.squeeze(at(1).moments()), [mean, np.diag(covariance)], atol=2e-3)
    np.testing.assert_allclose(cdf(at(1), np.full((1, 2), 0.5))[0], mass @ (y < 0.5), atol=2e-3)
    drawn = at(N_SAMPLES).sample(np.random.default_rng(0))[0]
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=4 / np.sqrt(N_SAMPLES))
    np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=5 / np.sqrt(N_SAMPLES))


def test_boxes_in_three_dimensions_reduce_to_independent_cells():
    priors = (BINNED, Binned([0, 1, 3], [1, 0]), Binned([-4, -3, 0, 1, 2], [1, 0, 2, 0]))
    a, b, c = (prior.log_density for prior in priors)
    grid = Grid(tuple(prior.edges for prior in priors), a[:, None, None] + b[:, None] + c)
    loc, y = np.random.default_rng(0).uniform(0, 2, (2, 4, 3))
    boxes = Boxes(NUMPY, loc[None], np.array(0.7), grid)
    cells = Shifted(NUMPY, loc[None], np.array(0.7), Independent(priors))
    np.testing.assert_allclose(boxes.log_prob(y), cells.log_prob(y))
    np.testing.assert_allclose(boxes.moments(), cells.moments(), atol=CELL_ERROR)


@pytest.mark.parametrize("prior", [MIXTURE, BINNED])
@pytest.mark.parametrize("noise", [0.1, 1.0, 5.0])
def test_the_table_reproduces_the_normaliser(prior, noise):
    y = prior.sample(500, 0)
    loc, scale = y + noise * np.random.default_rng(1).normal(size=500), np.array([noise])
    tabulated = ShiftedForFitting(NUMPY, loc, scale, prior, knots=knots_for(noise))
    exact = Shifted(NUMPY, loc, scale, prior).log_prob(y)
    np.testing.assert_allclose(tabulated.log_prob(y), exact, atol=2e-3)


def test_keeping_the_own_label_is_a_softmax_over_the_candidates():
    prior, y, loc = Empirical([0.0, 1.0, 3.0]), np.array([2.0]), np.array([1.5])
    fitting = ShiftedForFitting(NUMPY, loc, np.ones(1), prior, own_share=np.array(1 / 4))
    kernel = stats.norm.pdf([2.0, 0.0, 1.0, 3.0], 1.5)
    np.testing.assert_allclose(
        fitting.log_prob(y) - prior.log_prob(y), np.log(kernel[0] / kernel.mean())
    )


def test_reweighting_a_normal_posterior_recovers_the_evidence():
    # Evidence Normal(0.6, 0.5²) under a standard normal prior gives Normal(0.48, 0.2).
    noise = np.sqrt(0.2)
    ratio = density_ratio(Uniform(-4, 4), GaussianMixture([1], [0], [1]), noise, floor=1e-9)
    moments = Reweighted(NUMPY, np.array([0.48]), np.array([noise]), ratio).moments()
    np.testing.assert_allclose(np.ravel(moments), [0.6, 0.25], atol=2e-3)


@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_a_few_draws_keep_the_moments_of_all(spread):
    rng = np.random.default_rng(0)
    loc = rng.normal(size=50) + spread * rng.normal(size=(200, 50))
    scale = rng.uniform(0.5, 1, loc.shape)
    few, widths = condensed(loc, scale)
    np.testing.assert_allclose(few.mean(axis=0), loc.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(few.std(axis=0), loc.std(axis=0), atol=1e-9)
    np.testing.assert_allclose(np.mean(widths**2, axis=0), np.mean(scale**2, axis=0))
