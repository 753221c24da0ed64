"""What each part of `HistogramLoss` is worth, and whether a feature regulariser adds to it.

    python benchmarks/histogram_ablations.py --images DIR --data DIR [--seeds 3]

Cells are the balanced MAE of the calibrated median, over that of the defaults. No test row is used:
faces are scored on their development set, and the stand-ins on their validation rows. The networks
and their training are those of `faces.py` and `stand_ins.py`. The regularisers act on the last
hidden layer, in simplified forms with one untuned setting each, and without augmented views.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import faces
import numpy as np
import pandas as pd
import stand_ins
import torch
from face_features import load
from harness import header, row
from torch import nn
from torch.nn.functional import normalize

import bpd_prob as bp
from bpd_models.likelihoods.soft_bins import SMOOTHING
from bpd_prob.losses import HistogramLoss
from bpd_prob.losses.state import Constants


def ranks(x):
    return (x.argsort(dim=1).argsort(dim=1) + 1) / x.shape[1]


class Ranks(torch.autograd.Function):
    """Ranks, with the gradient of an interpolation between them (Vlastelica et al. 2020)."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return ranks(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (ranks(x - 2 * grad) - ranks(x)) / -2


def rank_sim(hidden, y, estimate):
    """RankSim (Gong et al. 2022): neighbours in features should be in the order of the labels."""
    first = np.unique(y.numpy(), return_index=True)[1]
    kept = np.sort(first)[:64]
    z, y = normalize(hidden[kept]), y[kept]
    return (Ranks.apply(z @ z.T) - ranks(-(y - y[:, None]).abs())).square().mean(dim=1).sum()


def con_r(hidden, y, estimate):
    """ConR (Keramati et al. 2024): push apart unlike labels that have like predictions."""
    z, width = normalize(hidden), y.std() / 10
    similarity, distance = z @ z.T / 0.2, (y - y[:, None]).abs()
    positive = (distance <= width).fill_diagonal_(False)
    negative = (distance > width) & ((estimate - estimate[:, None]).abs() <= width)
    pushed = (negative * 0.01 * distance / width * similarity.exp()).sum(dim=1, keepdim=True)
    terms = (similarity.exp() + pushed).log() - similarity
    return 4 * ((terms * positive).sum(dim=1) / positive.sum(dim=1).clamp(min=1)).mean()


class FDS(nn.Module):
    """Feature distribution smoothing (Yang et al. 2021), from running moments in 50 label bins."""

    def __init__(self, y):
        super().__init__()
        self.cuts, self.moments = torch.linspace(y.min(), y.max(), 51)[1:-1], 0
        self.kernel = (-0.5 * ((torch.arange(50) - torch.arange(50)[:, None]) / 2) ** 2).exp()

    def forward(self, hidden, y):
        cell, h = torch.bucketize(y, self.cuts), hidden.detach()
        sums = torch.stack([torch.ones_like(h), h, h * h], dim=1)
        self.moments = 0.98 * self.moments + sums.new_zeros(50, *sums.shape[1:]).index_add(
            0, cell, sums
        )
        count, first, second = self.moments.unbind(1)
        mean = first / count.clamp(min=1e-6)
        variance = (second / count.clamp(min=1e-6) - mean**2).clamp(min=1e-6)
        kernel = self.kernel * (count[:, 0] > 0)
        kernel = kernel / kernel.sum(dim=1, keepdim=True).clamp(min=1e-30)
        factor = (kernel @ variance / variance).clamp(0.1, 10).sqrt()
        return (hidden - mean[cell]) * factor[cell] + (kernel @ mean)[cell]


def without_coupling(prior):
    loss = HistogramLoss(prior)
    loss.prior.constants = Constants((replace(loss.prior.constants.host[0], coupling=None),))
    return loss


def with_even_smoothing(prior):
    """Soft targets of one width in the label's units, as the same share of its range."""
    loss = HistogramLoss(prior)
    (bins,) = loss.prior.constants.host
    edges = np.r_[prior.extent[0] - 1e-6, bins.cuts, prior.extent[1] + 1e-6]
    z = (edges - (edges[1:] + edges[:-1])[:, None] / 2) / (np.ptp(edges) * SMOOTHING)
    soft = torch.special.ndtr(torch.tensor(z)).diff().numpy()
    soft /= soft.sum(axis=1, keepdims=True)
    masses = np.diff(np.r_[0, prior.cdf(bins.cuts), 1])
    log_prior = np.log((masses * bins.weights) @ soft)
    loss.prior.constants = Constants((replace(bins, soft_targets=soft, log_prior=log_prior),))
    return loss


VARIANTS = {
    "Defaults": HistogramLoss,
    "smoothing=0": lambda prior: HistogramLoss(prior, smoothing=0),
    "Smoothing of one width": with_even_smoothing,
    "power=0": lambda prior: HistogramLoss(prior, power=0),
    "crps_weight=0": lambda prior: HistogramLoss(prior, crps_weight=0),
    "No coupling of outputs": without_coupling,
    "With FDS": HistogramLoss,
    "With RankSim": HistogramLoss,
    "With ConR": HistogramLoss,
}
PENALTIES = {"With RankSim": rank_sim, "With ConR": con_r}


def error(name, data, is_faces, seed):
    (X, y), validation, (X_scored, y_scored) = data
    loss, smoothed = VARIANTS[name](bp.priors.Binned.fit(y)), FDS(y)
    torch.manual_seed(seed)
    net = faces.new_head(y, loss) if is_faces else stand_ins.new_network(X.shape[1], loss.n_outputs)
    cuts = torch.tensor(loss.prior.constants.host[0].cuts).float()

    def objective(rows):
        hidden = net[:-1](X[rows])
        output = net[-1](smoothed(hidden, y[rows]) if name == "With FDS" else hidden)
        if name not in PENALTIES:
            return loss(output, y[rows])
        estimate = output.detach().softmax(dim=1) @ torch.cat([cuts, cuts[-1:]])
        return loss(output, y[rows]) + PENALTIES[name](hidden, y[rows], estimate)

    (faces if is_faces else stand_ins).optimise(net.parameters(), loss, objective, len(X))
    net.eval().requires_grad_(False)
    median = loss.calibrate(net(validation[0]), validation[1]).predict_dist(net(X_scored)).median()
    return bp.metrics.balanced_mae(y_scored, median, bins=90 if is_faces else 20, min_count=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    parts = load(args.images)
    sets = {"faces": [parts[name] for name in ("train", "validation", "development")]}
    for make in (stand_ins.abalone, stand_ins.middlebury_depth, stand_ins.stsb_dir):
        task = make(pd.read_csv(args.data / "tables" / f"{make.__name__}.csv.gz"))
        fit, validation, _ = task.split(0)
        X, y = task.standardised(fit), torch.tensor(task.y, dtype=torch.float32)
        sets[make.__name__] = [(X[rows], y[rows]) for rows in (fit, validation, validation)]
    header("Variant", *sets)
    defaults = None
    for name in VARIANTS:
        runs = [
            [error(name, d, k == "faces", s) for k, d in sets.items()] for s in range(args.seeds)
        ]
        errors = np.mean(runs, axis=0)
        row(
            name, *(f"{value:.3f}" for value in (errors if defaults is None else errors / defaults))
        )
        defaults = errors if defaults is None else defaults


if __name__ == "__main__":
    main()
