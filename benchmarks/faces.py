"""The debiasing paper's experiment on ages from faces: each method's error by shot group.

    python benchmarks/faces.py --images DIR [--seeds 3] [--overfit]

The faces and their features are those of `face_features.py`. Each loss trains the same head, an MLP
896-128 with dropout 0.3, for 15 epochs by AdamW (one cycle to 0.003, weight decay 3, batch 128).
`--overfit` trains for 40 epochs with a decay of 0.01. Validation faces serve only to calibrate.
Errors are in years, at the median. An age is many-shot with over 100 training faces, and few-shot
with under 20. Coverage is that of 90% intervals, ends included, before and after calibration.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from face_features import load
from stand_ins import print_table
from torch import nn
from torch.nn.functional import cross_entropy

import bpd_prob as bp
from bpd_prob.losses import BMCLoss, BNILoss, GAILoss, HistogramLoss, LossWarning, ReweightedLoss

AGES = torch.arange(1.0, 91.0)


class Years(nn.Module):
    """Turns a standardised output into years."""

    def __init__(self, y):
        super().__init__()
        self.shift, self.scale = y.mean().item(), y.std().item()

    def forward(self, x):
        return self.shift + self.scale * x[:, 0]


class SoftBinsPeer(nn.Module):
    """HL-Gauss with an sd of two years, and then a logit adjustment by the mean soft target."""

    n_outputs = len(AGES)

    def __init__(self, y):
        super().__init__()
        self.log_prior = self.soft(y).mean(dim=0).log()

    def soft(self, y):
        masses = torch.special.ndtr((torch.arange(0.5, 91) - y[:, None]) / 2).diff(dim=1)
        return masses / masses.sum(dim=1, keepdim=True)

    def forward(self, logits, y):
        return cross_entropy(logits, self.soft(y))

    def summary(self, logits):
        up_to = (logits - self.log_prior).softmax(dim=1).cumsum(dim=1)[:, :-1]
        return [AGES[(up_to < q).sum(dim=1)].numpy() for q in (0.5, 0.05, 0.95)]


def new_head(y, loss):
    last = (
        [nn.Linear(128, loss.n_outputs)]
        if hasattr(loss, "n_outputs")
        else [nn.Linear(128, 1), Years(y)]
    )
    return nn.Sequential(
        nn.Sequential(nn.Linear(896, 128), nn.ReLU()), nn.Sequential(nn.Dropout(0.3), *last)
    )


def optimise(parameters, loss, objective, n, overfit=False):
    """Minimise `objective(rows)`. The loss's own parameters do not decay."""
    epochs, decay = (40, 0.01) if overfit else (15, 3.0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(n).split(128)]
    groups = [{"params": parameters}, {"params": loss.parameters(), "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(groups, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        objective(rows).backward()
        optimiser.step()
        schedule.step()


def train(X, y, loss, seed, overfit=False, body=None):
    """A trained head. With a `body`, only the last layer is trained, on top of it."""
    torch.manual_seed(seed)
    net = new_head(y, loss)
    net[0] = body or net[0]
    parameters = (net[1] if body else net).parameters()
    optimise(parameters, loss, lambda rows: loss(net(X[rows]), y[rows]), len(X), overfit)
    return net.eval().requires_grad_(False)


def summary(dist):
    return dist.median(), *dist.interval(0.9)


def methods(data, seed, overfit):
    """Each method's name, its (median, lower, upper), and any that it had before calibration."""
    (X, y), (X_val, y_val), (X_test, _) = data["train"], data["validation"], data["test"]
    bins, smoothed = bp.priors.Binned.fit(y), bp.priors.Binned.fit(y, smoothing="lds")
    mixture = bp.priors.GaussianMixture.fit(y)

    plain = train(X, y, nn.MSELoss(), seed, overfit)
    yield "MSE", [plain(X_test).numpy()], None
    peer = SoftBinsPeer(y)
    yield (
        "Soft bins, logit adjustment",
        peer.summary(train(X, y, peer, seed, overfit)(X_test)),
        None,
    )
    for name, loss, body in [
        ("Reweighted L1", ReweightedLoss(smoothed, error="absolute"), None),
        ("GAI", GAILoss(mixture), None),
        ("BMC", BMCLoss(), None),
        ("BNI", BNILoss(bins), None),
        ("HistogramLoss", HistogramLoss(bins), None),
        ("Last layer: reweighted (RRT + LDS)", ReweightedLoss(smoothed), plain[0]),
        ("Last layer: GAI", GAILoss(mixture), plain[0]),
        ("Last layer: HistogramLoss", HistogramLoss(bins), plain[0]),
    ]:
        net, before = train(X, y, loss, seed, overfit, body), None
        if isinstance(loss, ReweightedLoss) or name == "GAI":
            yield f"{name}, raw output", [net(X_test).numpy()], None
        if not isinstance(loss, ReweightedLoss):
            with warnings.catch_warnings(action="ignore", category=LossWarning):
                before = summary(loss.predict_dist(net(X_test)))
        loss.calibrate(net(X_val), y_val)
        yield name, summary(loss.predict_dist(net(X_test))), before

    features, held_out = plain[0](X_test).numpy(), (plain[0](X_val), y_val)
    heads = [bp.refit_head(plain[0](X), y, calibration=c) for c in (held_out, None)]
    yield "MSE, then refit_head", *(summary(head.predict_dist(features)) for head in heads)
    corrected = bp.DebiasedRegressor(plain, cv="prefit", random_state=seed).fit(
        X_val, y_val.numpy()
    )
    yield "MSE, then a prefit correction", summary(corrected.predict_dist(X_test)), None
    adjusted = bp.adjust(plain(X_test).numpy(), mixture, calibration=(plain(X_val), y_val))
    yield "MSE, then adjust (TTA)", [adjusted], None


def scores(data, seed, overfit):
    y, y_train = data["test"][1].numpy(), data["train"][1].numpy()
    for name, after, before in methods(data, seed, overfit):
        errors = bp.metrics.errors_by_shot(y, after[0], y_train)["mae"]
        row = {"Method": name, **errors.rename(str.capitalize), "Before": np.nan}
        for column, found in [("Before", before), ("Coverage", after)]:
            if found is not None and len(found) == 3:
                row[column] = np.mean((found[1] <= y) & (y <= found[2]))
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--overfit", action="store_true")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    data = load(args.images)
    rows = [row for seed in range(args.seeds) for row in scores(data, seed, args.overfit)]
    print_table(f"UTKFace: mean ± standard deviation over {args.seeds} seeds", rows)


if __name__ == "__main__":
    main()
