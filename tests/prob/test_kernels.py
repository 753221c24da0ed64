import gpytorch
import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import rbf_kernel

import bpd_prob as bp
from bpd_prob.kernels import BagKernel

RNG = np.random.default_rng(0)
Y = RNG.normal(size=14)
SAMPLES = [RNG.normal(y, 1.0, (size, 2)) for y, size in zip(Y, RNG.integers(1, 9, 14), strict=True)]
WEIGHTS = [RNG.uniform(0.5, 2.0, len(x)) for x in SAMPLES]
BAGS = bp.Bags(SAMPLES, weights=WEIGHTS)


def double_sums(length):
    pairs = [(x, w / w.sum()) for x, w in zip(SAMPLES, WEIGHTS, strict=True)]
    gamma = 0.5 / length**2
    return np.array([[v @ rbf_kernel(a, b, gamma) @ w for b, w in pairs] for a, v in pairs])


def base_kernel(length=1.3):
    kernel = gpytorch.kernels.RBFKernel().double()
    kernel.lengthscale = torch.tensor(length, dtype=torch.float64)
    return kernel


class BagGP(gpytorch.models.ExactGP):
    def __init__(self, kernel, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood().double())
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


def test_an_exact_gp_predicts_new_bags_by_the_double_sum():
    kernel = BagKernel(base_kernel())
    model = BagGP(kernel, kernel.add(BAGS[:10]), torch.tensor(Y[:10])).eval()
    with torch.no_grad():
        predicted = model(kernel.add(BAGS[10:]))
        mean, variance = predicted.mean, predicted.variance
    gram = double_sums(1.3)
    gain = gram[10:, :10] @ np.linalg.inv(
        gram[:10, :10] + model.likelihood.noise.item() * np.eye(10)
    )
    np.testing.assert_allclose(mean, gain @ Y[:10])
    np.testing.assert_allclose(variance, np.diag(gram[10:, 10:] - gain @ gram[:10, 10:]))


def test_gradients_reach_the_base_kernel():
    kernel = BagKernel(base_kernel())
    kernel(kernel.add(BAGS)).to_dense().sum().backward()
    raw = kernel.base_kernel.raw_lengthscale
    expected = (double_sums(1.3 + 1e-6).sum() - double_sums(1.3 - 1e-6).sum()) / 2e-6
    assert (raw.grad / torch.sigmoid(raw)).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("landmarks", [None, np.vstack(SAMPLES)], ids=["exact", "landmarks"])
def test_matrix_and_diagonal_equal_the_double_sum(landmarks):
    kernel = BagKernel(base_kernel(), landmarks)
    x, gram = kernel.add(BAGS), double_sums(1.3)
    with torch.no_grad():
        np.testing.assert_allclose(kernel(x[[3, 1]], x).to_dense(), gram[[3, 1]], atol=1e-8)
        np.testing.assert_allclose(kernel(x, diag=True), np.diag(gram), atol=1e-8)


def test_bad_inputs_are_refused():
    kernel = BagKernel(base_kernel())
    with pytest.raises(ValueError, match="blank cells"):
        kernel.add([np.array([[np.nan, 1.0]])])
    huge = kernel.add([np.zeros((100_001, 2))])
    with pytest.raises(ValueError, match="what its add"):
        kernel(huge + 0.5).to_dense()
    with pytest.raises(ValueError, match="pass landmarks="):
        kernel(huge).to_dense()
