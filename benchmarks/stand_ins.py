"""The debiasing paper's recipes on real stand-ins for its image data, plain and balanced.

    python benchmarks/stand_ins.py --data DIR [--seeds 3] [--only NAME ...]

DIR/tables holds abalone (for age), middlebury_depth (per-pixel depth), cmu_mocap_knees (vector
pose) and stsb_dir (a frozen deep backbone; needs `transformers`). Each seed draws its own split,
except for stsb_dir, which has an official one. Every loss trains the same small network with the
same settings for the same number of steps, and validation rows serve to calibrate and to choose.
Nothing is chosen on the test rows. A Gaussian loss's raw output is its prediction under a prior
that is flat everywhere, and "in range" is its median under one that is flat on the training range.
The histogram predicts its median under the default target. Coverage is that of 90% intervals,
balanced over bins.
"""

import argparse
import hashlib
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import bpd_prob as bp
from bpd_prob.losses import BMCLoss, BNILoss, GAILoss, HistogramLoss, ReweightedLoss

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, WIDTH, RATE = 1200, 256, 64, 3e-3


@dataclass(frozen=True)
class Task:
    """Rows of one group fall on the same side of a split, unless the `parts` are fixed."""

    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    parts: list[np.ndarray] | None = None
    bins: int = 20
    bounds: tuple[float, float] | None = None

    def split(self, seed):
        """Row masks for training, validation and test: 60, 15 and 25% of the groups."""
        if self.parts is not None:
            return self.parts
        codes = np.arange(len(self.y)) if self.groups is None else pd.factorize(self.groups)[0]
        place = np.random.default_rng(seed).permutation(codes.max() + 1)[codes] / (codes.max() + 1)
        return place < 0.6, (place >= 0.6) & (place < 0.75), place >= 0.75

    def standardised(self, fit):
        spread = self.X[fit].std(axis=0)
        X = (self.X - self.X[fit].mean(axis=0)) / np.where(spread > 1e-9, spread, 1.0)
        return torch.tensor(X, dtype=torch.float32)


def abalone(frame):
    return Task(pd.get_dummies(frame.drop(columns="y")).to_numpy(float), frame["y"].to_numpy(float))


def middlebury_depth(frame):
    blocks = (frame["row"] // 50 * 1000 + frame["col"] // 50).to_numpy()
    return Task(frame.drop(columns="y").to_numpy(float), frame["y"].to_numpy(), blocks)


def cmu_mocap_knees(frame):
    X = frame.drop(columns=["trial", "y1", "y2"]).to_numpy(float)
    return Task(X, frame[["y1", "y2"]].to_numpy(), frame["trial"].to_numpy())


def stsb_dir(frame):
    u, v = np.split(embed([*frame["sentence1"], *frame["sentence2"]]), 2)
    X = np.c_[np.sum(u * v, axis=1), u * v, np.abs(u - v)]
    names = frame["split"].replace({"dev": "val"})
    parts = [(names == name).to_numpy(copy=True) for name in ("train", "val", "test")]
    # The bins are min(floor(10 y), 49); the nudge keeps labels such as 0.6 out of the bin below.
    return Task(X, frame["y"].to_numpy(), parts=parts, bins=50, bounds=(-1e-9, 5.0))


def embed(sentences):
    """Mean-pooled, unit-length embeddings, cached outside the repository."""
    digest = hashlib.sha256("\n".join([BACKBONE, *sentences]).encode()).hexdigest()[:16]
    cache = Path(tempfile.gettempdir()) / f"bpd-embeddings-{digest}.npy"
    if not cache.exists():
        from transformers import AutoModel, AutoTokenizer

        tokenise, model = (
            AutoTokenizer.from_pretrained(BACKBONE),
            AutoModel.from_pretrained(BACKBONE),
        )
        distinct, found = sorted(dict.fromkeys(sentences), key=len), {}
        for start in range(0, len(distinct), 64):
            batch = distinct[start : start + 64]
            tokens = tokenise(batch, padding=True, truncation=True, return_tensors="pt")
            with torch.no_grad():
                states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            found.update(zip(batch, nn.functional.normalize(states.sum(1)).numpy(), strict=True))
        np.save(cache, np.stack([found[sentence] for sentence in sentences]))
    return np.load(cache)


def new_network(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, n_outputs))


