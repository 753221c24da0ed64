"""Forward and backward time of each loss, beside the snippet that a user would write instead.

    python benchmarks/loss_speed.py [--device cuda] [--seconds 1]

Both sides learn σ, and their values and gradients are checked equal before they are timed. The
histogram's baseline looks its soft targets up in a table, which is the quickest way to get them.
"""

import argparse
import math
import statistics
import time

import numpy as np
import torch
from torch.distributions import MultivariateNormal
from torch.nn.functional import cross_entropy, mse_loss

from bpd_models.backend import map_arrays
from bpd_models.likelihoods.soft_bins import CRPS_WEIGHT, SoftBins
from bpd_prob.losses import BMCLoss, BNILoss, GAILoss, HistogramLoss
from bpd_prob.priors import Binned, GaussianMixture

LOG_2PI = math.log(2 * math.pi)


def gai_broadcast(prior, tensor):
    log_weights = tensor(np.log(prior.weights))
    means, variances = tensor(prior.means[:, 0]), tensor(prior.covariances[:, 0, 0])

    def loss(pred, target, sigma):
        variance = sigma**2
        evidence = mse_loss(pred, target, reduction="none") / (2 * variance) + 0.5 * variance.log()
        total = variances + variance
        terms = log_weights - 0.5 * total.log() - (pred - means) ** 2 / (2 * total)
        return (evidence + terms.logsumexp(1, keepdim=True)).mean()

    return loss


def gai_distributions(prior, tensor):
    log_weights, identity = tensor(np.log(prior.weights)), tensor(np.eye(prior.dim))
    means, covariances = tensor(prior.means), tensor(prior.covariances)

    def loss(pred, target, sigma):
        noise = sigma**2 * identity
        terms = MultivariateNormal(means, covariances + noise).log_prob(pred.unsqueeze(1))
        evidence = MultivariateNormal(pred, noise).log_prob(target)
        return ((terms + log_weights).logsumexp(1) - evidence).mean()

    return loss


def bni_broadcast(prior, tensor):
    edges, density = tensor(prior.edges), tensor(np.exp(prior.log_density))

    def loss(pred, target, sigma):
        masses = torch.special.ndtr((edges - pred) / sigma).diff(dim=1)
        evidence = mse_loss(pred, target) / (2 * sigma**2) + sigma.log() + LOG_2PI / 2
        return evidence + (masses @ density).log().mean()

    return loss


def bmc_logits(pred, target, sigma):
    logits = -((pred - target.T) ** 2) / (2 * sigma**2)
    return cross_entropy(logits, torch.arange(len(pred), device=pred.device)) - math.log(len(pred))


def bmc_distributions(pred, target, sigma):
    noise = sigma**2 * torch.eye(pred.shape[1], device=pred.device)
    logits = MultivariateNormal(pred.unsqueeze(1), noise).log_prob(target.unsqueeze(0))
    return cross_entropy(logits, torch.arange(len(pred), device=pred.device)) - math.log(len(pred))


def random_mixture(dim, rng, size=16):
    roots = rng.normal(size=(size, dim, dim + 4)) / (2 * math.sqrt(dim + 4))
    means = rng.normal(size=(size, dim)) / math.sqrt(dim)
    return GaussianMixture(rng.dirichlet(np.ones(size)), means, roots @ roots.mT)


def cases(tensor, rng):
    """(name, prior of the labels, rows, σ, our loss, the baseline and its name)."""
    scalar, pose = random_mixture(1, rng), random_mixture(72, rng)
    bins = Binned.fit(scalar.sample(20_000, rng), bins=100, smoothing="lds")
    gai = gai_broadcast(scalar, tensor), "broadcast, logsumexp"
    bni = bni_broadcast(bins, tensor), "broadcast, ndtr"
    bmc = bmc_logits, "B × B logits"
    dense = gai_distributions(pose, tensor), "MultivariateNormal"
    yield (
        "BMC, 72 dimensions, memory=0",
        pose,
        256,
        0.5,
        BMCLoss(0.5, memory=0),
        bmc_distributions,
        dense[1],
    )
    for rows in (256, 4096):
        yield "GAI, 72 dimensions, 16 components", pose, rows, 0.5, GAILoss(pose, 0.5), *dense
    for rows in (256, 277_000):
        yield "GAI, scalar, 16 components", scalar, rows, 0.3, GAILoss(scalar, 0.3), *gai
        yield "BNI, scalar, 100 bins", scalar, rows, 0.3, BNILoss(bins, 0.3), *bni
    for rows, sigma in [(256, 0.3), (4096, 0.3), (4096, 0.02)]:
        yield f"BMC, scalar, σ = {sigma}", scalar, rows, sigma, BMCLoss(sigma), *bmc


