"""The conventions of a torch loss: shapes, masks, reductions, state, autocast and compilation."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss
from bpd_prob.priors import Binned, GaussianMixture

NORMAL = GaussianMixture([1.0], [2.0], [2.0])
VECTOR = GaussianMixture([1.0], np.full((1, 3), 2.0), np.eye(3)[None])


def batch(*shape):
    rng = np.random.default_rng(0)
    target = torch.tensor(rng.gamma(2.0, size=shape), dtype=torch.float32)
    return (target + torch.tensor(rng.normal(size=shape)).float() / 2).requires_grad_(), target


@pytest.mark.parametrize("shape", [(24, 1), (2, 1, 3, 4)])
def test_scalar_shapes_and_reductions_agree(make_loss, shape):
    pred, target = batch(*shape)
    flat = make_loss(reduction="none")(pred.reshape(-1), target.reshape(-1))
    torch.testing.assert_close(make_loss(reduction="none")(pred, target), flat.reshape(shape))
    for reduction, expected in [("sum", flat.sum()), ("mean", flat.mean())]:
        loss = make_loss(reduction=reduction)
        found = loss(pred, target)
        torch.testing.assert_close(found, expected)
        gradients = (torch.autograd.grad(v, pred, retain_graph=True) for v in (found, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 4), (2, 3, 4)])
def test_masked_pixels_count_for_nothing(make_loss, mask_shape):
    pred, target = batch(2, 1, 3, 4)
    valid = target > 1
    target = target.where(valid, torch.nan)
    found = make_loss()(pred, target, valid.reshape(mask_shape))
    expected = make_loss()(pred[valid], target[valid])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, pred) for v in (found, expected)))
    each = make_loss(reduction="none")(pred, target, valid)
    assert each.shape == pred.shape
    assert not each[~valid].any()


@pytest.mark.parametrize(
    "kind", [lambda **kw: GAILoss(VECTOR, **kw), lambda **kw: BMCLoss(dim=3, **kw)]
)
def test_per_pixel_vectors_with_a_mask_and_predicted_noise(kind):
    pred, target = batch(2, 3, 4, 5)
    valid, noise = target[:, 0] > 1, 0.5 + target[:, :1]
    rows = [values.movedim(1, -1)[valid] for values in (pred, target, noise)]
    found = kind(reduction="none")(pred, target, valid, noise)
    torch.testing.assert_close(found[valid], kind(reduction="none")(*rows[:2], noise=rows[2]))


def test_a_fully_masked_batch_gives_zero_with_gradients(make_loss):
    (pred, target), loss = batch(2, 1, 2, 2), make_loss()
    value = loss(pred, target, target < 0)
    assert value == 0
    assert not any(g.any() for g in torch.autograd.grad(value, (pred, *loss.parameters())))


def test_integer_labels(make_loss):
    pred, target = batch(16)
    torch.testing.assert_close(make_loss()(pred, target.long()), make_loss()(pred, target.floor()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, t: BMCLoss()(p[:, None], t), "never broadcast"),
        (lambda p, t: BMCLoss()(t, p), r"loss\(pred, target\)"),
        (lambda p, t: BMCLoss()(p.view(2, 2, 3), t.view(2, 2, 3)), "dim=1"),
        (lambda p, t: BMCLoss()(p, t / 0), "mask="),
        (lambda p, t: BMCLoss()(p, t, t[:, None] > 0), "mask has shape"),
        (lambda p, t: BMCLoss()(p, t, t), "boolean"),
        (lambda p, t: BMCLoss()(p, t, noise=t[:, None]), "noise has shape"),
        (lambda p, t: BMCLoss()(p, t, noise=-t), "positive"),
        (lambda p, t: GAILoss(NORMAL)(p.view(4, 3), t.view(4, 3)), "labels of size 1"),
        (lambda p, t: GAILoss(VECTOR)(p, t), "labels of size 3"),
        (lambda p, t: GAILoss(VECTOR, noise=[1, 2]), "3 dimensions"),
        (lambda p, t: GAILoss(NORMAL, noise=0), "positive"),
        (lambda p, t: GAILoss(NORMAL, reduction="avg"), "reduction"),
        (lambda p, t: BNILoss(NORMAL), "to_binned"),
        (lambda p, t: BMCLoss(NORMAL), "no prior"),
        (lambda p, t: BMCLoss(per_dimension=True), "dim="),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*batch(12))


def test_state_dict_carries_the_noise_the_prior_and_the_memory(make_loss):
    pred, target = batch(48)
    loss, other = make_loss(), make_loss(shift=1.0, scale=2.0)
    loss(pred[:40], target[:40])
    nn.init.constant_(loss.noise_scale.log_factor, 0.3)
    file = io.BytesIO()
    torch.save(loss.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = other, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))
    expected = loss(pred[40:], target[40:])
    assert all(twin(pred[40:], target[40:]) == expected for twin in copies)


def test_a_loaded_prior_may_have_another_size():
    loss = BNILoss(Binned([0, 9], [0.0]))
    loss.load_state_dict(BNILoss(Binned([0, 1, 9], [1.0, 0.0])).state_dict())
    assert loss.prior.priors[0].edges.tolist() == [0, 1, 9]


def test_casting_a_model_does_not_round_the_prior(make_loss):
    pred, target = batch(16)
    losses = make_loss(1001.0), make_loss(1001.0).bfloat16()
    torch.testing.assert_close(*(loss(pred + 1001, target + 1001) for loss in losses))


@pytest.mark.parametrize("fused", [True, False])
def test_autocast_changes_only_the_network(make_loss, fused):
    for build, dim in [(make_loss, 1), (lambda **kw: GAILoss(VECTOR, **kw), 3), (BMCLoss, 3)]:
        (x, target), layer = batch(32, dim), nn.Linear(dim, dim)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            pred = layer(x)
            value = build(fused=fused)(pred, target)
        value.backward()
        assert pred.dtype == torch.bfloat16
        assert value == build(fused=fused)(pred.float(), target)
        assert layer.weight.grad.isfinite().all()


def test_inference_mode_and_torch_func():
    pred, target = batch(8)
    loss = BNILoss(Binned([0, 9], [0.0]), noise=0.1)
    far = pred - 50
    expected = loss(far, target)
    with torch.inference_mode():
        torch.testing.assert_close(loss(far, target), expected)
    found = torch.func.grad(loss)(far.detach(), target)
    torch.testing.assert_close(found, torch.autograd.grad(expected, far)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "dim"),
    [(lambda: GAILoss(VECTOR), 3), (lambda: BNILoss(NORMAL.to_binned()), 1), (BMCLoss, 1)],
)
def test_compiles_into_one_graph(build, dim):
    eager, traced = build(), build()
    compiled = torch.compile(traced, backend="aot_eager", fullgraph=True)
    for pred, target in zip(*(values.split(20) for values in batch(60, dim)), strict=True):
        results = []
        for call, loss in [(eager, eager), (compiled, traced)]:
            leaf = pred.detach().requires_grad_()
            value = call(leaf, target)
            results.append((value, torch.autograd.grad(value, (leaf, *loss.parameters()))))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [64, 8192])
def test_cuda_agrees_with_the_cpu(make_loss, n):
    pred, target = batch(n)
    values = make_loss()(pred, target), make_loss().to("cuda")(pred.cuda(), target.cuda()).cpu()
    results = [(value, torch.autograd.grad(value, pred)) for value in values]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_the_private_parts_of_torch_that_the_losses_read():
    """No public call says whether torch.func is transforming, or whether a tensor was updated."""
    active, seen = torch._C._are_functorch_transforms_active, []
    for transform in (torch.func.grad, torch.func.vmap):
        transform(lambda x: seen.append(active()) or x.sum())(torch.ones(2))
    assert [*seen, active()] == [True, True, False]
    weight = nn.Parameter(torch.ones(1))
    weight.grad, before = torch.ones(1), weight._version
    torch.optim.SGD([weight]).step()
    assert weight._version > before
