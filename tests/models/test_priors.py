"""Identities that every label prior obeys, checked by quadrature and simulation."""

import numpy as np
import pytest
from scipy import special, stats

from bpd_models.backend import NUMPY, map_arrays, torch_ops
from bpd_models.priors import Binned, Categorical, Empirical, GaussianMixture, Independent, Uniform

SCALAR = {
    "mixture": GaussianMixture([0.3, 0.7], [-1.0, 2.0], [0.25, 1.0]),
    "bounded mixture": GaussianMixture([0.3, 0.7], [-1.0, 2.0], [0.25, 1.0], bounds=(-1, None)),
    "binned": Binned([-2.0, 0.0, 0.5, 3.0], [0.0, 2.0, -1.0]),
    "uniform": Uniform(-1, 3),
}
COVARIANCES = np.array([[[1.0, 0.6], [0.6, 0.5]], [[0.3, -0.1], [-0.1, 2.0]]])
MIXTURE = GaussianMixture([0.4, 0.6], [[0.0, 1.0], [2.0, -1.0]], COVARIANCES)
STEP = 1e-3
GRID = np.arange(-12, 12, STEP) + STEP / 2

scalar_priors = pytest.mark.parametrize("prior", SCALAR.values(), ids=SCALAR)


@scalar_priors
def test_density_moments_and_cdf_agree_with_quadrature(prior):
    mass = np.exp(prior.log_prob(GRID)) * STEP
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    assert prior.mean == pytest.approx(mass @ GRID, abs=1e-5)
    assert prior.std == pytest.approx(np.sqrt(mass @ (GRID - prior.mean) ** 2), abs=1e-5)
    np.testing.assert_allclose(prior.cdf(GRID + STEP / 2), np.cumsum(mass), atol=3e-6)


@scalar_priors
def test_normaliser_is_the_integral(prior):
    loc, scale = np.array([-3.0, 0.2, 5.0]), np.array([0.7, 0.1, 2.0])
    terms = stats.norm.logpdf(GRID[:, None], loc, scale) + prior.log_prob(GRID)[:, None]
    expected = special.logsumexp(terms, axis=0) + np.log(STEP)
    np.testing.assert_allclose(prior.log_normaliser(NUMPY, loc, scale), expected, atol=1e-5)


@scalar_priors
def test_quantiles_invert_the_cdf_and_samples_follow_it(prior):
    levels = np.array([1e-4, 0.2, 0.5, 0.99])
    np.testing.assert_allclose(prior.cdf(prior.quantile(levels)), levels, atol=1e-9)
    assert stats.kstest(prior.sample(2000, 0), prior.cdf).pvalue > 1e-3


@scalar_priors
def test_standardising_and_binning_keep_the_masses(prior):
    y = np.array([-0.5, 0.25, 2.5])
    np.testing.assert_allclose(prior.standardised(2.0, 5.0).cdf((y - 2) / 5), prior.cdf(y))
    np.testing.assert_allclose(prior.to_binned([-20, *y, 20]).cdf(y), prior.cdf(y), atol=3e-6)
    own = prior.to_binned()
    assert np.isfinite(own.log_density).all()
    np.testing.assert_allclose(own.cdf(GRID), prior.cdf(GRID), atol=2e-3)


@scalar_priors
def test_normaliser_has_exact_gradients_on_torch(prior):
    import torch

    moved = map_arrays(torch.as_tensor, prior)
    inputs = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in ([-4, 0.3], [0.6])]
    assert torch.autograd.gradcheck(lambda *xs: moved.log_normaliser(torch_ops(), *xs), inputs)


@pytest.mark.parametrize("shape", [(), (2,), (5, 1), (5, 2)])
def test_vector_normalisers_match_the_dense_formulas_for_every_shape_of_noise(shape):
    rng = np.random.default_rng(0)
    loc, scale, labels = (
        rng.normal(size=(5, 2)),
        rng.uniform(0.3, 2, shape),
        rng.normal(size=(7, 2)),
    )
    gai, bmc = [], []
    for at, sd in zip(loc, np.broadcast_to(scale, loc.shape), strict=True):
        parts = zip(MIXTURE.means, COVARIANCES + np.diag(sd**2), strict=True)
        gai.append(MIXTURE.weights @ [stats.multivariate_normal(*part).pdf(at) for part in parts])
        bmc.append(stats.norm.pdf(labels, at, sd).prod(axis=1).mean())
    np.testing.assert_allclose(MIXTURE.log_normaliser(NUMPY, loc, scale), np.log(gai))
    np.testing.assert_allclose(Empirical(labels).log_normaliser(NUMPY, loc, scale), np.log(bmc))


@pytest.mark.parametrize(
    "prior", [MIXTURE, Uniform([0, 1], [2, 5]), Independent((SCALAR["binned"], SCALAR["mixture"]))]
)
def test_vector_samples_have_the_stated_moments_in_any_units(prior):
    shift, scale = np.array([1.0, -2.0]), np.array([10.0, 0.1])
    moved, drawn = prior.standardised(shift, scale), (prior.sample(20_000, 0) - shift) / scale
    assert np.all(np.abs(drawn.mean(axis=0) - moved.mean) < 4 * moved.std / np.sqrt(20_000))
    np.testing.assert_allclose(drawn.std(axis=0), moved.std, rtol=0.03)
    np.testing.assert_allclose(moved.log_prob(drawn[:9]), prior.log_prob(shift + scale * drawn[:9]))


def test_empirical_is_its_points_except_where_a_density_is_needed():
    prior = Empirical([3.0, 1.0, 2.0], weights=[2, 1, 1])
    assert prior.cdf([0.5, 2.0, 3.0]).tolist() == [0.0, 0.5, 1.0]
    assert prior.quantile([0.1, 0.9]).tolist() == [1.0, 3.0]
    assert set(prior.sample(100, 0)) == {1.0, 2.0, 3.0}
    assert np.isfinite(prior.log_prob([1.7, 50.0])).all()


def test_categorical_keeps_unseen_classes_possible():
    prior = Categorical.fit([0, 0, 2], n_classes=4)
    np.testing.assert_allclose(prior.probs, np.array([2.25, 0.25, 1.25, 0.25]) / 4)
    np.testing.assert_allclose(prior.log_prob(np.array([1])), np.log(1 / 16))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianMixture([1], [0], [-1]), "positive definite"),
        (lambda: GaussianMixture([1, 1], [0], [1]), "2 weights need"),
        (lambda: GaussianMixture([-1], [0], [1]), "non-negative"),
        (lambda: Binned([0, 2, 1], [0, 0]), "increase"),
        (lambda: Binned([0, 1], [0, 0]), "1 cells"),
        (lambda: Uniform(1, 1), "low < high"),
        (lambda: Uniform(0, None), "finite"),
        (lambda: MIXTURE.cdf(0.0), "scalar labels"),
        (lambda: SCALAR["binned"].quantile(50), "between 0 and 1"),
        (lambda: Categorical.fit([0.5]), "indices"),
        (lambda: Categorical.fit([3], n_classes=2), "class 3"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
