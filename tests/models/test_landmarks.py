import gpytorch
import numpy as np
import pytest
import torch

from bpd_models.features.landmarks import KernelExpansion, Landmarks, place_landmarks

RNG = np.random.default_rng(0)
POINTS, LENGTHS = RNG.normal(size=(60, 3)), np.array([0.8, 1.5, 3.0])
SIZES = np.array([1, 1, 5, 30_000, 1, 700, 2])
OFFSETS = np.r_[0, np.cumsum(SIZES)]
X, WEIGHTS = RNG.normal(size=(OFFSETS[-1], 3)), 1e60 * RNG.uniform(0.1, 2.0, OFFSETS[-1])
MODULES = {"rbf": gpytorch.kernels.RBFKernel, "matern": gpytorch.kernels.MaternKernel}


def values_of(module, x):
    with torch.no_grad():
        return module(torch.tensor(x), torch.tensor(POINTS)).to_dense().numpy()


def means_of(values, weights):
    parts = zip(np.split(values, OFFSETS[1:-1]), np.split(weights, OFFSETS[1:-1]), strict=True)
    return np.array([np.average(part, axis=0, weights=share) for part, share in parts])


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_stock_kernels_equal_gpytorch(name, weights):
    module = MODULES[name](ard_num_dims=3).double()
    module.lengthscale = torch.tensor(LENGTHS)
    values, landmarks = values_of(module, X), Landmarks.at(POINTS, LENGTHS, name)
    np.testing.assert_allclose(landmarks.features(X[:50]), values[:50], atol=1e-12)
    scaled = landmarks.module()(torch.tensor(X[:50] / LENGTHS), torch.tensor(POINTS / LENGTHS))
    np.testing.assert_allclose(scaled.to_dense(), values[:50], atol=1e-7)

    shares = np.ones(len(X)) if weights is None else weights
    means = landmarks.sums(X, OFFSETS, weights) / np.add.reduceat(shares, OFFSETS[:-1])[:, None]
    np.testing.assert_allclose(means, means_of(values, shares), atol=2e-6)


@pytest.mark.parametrize("name", MODULES)
def test_a_gpu_gives_the_same_sums(name, cuda):
    landmarks = Landmarks.at(POINTS, 1.5, name)
    for features in (landmarks, KernelExpansion(landmarks, np.cos(POINTS))):
        there, here = (features.sums(X, OFFSETS, WEIGHTS, device) for device in (cuda, "cpu"))
        np.testing.assert_allclose(there, here, rtol=1e-5)


def test_any_gpytorch_kernel_serves_and_is_frozen():
    module = (gpytorch.kernels.RQKernel() + gpytorch.kernels.LinearKernel()).double()
    expected, landmarks = means_of(values_of(module, X), WEIGHTS), Landmarks.at(POINTS, 1.0, module)
    module.kernels[0].lengthscale = 9.0
    sums = landmarks.sums(X, OFFSETS, WEIGHTS)
    np.testing.assert_allclose(sums / np.add.reduceat(WEIGHTS, OFFSETS[:-1])[:, None], expected)


@pytest.mark.parametrize("name", MODULES)
def test_far_samples_vanish(name):
    sums = Landmarks.at(POINTS, 1.0, name).sums(1e200 * X, OFFSETS, None)
    np.testing.assert_array_equal(sums, 0.0)


def test_narrow_kernels_keep_their_accuracy():
    x = POINTS[np.arange(len(X)) % len(POINTS)] + 0.01 * X
    landmarks = Landmarks.at(POINTS, 0.01)
    expected = means_of(landmarks.features(x), np.ones(len(x)))
    np.testing.assert_allclose(
        landmarks.sums(x, OFFSETS, None) / SIZES[:, None], expected, atol=1e-9
    )


def test_landmarks_find_the_clusters():
    centres = np.array([[-9.0, 0.0], [0.0, 9.0], [9.0, 0.0]])
    found = place_landmarks(centres[np.arange(3000) % 3] + X[:3000, :2], np.arange(3000), 3, seed=0)
    np.testing.assert_allclose(found[np.argsort(found[:, 0])], centres, atol=0.2)


@pytest.mark.parametrize(
    ("length", "kernel", "message"),
    [(0.0, "rbf", "must be positive"), (1.0, "cosine", "'cosine'"), (1.0, np.exp, "instance")],
)
def test_bad_kernels_are_named(length, kernel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Landmarks.at(POINTS, length, kernel)
