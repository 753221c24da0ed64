"""Learning: the debiased line, the noise, units, small batches and the two warnings."""

import numpy as np
import pytest
import torch
from torch import nn

from bpd_prob.losses import BMCLoss, GAILoss, LossWarning
from bpd_prob.priors import GaussianMixture


def line_data(n, seed=0):
    """x = y − ε: least squares gives slope 0.8, and the balanced answer is 1."""
    rng = np.random.default_rng(seed)
    y = rng.gamma(2.0, size=(n, 1))
    x = y - rng.normal(scale=0.7, size=(n, 1))
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def line():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 0.8)
    nn.init.constant_(model.bias, 0.4)
    return model


def train(model, loss, batches, parameters, lr=0.03, accumulate=1):
    optimiser = torch.optim.Adam(parameters, lr=lr)
    for step, (x, y) in enumerate(batches, 1):
        loss(model(x), y).backward()
        if step % accumulate == 0:
            optimiser.step()
            optimiser.zero_grad()


def test_training_recovers_the_balanced_line_and_the_noise(make_loss):
    model, loss = line(), make_loss()
    train(model, loss, [line_data(1500)] * 60, [*model.parameters(), *loss.parameters()])
    assert model.weight.item() == pytest.approx(1.0, abs=0.07)
    assert loss.noise.item() == pytest.approx(0.7, abs=0.15)


@pytest.mark.parametrize("size", [1, 2])
def test_bmc_learns_from_tiny_batches(size):
    x, y = line_data(1000 * size)
    model, loss = line(), BMCLoss()
    nn.init.constant_(model.weight, 0.6)
    batches = zip(x.split(size), y.split(size), strict=True)
    train(model, loss, batches, [*model.parameters(), *loss.parameters()], lr=0.01)
    assert model.weight.item() == pytest.approx(1.0, abs=0.12)


@pytest.mark.parametrize("fused", [True, False])
def test_bmc_tops_up_with_recent_labels_and_eval_freezes_them(fused):
    loss = BMCLoss(noise=1.0, memory=3, reduction="none", fused=fused)
    for label in (9.0, 1.0, 2.0):
        loss(torch.zeros(1), torch.tensor([label]))
    expected = BMCLoss(noise=1.0, reduction="none")(torch.zeros(3), torch.tensor([3.0, 2.0, 1.0]))
    loss.eval()
    for _ in range(2):
        torch.testing.assert_close(loss(torch.zeros(1), torch.tensor([3.0])), expected[:1])


def test_validation_before_training_leaves_bmc_untouched():
    loss = BMCLoss().eval()
    assert loss(*line_data(64)).isfinite()
    assert not len(loss.memory.labels())
    assert not loss.noise_scale.settled


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("shift", "scale"), [(0.0, 1e-9), (0.0, 1e9), (2.0**17, 1.0)])
def test_units_do_not_matter_in_float32(make_loss, shift, scale, fused):
    # Multiples of 1/64 are exact in float32 after the shift, so any error is the loss's own.
    x, y = (torch.round(64 * values) / 64 for values in line_data(700))
    results = []
    for a, b in [(0.0, 1.0), (shift, scale)]:
        loss, pred = make_loss(a, b, fused=fused), (a + b * x).requires_grad_()
        value = loss(pred, a + b * y)
        value.backward()
        grads = pred.grad * b * len(x), loss.noise_scale.log_factor.grad
        results.append((value, *grads, loss.noise / b))
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4)


def test_noise_stays_positive_under_any_step(make_loss):
    loss = make_loss(noise=1.0)
    nn.init.constant_(loss.noise_scale.log_factor, -1e4)
    assert loss.noise > 0
    assert loss(*line_data(8)).isfinite()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dim", [1, 3])
def test_mse_scale_gives_the_gradient_of_mse_under_a_flat_prior(dim, fused):
    prior = GaussianMixture([1.0], np.zeros((1, dim)), 1e12 * np.eye(dim)[None])
    pred, target = (values.reshape(-1, dim) for values in line_data(12))
    pred.requires_grad_()
    scaled, plain = (GAILoss(prior, 7.0, mse_scale=flag, fused=fused) for flag in (True, False))
    found = torch.autograd.grad(scaled(pred, target), (pred, *scaled.parameters()))
    expected = (
        *torch.autograd.grad(nn.functional.mse_loss(pred, target), pred),
        *torch.autograd.grad(plain(pred, target), [*plain.parameters()]),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(scaled(pred, target), plain(pred, target) * 98 / dim)


def test_noise_for_each_dimension_starts_from_its_own_labels():
    target = torch.cat([line_data(64)[1], 100 * line_data(64, seed=1)[1]], dim=1)
    loss = BMCLoss(dim=2, per_dimension=True)
    loss(target, target)
    torch.testing.assert_close(loss.noise.float(), target.std(dim=0, correction=0) / 2)


def test_a_noise_left_out_of_the_optimiser_warns_once(make_loss):
    model = line()
    with pytest.warns(LossWarning, match="no optimiser") as caught:
        train(model, make_loss(), [line_data(16)] * 10, model.parameters())
    assert len(caught) == 1


def test_accumulated_gradients_and_a_fixed_noise_do_not_warn():
    model, loss = line(), BMCLoss()
    batches = [line_data(4)] * 200
    train(model, loss, batches, [*model.parameters(), *loss.parameters()], accumulate=64)
    train(model, BMCLoss(noise=1.0, learn_noise=False), batches[:10], model.parameters())


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 100.0), (50.0, 1.0), (-0.2, 0.05)])
def test_targets_off_the_scale_of_the_prior_warn_once(shift, scale):
    x, y = line_data(32)
    loss = GAILoss(GaussianMixture([1.0], [2.0], [2.0]))
    with pytest.warns(LossWarning, match="far off the prior's scale") as caught:
        assert all(loss(x, shift + scale * y).isfinite() for _ in range(3))
    assert len(caught) == 1


def test_a_batch_from_a_spike_is_not_off_scale():
    GAILoss(GaussianMixture([0.7, 0.3], [0.0, 5.0], [1e-6, 4.0]))(torch.ones(64), torch.zeros(64))


def test_one_wild_training_label_sets_neither_the_noise_nor_the_scale():
    x, y = line_data(1000)
    y[-1] = 1e6
    loss = GAILoss(GaussianMixture.fit(y))
    assert loss(x[:64], y[:64]).isfinite()
    assert loss.noise < 2
