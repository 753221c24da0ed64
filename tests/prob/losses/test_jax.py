"""The JAX losses against the torch ones, under `jit`, `grad` and `vmap`."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

from bpd_prob import jax_losses, losses
from bpd_prob.priors import Binned, GaussianMixture

RNG = np.random.default_rng(0)
LABELS = (100 + np.maximum(RNG.gamma(2.0, size=(400, 12)), 1)).astype(np.float32)
BINS, MIXTURE = Binned.fit(LABELS[:, 0]), GaussianMixture.fit(LABELS[:, 0])
PAIRS = GaussianMixture.fit(LABELS[:, :2], n_components=2)
CASES = {
    "gai": (0, partial(jax_losses.gai, prior=MIXTURE), partial(losses.GAILoss, MIXTURE)),
    "vector gai": (slice(2), partial(jax_losses.gai, prior=PAIRS), partial(losses.GAILoss, PAIRS)),
    "bni": (0, partial(jax_losses.bni, prior=BINS), partial(losses.BNILoss, BINS)),
    "bmc": (0, partial(jax_losses.bmc, labels=LABELS[:32, 0]), losses.BMCLoss),
    "laplace bmc": (
        slice(2),
        partial(jax_losses.bmc, labels=LABELS[:32, :2], family="laplace"),
        partial(losses.BMCLoss, family="laplace"),
    ),
    "long bmc": (slice(12), partial(jax_losses.bmc, labels=LABELS[:32]), losses.BMCLoss),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_equal_those_of_torch(case):
    columns, function, build = CASES[case]
    y, loss = LABELS[:32, columns], build(noise=0.7, reduction="none")
    pred = torch.tensor(y + RNG.normal(size=y.shape).astype(np.float32), requires_grad=True)
    (expected := loss(pred, torch.tensor(y))).sum().backward()
    rowwise = jax.vmap(jax.value_and_grad(function, (0, 2)), (0, 0, None))
    values, (by_pred, by_noise) = jax.jit(rowwise)(pred.detach().numpy(), y, 0.7)
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(by_pred, pred.grad, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(0.7 * by_noise.sum(), loss.noise_scale.log_factor.grad[0], rtol=1e-3)


def test_bmc_takes_the_batch_and_a_noise_for_each_row():
    y, noise = LABELS[:32, 0], np.linspace(0.5, 2, 32, dtype=np.float32)
    tensors = map(torch.tensor, (y + 1, y))
    expected = losses.BMCLoss(reduction="none")(*tensors, noise=torch.tensor(noise))
    np.testing.assert_allclose(jax.jit(jax_losses.bmc)(y + 1, y, noise), expected, atol=1e-4)


def test_the_histogram_loss_equals_that_of_torch():
    bins, y = jax_losses.SoftBins.of(BINS), LABELS[:32, 0]
    logits = torch.tensor(
        RNG.normal(size=(32, bins.n_outputs)).astype(np.float32), requires_grad=True
    )
    (
        expected := losses.HistogramLoss(BINS, reduction="none")(logits, torch.tensor(y))
    ).sum().backward()
    rowwise = jax.vmap(jax.value_and_grad(partial(jax_losses.histogram, bins=bins)))
    values, gradient = jax.jit(rowwise)(logits.detach().numpy(), y)
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-4)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: jax_losses.gai(y[:, None], y, 1.0, MIXTURE), "must be equal"),
        (lambda y: jax_losses.gai(y, y, 1.0, PAIRS), "2 label dimensions"),
        (lambda y: jax_losses.bni(y, y, 1.0, MIXTURE), "Binned"),
        (lambda y: jax_losses.bmc(y[0], y[0], 1.0), "labels="),
        (lambda y: jax_losses.histogram(y, y, BINS), "SoftBins.of"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(LABELS[:5, 0])
