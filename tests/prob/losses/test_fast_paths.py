"""The fused sums, tables and blocks against autograd through the shared terms."""

import numpy as np
import pytest
import torch

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss
from bpd_prob.losses.fused.scalars import mixture_slopes, point_slopes
from bpd_prob.losses.fused.table import tabulated
from bpd_prob.priors import Binned, GaussianMixture


def values_and_slopes(loss, pred, target):
    """Each row's loss, σ times its gradient, and the mean gradient in log σ."""
    pred = pred.clone().requires_grad_()
    values = loss(pred, target)
    by_pred, by_noise = torch.autograd.grad(values.sum(), (pred, *loss.parameters()))
    return values.double(), by_pred * loss.noise, by_noise.double() / len(pred)


def assert_fused_is_exact(make, pred, target, tolerance=3e-4):
    found = values_and_slopes(make(reduction="none"), pred, target)
    exact = values_and_slopes(make(reduction="none", fused=False), pred, target)
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=tolerance)


def skewed(n, sd, dtype=torch.float32):
    rng = np.random.default_rng(0)
    target = rng.gamma(2.0, size=n)
    pred = target + rng.normal(scale=sd, size=n)
    return torch.tensor(pred, dtype=dtype), torch.tensor(target, dtype=dtype)


@pytest.mark.parametrize(("n", "sd"), [(256, 0.5), (2000, 1.0), (2000, 0.1), (2000, 0.003)])
def test_each_loss_at_each_size(make_loss, n, sd):
    assert_fused_is_exact(lambda **kw: make_loss(noise=sd, **kw), *skewed(n, sd))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.float64, 1e-6)])
@pytest.mark.parametrize("kind", ["gai", "bounded gai", "bni", "laplace bni"])
def test_pixels_with_a_spike_and_wild_predictions(kind, dtype, tolerance):
    pred, target = skewed(8000, 0.4, dtype)
    target[::3], pred[:3] = 0.0, torch.tensor([-40.0, 300.0, 1e3])
    if kind.endswith("gai"):
        bounds = (0, None) if kind == "bounded gai" else None
        means, variances = np.linspace(0, 8, 18), np.r_[1e-10, np.full(17, 0.3)]
        prior = GaussianMixture(np.exp(-means), means, variances, bounds)
        loss, options = GAILoss, {}
    else:
        prior = Binned.fit(target, bins=20, bounds=(0, None))
        loss, options = BNILoss, {"family": "laplace" if kind == "laplace bni" else "gaussian"}
    assert_fused_is_exact(lambda **kw: loss(prior, 0.4, **options, **kw), pred, target, tolerance)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pixels_in_several_blocks(reduction):
    prior, (pred, target) = GaussianMixture([0.6, 0.4], [1, 3], [0.4, 2]), skewed(70_000, 0.5)
    losses = (GAILoss(prior, reduction=reduction, fused=fused) for fused in (True, False))
    found, exact = (values_and_slopes(loss, pred, target) for loss in losses)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4 if reduction == "none" else 1e-9)


@pytest.mark.parametrize(
    "rounded", [np.round, lambda y: np.maximum(y, 1.5), lambda y: np.round(20 * y)]
)
@pytest.mark.parametrize("n", [200, 4000])
def test_priors_with_atoms(rounded, n):
    pred, target = skewed(n, 0.5)
    target = torch.tensor(rounded(target.numpy()))
    bins, mixture = Binned.fit(target), GaussianMixture.fit(target)
    assert None not in (bins.atoms, mixture.atoms)
    assert_fused_is_exact(lambda **kw: GAILoss(mixture, 0.5, **kw), pred, target)
    assert_fused_is_exact(lambda **kw: BNILoss(bins, 0.5, **kw), pred, target)
    assert_fused_is_exact(lambda **kw: BNILoss(bins, 0.5, family="laplace", **kw), pred, target)


def test_bni_beside_a_narrow_spike():
    pred, target = skewed(200, 0.5)
    prior = Binned([0, 1e-7, 3, 12], np.log([7e6, 0.08, 0.007]))
    assert_fused_is_exact(lambda **kw: BNILoss(prior, 0.5, **kw), pred, target)


@pytest.mark.parametrize("sd", [1.0, 0.02])
def test_vectors_in_several_blocks(sd):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(16, 24, 30)) / 5
    prior = GaussianMixture(np.ones(16), 100 + rng.normal(size=(16, 24)), roots @ roots.mT)
    target = torch.tensor(prior.sample(1500, 0), dtype=torch.float32)
    pred = target + torch.tensor(rng.normal(scale=sd, size=target.shape), dtype=torch.float32)
    assert_fused_is_exact(lambda **kw: GAILoss(prior, sd, **kw), pred, target)
    assert_fused_is_exact(lambda **kw: BMCLoss(sd, memory=0, **kw), pred, target)


@pytest.mark.parametrize("gap", [0.5, 5.0, 40.0])
def test_the_table_keeps_its_bound_where_the_normaliser_has_corners(gap):
    labels = np.arange(8) * gap
    loc = np.random.default_rng(0).uniform(-5, labels[-1] + 5, 40_000).astype(np.float32)
    rows = []

    def slopes(x):
        rows.append(len(x))
        return point_slopes(x.astype(float), 1.0, labels, 1 / 8)

    found = tabulated(slopes, loc, 1.0, 8)(loc)
    assert sum(rows) < len(loc) / 3
    # What float32 makes of a prediction's place in the table moves it by up to this much.
    exact, rounding = slopes(loc), 2e-7 * np.ptp(loc)
    assert np.all(np.abs(found[0] - exact[0]) < 3e-6 + rounding * (1 + np.abs(exact[1])))
    np.testing.assert_allclose(found[1], exact[1], atol=1e-4 + rounding)
    np.testing.assert_allclose(found[2], exact[2], atol=2e-3, rtol=1e-4)


def test_a_diverged_prediction_gives_nan_in_its_own_row_only():
    loc = np.linspace(-3, 3, 200_000, dtype=np.float32)
    loc[[0, 7]] = np.nan
    one = np.ones(1)
    with np.errstate(all="ignore"):
        found = tabulated(lambda x: mixture_slopes(x, 1.0, one, one, one), loc, 1.0, 1)(loc)
    assert np.flatnonzero(np.isnan(found[0])).tolist() == [0, 7]


@pytest.mark.parametrize(
    ("dim", "options"),
    [(1, {}), (2, {}), (1, {"family": "laplace"}), (2, {"per_dimension": True})],
)
def test_bmc_keeps_memory_linear_in_the_batch(dim, options):
    n, saved = 3000, []
    target = torch.randn(n, dim, generator=torch.Generator().manual_seed(0))
    pred = (0.9 * target).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        loss = BMCLoss(dim=dim, **options)(pred, target)
    loss.backward()
    assert sum(saved) < 50 * n * dim
    assert pred.grad.isfinite().all()
