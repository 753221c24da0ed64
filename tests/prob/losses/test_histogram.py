"""`HistogramLoss` against cross-entropy, its own reference path, and a known posterior."""

import pickle

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.nn.functional import cross_entropy

import bpd_prob as bp
from bpd_prob.losses import HistogramLoss
from bpd_prob.priors import Binned, GaussianMixture, Independent, Uniform

PLAIN = {"smoothing": 0, "power": 0, "crps_weight": 0}
STEPS = Binned([0, 1, 2, 3, 4], np.log([8, 4, 2, 2]))
GAMMA = Binned.fit(np.random.default_rng(0).gamma(2.0, size=2000))


def batch(loss, size, *pixels):
    rng = np.random.default_rng(0)
    pred = torch.tensor(rng.normal(size=(size, loss.n_outputs, *pixels)), dtype=torch.float32)
    shape = (size, *pixels) if loss.dim == 1 else (size, loss.dim, *pixels)
    return pred.requires_grad_(), torch.tensor(rng.gamma(2.0, size=shape), dtype=torch.float32)


def test_without_its_extras_it_is_the_balanced_softmax():
    loss = HistogramLoss(STEPS, **PLAIN)
    pred, y = batch(loss, 6)[0], torch.tensor([0.0, 0.5, 1.0, 2.9, 4.0, 70.0])
    logits = pred + torch.tensor(STEPS.mass).log().float()
    torch.testing.assert_close(
        loss(pred, y), cross_entropy(logits, torch.tensor([0, 0, 1, 2, 3, 3]))
    )


def test_the_whole_loss_by_its_formula():
    flat, (places, y) = Binned(np.arange(9), np.zeros(8)), (np.arange(9) / 8, np.array([0.5, 4.2]))
    loss = HistogramLoss(flat, smoothing=0.1, crps_weight=3.0, reduction="none")
    pred = batch(loss, 2)[0].detach().double()
    soft = np.diff(stats.norm.cdf(places, places[:-1, None] + 1 / 16, 0.1))
    soft /= soft.sum(axis=1, keepdims=True)
    p, t = special.softmax(pred.numpy() + np.log(soft.mean(axis=0)), axis=1), soft[y.astype(int)]
    gaps = np.cumsum(p - t, axis=1)[:, [0, 1, 2, 3, 4, 5, 6, 6]]
    expected = -np.sum(t * np.log(p), axis=1) + 3 * np.mean(gaps**2, axis=1)
    np.testing.assert_allclose(loss(pred, torch.tensor(y)), expected, rtol=1e-5)


@pytest.mark.parametrize("prior", [STEPS, GAMMA, [GAMMA, STEPS]])
@pytest.mark.parametrize("shape", [(5000,), (3, 5, 7), (1, 60, 50)])
def test_the_fused_path_equals_the_reference(prior, shape):
    results = []
    for fused in (True, False):
        loss = HistogramLoss(prior, reduction="none", fused=fused)
        pred, y = batch(loss, *shape)
        mask = (y if loss.dim == 1 else y[:, 0]) > 1
        values = loss(pred, y, mask)
        results.append((values, torch.autograd.grad(values.square().sum() / 2, pred)))
        assert not values[~mask].any()
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-3)


def test_second_derivatives_and_a_second_backward_pass():
    loss = HistogramLoss(STEPS)
    pred, y = batch(loss, 3)
    assert torch.autograd.gradgradcheck(lambda p: loss(p, y), pred.double())
    value = 3 * loss(pred, y)
    torch.testing.assert_close(*(torch.autograd.grad(value, pred, retain_graph=True) for _ in "ab"))


@pytest.mark.parametrize("fused", [True, False])
def test_masks_and_whole_number_weights_equal_dropping_and_repeating_rows(fused):
    loss = HistogramLoss(GAMMA, fused=fused)
    (pred, y), counts = batch(loss, 4), torch.tensor([2, 1, 5, 3])
    mask, rows = torch.tensor([True, True, False, True]), [0, 0, 1, 3, 3, 3]
    spoiled = pred.detach().where(mask[:, None], torch.nan).requires_grad_()
    found = loss(spoiled, y.where(mask, torch.nan)[:, None], mask, counts)
    expected = loss(pred[rows], y[rows])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, spoiled), torch.autograd.grad(expected, pred)
    )
    assert loss(pred, y, y < 0) == loss(pred[:0], y[:0]) == 0


def test_it_keeps_nothing_larger_than_the_outputs_for_the_backward_pass():
    loss, saved = HistogramLoss(GAMMA), []
    pred, y = batch(loss, 2, 30, 30)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        loss(pred, y)
    assert sum(saved) < 1.2 * pred.numel()


def test_zero_outputs_are_the_best_fit_without_a_signal_and_predict_the_target():
    loss, y = HistogramLoss(GAMMA), torch.tensor(GAMMA.quantile((np.arange(20_000) + 0.5) / 20_000))
    bias = torch.zeros(loss.n_outputs, dtype=torch.float64, requires_grad=True)
    loss(bias.expand(len(y), -1), y[np.random.default_rng(0).permutation(len(y))]).backward()
    assert bias.grad.abs().max() < 1e-3
    assert loss.predict_dist(bias[None], target="train").mean() == pytest.approx(GAMMA.mean)
    assert loss.predict_dist(bias[None], target=Uniform(1, 3)).median() == pytest.approx(2.0)