def optimise(parameters, loss, objective, n):
    groups = [{"params": parameters}, {"params": loss.parameters(), "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(groups, lr=RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for rows in torch.randint(n, (STEPS, BATCH)):
        optimiser.zero_grad()
        objective(rows).backward()
        optimiser.step()
        schedule.step()


def train(X, y, loss, seed):
    torch.manual_seed(seed)
    net = new_network(X.shape[1], getattr(loss, "n_outputs", y.shape[1]))
    optimise(net.parameters(), loss, lambda rows: loss(net(X[rows]), y[rows]), len(X))
    return net.requires_grad_(False)


def losses(y):
    """BNI is for scalar labels, and vectors are reweighted one coordinate at a time."""
    if y.shape[1] == 1:
        smoothed = bp.priors.Binned.fit(y, smoothing="lds")
        yield "Inverse reweighting", ReweightedLoss(smoothed)
        yield "Square-root reweighting", ReweightedLoss(smoothed, power=0.5)
        yield "BNI", BNILoss(bp.priors.Binned.fit(y))
    else:
        for name, power in [("Inverse reweighting", 1.0), ("Square-root reweighting", 0.5)]:
            priors = (bp.priors.Binned.fit(column, smoothing="lds") for column in y.T)
            yield name, ByColumn(ReweightedLoss(prior, power=power) for prior in priors)
    yield "GAI", GAILoss(bp.priors.GaussianMixture.fit(y))
    yield "BMC", BMCLoss()
    yield "HistogramLoss", HistogramLoss([bp.priors.Binned.fit(column) for column in y.T])


class ByColumn(nn.ModuleList):
    def forward(self, pred, target):
        return sum(loss(*pair) for loss, *pair in zip(self, pred.T, target.T, strict=True))


def predictions(X, y, parts, seed):
    """Each method's points or distributions for the test rows, from standardised X and y [n, D]."""
    fit, validation, test = parts
    X_fit, y_fit = X[fit], torch.tensor(y[fit], dtype=torch.float32)
    y_rows = y[:, 0] if y.shape[1] == 1 else y
    bounds = y_rows[fit].min(axis=0), y_rows[fit].max(axis=0)
    pred = train(X_fit, y_fit, nn.MSELoss(), seed)(X).numpy().reshape(y_rows.shape)
    yield "MSE", pred[test]
    candidates = []
    for name, loss in losses(y[fit]):
        output, is_histogram = train(X_fit, y_fit, loss, seed)(X), name == "HistogramLoss"
        if not is_histogram:
            yield name, output[test].numpy()
        if is_histogram or hasattr(loss, "noise"):
            loss.calibrate(output[validation], y[validation])
            predict = partial(loss.predict_dist, bounds=None if is_histogram else bounds)
            yield name if is_histogram else f"{name}, in range", (dist := predict(output[test]))
        if is_histogram or name == "GAI":
            medians = predict(output[validation]).median()
            candidates.append(
                (bp.metrics.balanced_mae(y_rows[validation], medians, min_count=5), dist)
            )
    yield "HistogramLoss or GAI, by validation", min(candidates, key=lambda pair: pair[0])[1]
    prior = (bp.priors.Binned if y.shape[1] == 1 else bp.priors.GaussianMixture).fit(y_rows[fit])
    calibration = pred[validation], y_rows[validation]
    yield "MSE, then TTA", bp.adjust(pred[test], prior, calibration=calibration, bounds=bounds)


def scores(task, seed):
    parts = fit, _, test = task.split(seed)
    y = task.y.reshape(len(task.y), -1)
    shift, scale = y[fit].mean(axis=0), y[fit].std(axis=0)
    X = task.standardised(fit)
    truth, binning = y[test], {"bins": task.bins, "bounds": task.bounds, "min_count": 5}
    for name, found in predictions(X, (y - shift) / scale, parts, seed):
        is_dist = isinstance(found, bp.Predictive)
        pred = shift + scale * np.reshape(found.median() if is_dist else found, truth.shape)
        row = {
            "Method": name,
            "MAE": bp.metrics.mae(truth, pred),
            "Balanced MAE": bp.metrics.balanced_mae(truth, pred, **binning),
            "Balanced RMSE": bp.metrics.balanced_rmse(truth, pred, **binning),
            "Tail 10% MAE": bp.metrics.tail_mae(truth, pred, share=0.1),
        }
        if is_dist:
            low, high = (shift + scale * end.reshape(truth.shape) for end in found.interval())
            inside = ((low - 1e-6 <= truth) & (truth <= high + 1e-6)).mean(axis=1)
            row["Coverage"] = bp.metrics.balancing_weights(truth, **binning) @ inside
        yield row


def print_table(name, rows):
    table = pd.DataFrame(rows).groupby("Method", sort=False)
    means, spreads = table.mean(), table.std()
    print(
        f"\n### {name}\n\n| Method | {' | '.join(means.columns)} |\n|"
        + "---|" * (means.shape[1] + 1)
    )
    for method, row in means.iterrows():
        pairs = zip(row, spreads.loc[method], strict=True)
        cells = ("" if np.isnan(mean) else f"{mean:.3f} ± {sd:.3f}" for mean, sd in pairs)
        print(f"| {method} | {' | '.join(cells)} |", flush=True)


def main():
    tasks = {task.__name__: task for task in (abalone, middlebury_depth, cmu_mocap_knees, stsb_dir)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=tasks, default=tasks)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    print(f"Mean ± standard deviation over {args.seeds} seeds.")
    for name in args.only:
        task = tasks[name](pd.read_csv(args.data / "tables" / f"{name}.csv.gz"))
        print_table(name, [row for seed in range(args.seeds) for row in scores(task, seed)])


if __name__ == "__main__":
    main()
