"""Each loss and its gradients against its equation, by quadrature or brute force."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss
from bpd_prob.priors import Binned, GaussianMixture

pytestmark = pytest.mark.parametrize("fused", [True, False])
SEEDS = pytest.mark.parametrize("seed", range(3))
FAMILIES = pytest.mark.parametrize("family", ["gaussian", "laplace"])


def evidence(family, loc, sd):
    return D.Normal(loc, sd) if family == "gaussian" else D.Laplace(loc, sd / math.sqrt(2))


def by_quadrature(family, density, pieces):
    """The loss of scalar labels, by Gauss–Legendre on pieces that also break at the prediction."""
    nodes, weights = np.polynomial.legendre.leggauss(80)

    def losses(pred, target, sd):
        sd, log_z = sd.expand(pred.shape), []
        for i, mean in enumerate(pred[:, 0]):
            cuts = np.union1d(pieces, np.clip(mean.item(), pieces[0], pieces[-1]))
            half = np.diff(cuts)[:, None] / 2
            y = cuts[:-1, None] + half * (1 + nodes)
            log_mass = torch.tensor(np.log(half * weights * density(y)))
            terms = evidence(family, mean, sd[i]).log_prob(torch.tensor(y)) + log_mass
            log_z.append(terms.logsumexp((0, 1)))
        return torch.stack(log_z) - evidence(family, pred, sd).log_prob(target)[:, 0]

    return losses


def by_pairs(family):
    def losses(pred, target, sd):
        pairs = evidence(family, pred, sd).log_prob(target[:, None]).sum(dim=2)
        return pairs.logsumexp(0) - math.log(len(target)) - pairs.diagonal()

    return losses


def by_dense_components(prior):
    def losses(pred, target, sd):
        noise = torch.diag_embed(sd.expand(pred.shape) ** 2)[:, None]
        means, covariances = torch.tensor(prior.means), torch.tensor(prior.covariances)
        terms = D.MultivariateNormal(means, covariances + noise).log_prob(pred[:, None])
        log_z = (terms + torch.tensor(prior.weights).log()).logsumexp(1)
        return log_z - D.Normal(pred, sd).log_prob(target).sum(dim=1)

    return losses


def assert_equation(make, equation, rng, dim=1):
    """Shared noise, noise for each dimension, and noise for each example (and dimension)."""
    target = torch.tensor(rng.uniform(-1, 2, (7, dim)))
    pred = (target + torch.tensor(rng.normal(size=(7, dim)))).requires_grad_()
    upstream = torch.tensor(rng.uniform(size=7))
    for shape in dict.fromkeys([(1,), (dim,), (7, 1), (7, dim)]):
        log_sd = torch.tensor(rng.uniform(-1.5, 0.7, shape), requires_grad=True)
        expected = equation(pred, target, log_sd.exp())
        if len(shape) == 1:
            loss = make(noise=log_sd.exp(), reduction="none").double()
            found, parameter = loss(pred, target), loss.noise_scale.log_factor
        else:
            found, parameter = make(reduction="none")(pred, target, noise=log_sd.exp()), log_sd
        torch.testing.assert_close(found.reshape(-1), expected, rtol=1e-7, atol=1e-7)
        torch.testing.assert_close(
            torch.autograd.grad(found.reshape(-1), (pred, parameter), upstream),
            torch.autograd.grad(expected, (pred, log_sd), upstream),
            rtol=1e-6,
            atol=1e-6,
        )


@SEEDS
@pytest.mark.parametrize("bounds", [None, (-1.0, 2.0)])
def test_gai_on_scalars(seed, bounds, fused):
    rng = np.random.default_rng(seed)
    weights, means, sds = rng.dirichlet(np.ones(3)), rng.normal(size=3), rng.uniform(0.5, 2, 3)
    prior, normals = GaussianMixture(weights, means, sds**2, bounds), stats.norm(means, sds)
    kept = 1.0 if bounds is None else normals.cdf(bounds[1]) - normals.cdf(bounds[0])
    pieces = np.linspace(*(bounds or (-15, 15)), 11)
    equation = by_quadrature(
        "gaussian", lambda y: normals.pdf(y[..., None]) @ (weights / kept), pieces
    )
    assert_equation(lambda **options: GAILoss(prior, fused=fused, **options), equation, rng)


@SEEDS
def test_gai_on_vectors(seed, fused):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(4, 3, 5))
    prior = GaussianMixture(rng.dirichlet(np.ones(4)), rng.normal(size=(4, 3)), roots @ roots.mT)
    equation = by_dense_components(prior)
    assert_equation(lambda **options: GAILoss(prior, fused=fused, **options), equation, rng, dim=3)


@SEEDS
@FAMILIES
def test_bni(seed, family, fused):
    rng = np.random.default_rng(seed)
    edges = np.r_[-1, np.sort(rng.uniform(-1, 2, 6)), 2]
    density = rng.dirichlet(np.ones(7)) / np.diff(edges)
    prior = Binned(edges, np.log(density))
    equation = by_quadrature(family, lambda y: density[np.searchsorted(edges, y) - 1], edges)
    assert_equation(lambda **kw: BNILoss(prior, family=family, fused=fused, **kw), equation, rng)


@SEEDS
@FAMILIES
@pytest.mark.parametrize("dim", [1, 3])
def test_bmc(seed, family, dim, fused):
    rng = np.random.default_rng(seed)
    equation = by_pairs(family)
    assert_equation(lambda **kw: BMCLoss(family=family, fused=fused, **kw), equation, rng, dim)


def test_the_three_agree_as_their_priors_converge(fused):
    prior = GaussianMixture([0.7, 0.3], [0.0, 3.0], [1.0, 0.25])
    gaps = []
    for size in (16, 1024):
        target = torch.tensor(prior.quantile((np.arange(size) + 0.5) / size))
        pred = 0.8 * target + 0.3
        bins = prior.to_binned(np.linspace(-6, 8, size // 4 + 1))
        losses = (GAILoss, prior), (BNILoss, bins), (BMCLoss,)
        gai, *others = (
            kind(*args, noise=0.7, reduction="none", fused=fused)(pred, target)
            for kind, *args in losses
        )
        gaps.append(torch.stack([(other - gai).abs().mean() for other in others]))
    assert (gaps[1] < 1e-3).all()
    assert (gaps[1] < gaps[0] / 20).all()


def test_bni_is_bounded_below_when_the_noise_is_finer_than_a_bin(fused):
    prior, pred = Binned([0, 1, 2], [0.0, 0.0]), torch.tensor([1.0])
    loss = BNILoss(prior, noise=1e-3, fused=fused)(pred, pred + 1e-3)
    assert loss.item() == pytest.approx(0.5 + math.log(1e-3 * (2 * math.pi) ** 0.5 / 2), abs=1e-3)


def test_second_derivatives(make_loss, fused):
    target = torch.tensor([0.5, 1.3, 2.0, 4.0], dtype=torch.float64)
    loss = make_loss(noise=0.8, fused=fused).eval()
    assert torch.autograd.gradgradcheck(lambda p: loss(p, target), (0.9 * target).requires_grad_())