def step(loss, pred, parameter):
    value = loss()
    return value, *torch.autograd.grad(value, (pred, parameter))


def milliseconds(calls, seconds, device):
    """The median time of each call. They take turns, so that drift affects them alike."""
    times = [[] for _ in calls]
    for _ in range(5):
        for call, found in zip(calls, times, strict=True):
            end, now = time.perf_counter() + seconds / 5, 0.0
            while now < end:
                start = time.perf_counter()
                call()
                if device.startswith("cuda"):
                    torch.cuda.synchronize()
                now = time.perf_counter()
                found.append(now - start)
    return [1e3 * statistics.median(found) for found in times]


def sides(loss, baseline, pred, target, sigma):
    """Our step, the baseline's and that of plain MSE, once the first two are seen to agree."""
    own = torch.tensor(sigma, device=pred.device, requires_grad=True)
    calls = (
        lambda: step(lambda: loss(pred, target), pred, loss.noise_scale.log_factor),
        lambda: step(lambda: baseline(pred, target, own), pred, own),
        lambda: torch.autograd.grad(mse_loss(pred, target), pred),
    )
    (value, by_pred, by_log), (expected, expected_by_pred, by_sigma) = calls[0](), calls[1]()
    unit = len(pred) * sigma
    found = value, unit * by_pred, by_log[0]
    torch.testing.assert_close(
        found, (expected, unit * expected_by_pred, sigma * by_sigma), rtol=1e-3, atol=2e-3
    )
    return calls


def histogram_cases(tensor, rng):
    """(name, the baseline's name, calls) for 64 outputs at each pixel of 16 depth maps."""
    target = tensor(rng.gamma(3.0, size=(16, 1, 114, 152)))
    prior = Binned.fit(target, bins=64)
    pred = tensor(rng.normal(size=(16, 64, 114, 152))).requires_grad_()
    for crps_weight in (0.0, CRPS_WEIGHT):
        loss = HistogramLoss(prior, crps_weight=crps_weight)
        bins = map_arrays(tensor, SoftBins.of(prior, crps_weight=crps_weight))

        def baseline(bins=bins, with_crps=crps_weight > 0):
            cell = torch.bucketize(target[:, 0], bins.cuts)
            soft, logits = (
                bins.soft_targets[cell].movedim(-1, 1),
                pred + bins.log_prior[:, None, None],
            )
            losses = cross_entropy(logits, soft, reduction="none")
            if with_crps:
                gaps = (logits.softmax(1) - soft).movedim(1, -1) @ bins.below
                losses = losses + gaps.square().sum(-1)
            value = (bins.weights[cell] * losses).mean()
            return value, target.numel() * torch.autograd.grad(value, pred)[0][0]

        def ours(loss=loss):
            value = loss(pred, target)
            return value, target.numel() * torch.autograd.grad(value, pred)[0][0]

        torch.testing.assert_close(ours(), baseline(), rtol=1e-3, atol=1e-3)
        how = "soft targets, cross_entropy" + ", CRPS" * (crps_weight > 0)
        yield (
            f"Histogram, 64 outputs, crps_weight={crps_weight:g}",
            target.numel(),
            how,
            (ours, baseline),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each side")
    args = parser.parse_args()
    rng = np.random.default_rng(0)

    def tensor(array):
        return torch.tensor(array, dtype=torch.float32, device=args.device)

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print("| Loss | Batch | Baseline | Baseline ms | Ours ms | Speed-up | MSE ms |")
    print("|---|---|---|---|---|---|---|")
    for name, prior, rows, sigma, loss, baseline, how in cases(tensor, rng):
        labels = prior.sample(rows, rng).reshape(rows, -1)
        pred = tensor(rng.normal(labels, sigma)).requires_grad_()
        calls = sides(loss.to(args.device), baseline, pred, tensor(labels), sigma)
        ours, theirs, plain = milliseconds(calls, args.seconds, args.device)
        figures = f"{theirs:.3g} | {ours:.3g} | {theirs / ours:.1f}× | {plain:.2g}"
        print(f"| {name} | {rows:,} | {how} | {figures} |", flush=True)
    for name, rows, how, calls in histogram_cases(tensor, rng):
        ours, theirs = milliseconds(calls, args.seconds, args.device)
        print(f"| {name} | {rows:,} | {how} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f}× | |")


if __name__ == "__main__":
    main()