def labels_of(kind, rng, n):
    y = rng.gamma(2.0, size=n)
    return {
        "continuous": y,
        "counts": np.round(3 * y),
        "yes/no": 1.0 * (y > 3.5),
        "zero-heavy": np.maximum(y - 2, 0),
    }[kind]


@pytest.mark.parametrize("kind", ["continuous", "counts", "yes/no", "zero-heavy"])
def test_training_finds_the_posterior_of_each_kind_of_label(kind):
    """x = y + noise, so weighting fresh labels by the normal density gives the true posterior."""
    rng = np.random.default_rng(0)
    y = labels_of(kind, rng, 6000)
    sd = 0.6 * y.std()
    x = y + rng.normal(scale=sd, size=len(y))
    inputs = torch.tensor(np.c_[(x - x.mean()) / x.std(), np.ones(len(x))], dtype=torch.float32)
    labels, loss = torch.tensor(y, dtype=torch.float32), HistogramLoss(Binned.fit(y[:3000]))
    weights = torch.zeros(2, loss.n_outputs, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=40, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := loss(inputs[:3000] @ weights, labels[:3000])).backward()
        return value

    optimiser.step(closure)
    loss.calibrate(inputs[3000:4000] @ weights, y[3000:4000])
    dist = loss.predict_dist(inputs[4000:] @ weights, target="train")
    pool = labels_of(kind, rng, 2000)
    truth = special.softmax(-0.5 * ((x[4000:, None] - pool) / sd) ** 2, axis=1) @ pool
    assert np.sqrt(np.mean((dist.mean() - truth) ** 2)) < 0.12 * y.std()
    assert np.mean(np.abs(dist.pit(y[4000:], 0) - 0.5) < 0.45) == pytest.approx(0.9, abs=0.035)
    if kind != "continuous":
        assert (dist.quantile(0.05) == 0).any()
        assert dist.quantile(0.001).min() == 0


def test_vector_labels_have_one_head_for_each_dimension():
    loss, heads = (
        HistogramLoss(Independent((GAMMA, STEPS))),
        [HistogramLoss(GAMMA), HistogramLoss(STEPS)],
    )
    pred, y = batch(loss, 40)
    y = y.clamp(max=3.9)
    parts = list(zip(heads, pred.split([head.n_outputs for head in heads], 1), y.T, strict=True))
    torch.testing.assert_close(loss(pred, y), sum(head(*rest) for head, *rest in parts))
    dist = pickle.loads(pickle.dumps(loss.calibrate(pred, y).predict_dist(pred)))
    alone = [head.calibrate(own, labels).predict_dist(own) for head, own, labels in parts]
    np.testing.assert_allclose(dist.interval()[1].T, [one.interval()[1] for one in alone])
    expected = sum(one.log_prob(labels) for one, labels in zip(alone, y.T.numpy(), strict=True))
    np.testing.assert_allclose(dist.log_prob(y.numpy()), expected)


@pytest.mark.parametrize(
    "prior", [Uniform(0, 8), GaussianMixture([1.0], [2.0], [2.0]), Binned([0, 8], [0.0])]
)
def test_any_scalar_prior_gets_cells(prior):
    assert 50 < HistogramLoss(prior).n_outputs <= 64


def test_stated_bins_are_the_outputs_and_a_checkpoint_brings_its_own_cells():
    loss = HistogramLoss(Binned.fit(GAMMA.sample(500, 0), bins=20))
    assert loss.n_outputs == 20
    loss.load_state_dict((other := HistogramLoss(GAMMA)).state_dict())
    assert loss(*batch(other, 8)) == other(*batch(other, 8))


def test_adjust_logits_on_bins():
    logits = np.log(STEPS.mass)[None]
    np.testing.assert_allclose(special.softmax(bp.adjust_logits(logits, STEPS)), 0.25, atol=1e-3)
    found = special.softmax(bp.adjust_logits(logits, STEPS, target=Uniform(0, 2)))
    np.testing.assert_allclose(found, [[0.5, 0.5, 0, 0]], atol=1e-6)
    with pytest.raises(ValueError, match="4 classes"):
        bp.adjust_logits(np.zeros((1, 5)), STEPS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda loss, p, y: loss(p[:, :3], y), "n_outputs"),
        (lambda loss, p, y: loss(p, y[:5]), "need labels of shape"),
        (lambda loss, p, y: loss(p, y / 0), "mask="),
        (lambda loss, p, y: loss(p, y, y), "boolean"),
        (lambda loss, p, y: loss(p, y, weight=y[:5]), "weight has shape"),
        (lambda loss, p, y: loss.predict_dist(p[..., None]), "flatten"),
        (lambda loss, p, y: HistogramLoss(y), "Binned.fit"),
        (lambda loss, p, y: HistogramLoss(STEPS, smoothing=2.0), "share"),
        (lambda loss, p, y: HistogramLoss(Binned.fit(np.ones(50))), "one cell"),
    ],
)
def test_misuse_is_named(call, message):
    loss = HistogramLoss(GAMMA)
    with pytest.raises((ValueError, TypeError), match=message):
        call(loss, *batch(loss, 12))
