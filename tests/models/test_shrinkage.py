import numpy as np
import pytest
import torch

from bpd_models.backend import NUMPY, map_arrays
from bpd_models.features.landmarks import Landmarks
from bpd_models.programs.shrinkage import SHRINKAGE
from bpd_models.shrinkage.learning import LearningData, ShrinkageNetwork
from bpd_models.shrinkage.posterior import (
    EmbeddingPosterior,
    estimated_covariance,
    kernel_covariance,
    pooled_covariance,
    remaining_variance,
)

L = 6


def dense_predictive(alpha, noise, embedding, size, m0, prior, within):
    """ξ and ν as Law et al. write them. m0 and the prior's R are at u, then at any other z."""
    u, z = slice(L), slice(L if len(m0) > L else 0, None)
    gain = prior[z, u] @ np.linalg.inv(prior[u, u] + within / size)
    xi = alpha @ gain @ (embedding - m0[u]) + alpha @ m0[z]
    return xi, alpha @ (prior[z, z] - gain @ prior[u, z]) @ alpha + noise**2


@pytest.mark.parametrize("n_representers", [0, 3, 9])
@pytest.mark.parametrize("kind", ["rbf", "convolved", "low rank"])
@pytest.mark.parametrize("grouped", [False, True])
def test_fast_shrinkage_equals_the_dense_formulas(n_representers, kind, grouped):
    rng = np.random.default_rng(0)
    points, root = rng.normal(size=(L + n_representers, 2)), rng.normal(size=(L, 2 * L))
    prior = points @ points.T if kind == "low rank" else kernel_covariance(np, kind, points)
    m0, within, eta = rng.normal(size=len(points)), root @ root.T, 0.7
    embeddings, sizes = rng.normal(size=(5, L)), np.array([1, 2.5, 20, 1, 1000])
    alpha = rng.normal(size=n_representers or L)

    posterior = EmbeddingPosterior.fit(m0, prior, within).scaled(eta, 0.4)
    data = {
        "features": posterior.mean(embeddings, sizes),
        "loadings": posterior.loadings,
        "spectrum": posterior.spectrum,
        "size": sizes,
        "outputs": None,
    }
    if grouped:
        data["distinct_sizes"], data["size_index"] = np.unique(sizes, return_inverse=True)
    parameters = {"weights": alpha, "intercept": np.array(0.0), "noise": np.array(0.3)}
    dense = [
        dense_predictive(alpha, 0.3, embedding, size, m0, eta * prior, 0.4 * within)
        for embedding, size in zip(embeddings, sizes, strict=True)
    ]
    fast = SHRINKAGE.likelihood(NUMPY, parameters, data).moments()
    np.testing.assert_allclose(np.transpose(fast), dense, rtol=1e-9)


def test_the_convolved_kernel_is_the_convolution():
    grid, points = np.linspace(-12, 12, 2001), np.array([[0.0], [0.7], [2.0]])
    bumps = np.exp(-0.5 * (grid - points) ** 2)
    convolution = bumps @ bumps.T
    np.testing.assert_allclose(
        kernel_covariance(np, "convolved", points), convolution / convolution[0, 0]
    )


def test_pooled_covariance_is_unbiased_for_small_weighted_bags():
    rng, within = np.random.default_rng(0), np.array([[2.0, 0.8], [0.8, 1.0]])
    bag = np.repeat(np.arange(30_000), np.tile([1, 2, 5], 10_000))
    features = rng.multivariate_normal(np.zeros(2), within, len(bag)) + np.sin(bag)[:, None]
    weights = rng.uniform(0.2, 3.0, len(bag))
    shares = weights / np.bincount(bag, weights)[bag]
    means = np.column_stack([np.bincount(bag, shares * column) for column in features.T])
    sizes, half = 1 / np.bincount(bag, shares**2), rng.random(len(bag)) < 0.5
    pooled = pooled_covariance(np, features[half], means, bag[half], shares[half], sizes)
    np.testing.assert_allclose(pooled, within, atol=0.06)


def test_estimated_covariance_removes_the_sampling_noise():
    rng, sizes = np.random.default_rng(0), np.tile([1.0, 5.0, 200.0], 4000)
    prior, within = np.array([[0.05, 0.02], [0.02, 0.01]]), np.array([[1.0, -0.3], [-0.3, 0.5]])
    true, noise = (rng.multivariate_normal(np.zeros(2), c, len(sizes)) for c in (prior, within))
    estimate = estimated_covariance(true + noise / np.sqrt(sizes)[:, None], sizes, within)
    np.testing.assert_allclose(estimate, prior, rtol=0.08)


@pytest.mark.parametrize("n_representers", [0, 3])
def test_the_differentiable_form_equals_the_diagonal_one(n_representers):
    rng, sizes = np.random.default_rng(0), np.tile([1.0, 4.0, 8.0], 10)
    bag = np.repeat(np.arange(30), sizes.astype(int))
    x, points = rng.normal(size=(len(bag), 2)), rng.normal(size=(L + n_representers, 2))
    labels = rng.normal(size=(30, 1)), np.zeros((30, 1)), np.ones(30), np.arange(30)
    examples = LearningData(x, bag, 1 / sizes[bag], sizes, np.empty((30, 0)), *labels)
    z = points[L:] if n_representers else None
    network = ShrinkageNetwork(
        Landmarks.at(points[:L], 1.5), z, "empirical", "rbf", (0.1, 0.5, 1.0, 1.0)
    )
    with torch.no_grad():
        shrunk, covariance, group = network.shrink(map_arrays(torch.tensor, examples))

    features = Landmarks.at(points, 1.5).features(x)
    means = np.array([features[bag == i].mean(axis=0) for i in range(30)])
    within = pooled_covariance(np, features[:, :L], means[:, :L], bag, examples.shares, sizes)
    prior = 0.1 * kernel_covariance(np, "rbf", points / 1.5)
    posterior = EmbeddingPosterior.fit(means.mean(axis=0), prior, 0.5 * within)
    np.testing.assert_allclose(shrunk, posterior.mean(means[:, :L], sizes), atol=1e-6)
    remaining, loadings = remaining_variance(posterior.spectrum, sizes), posterior.loadings
    expected = np.einsum("ik,nk,jk->nij", loadings, remaining, loadings)
    np.testing.assert_allclose(covariance[group], expected, atol=1e-7)
