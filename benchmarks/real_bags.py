"""Real bags: `BagRegressor` beside boosting and extra trees on summary statistics.

    python benchmarks/real_bags.py --data DIR      # DIR/bags/*.csv.gz, with columns bag and y

Shuffled 5-fold cross-validation over bags. A peer's predictive is normal, with its cross-validated
residual variance. NLL is that of the label's cell among 20 equal bins of the training range.
A set with yes/no labels gets its Brier score, and is left out of the means.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold

import bpd_prob as bp

PEERS = {
    "LightGBM": lambda seed: LGBMRegressor(
        n_estimators=300, learning_rate=0.03, num_leaves=15, verbose=-1, n_jobs=0, random_state=seed
    ),
    "extra trees": lambda seed: ExtraTreesRegressor(300, min_samples_leaf=3, random_state=seed),
}
OURS = {"BLR": bp.BLR, "BagRegressor": bp.BagRegressor}


def summaries(frame):
    """Each feature's mean, sd, min, median and max, and the bag's size."""
    groups = frame.drop(columns="y").groupby("bag", sort=False)
    table = groups.agg(["mean", "std", "min", "median", "max"]).fillna(0.0)
    return np.column_stack([table, groups.size()])


def cell_nll(cdf, y, y_train):
    edges = np.linspace(y_train.min(), y_train.max(), 21)
    cell = np.digitize(y, edges[1:-1])
    upper = np.where(cell == 19, 1.0, cdf(edges[cell + 1]))
    lower = np.where(cell == 0, 0.0, cdf(edges[cell]))
    return -np.log(np.maximum(upper - lower, 1e-12))


def score_peer(make, frame, y, folds):
    table, predicted, nll = summaries(frame), np.empty(len(y)), np.empty(len(y))
    for train, test in folds:
        predicted[test] = make().fit(table[train], y[train]).predict(table[test])
    for train, test in folds:
        cdf = stats.norm(predicted[test], np.std(y - predicted)).cdf
        nll[test] = cell_nll(cdf, y[test], y[train])
    return np.mean((y - predicted) ** 2), nll.mean()


def score_ours(model, X, y, folds):
    predicted, nll = np.empty(len(y)), np.empty(len(y))
    for train, test in folds:
        dist = model.fit(X[train], y[train]).predict_dist(X[test])
        predicted[test], nll[test] = dist.mean(), cell_nll(dist.cdf, y[test], y[train])
    return np.mean((y - predicted) ** 2), nll.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    seed, names, ratios, gains = options.seed, [*PEERS, *OURS], [], []
    print(f"| R² / NLL | {' | '.join(names)} | MSE / better peer's |\n|---" + "|---" * 5 + "|")
    for path in sorted((options.data / "bags").glob("*.csv*")):
        frame = pd.read_csv(path)
        X, y = bp.read_bags(frame, bag="bag", label="y")
        y = y.to_numpy()
        folds = list(KFold(5, shuffle=True, random_state=seed).split(y))
        peers = [score_peer(lambda m=m: m(seed), frame, y, folds) for m in PEERS.values()]
        ours = [score_ours(model(random_state=seed), X, y, folds) for model in OURS.values()]
        best_mse, best_nll = np.min(peers, axis=0)
        ratio = ours[-1][0] / best_mse
        if set(y) == {0, 1}:
            brier = f"Brier score {ours[-1][0]:.3f}, and the better peer's {best_mse:.3f}"
            print(f"| {path.name.split('.')[0]} | | | | {brier} | {ratio:.3f} |", flush=True)
            continue
        ratios.append(ratio)
        gains.append(best_nll - ours[-1][1])
        cells = " | ".join(f"{1 - mse / y.var():.3f} / {nll:.3f}" for mse, nll in peers + ours)
        print(f"| {path.name.split('.')[0]} | {cells} | {ratio:.3f} |", flush=True)
    print(
        f"\nBagRegressor against the better peer: MSE ratio {stats.gmean(ratios):.3f} in geometric"
        f" mean and {max(ratios):.3f} at worst; NLL lower by {np.mean(gains):.3f} on average."
    )


if __name__ == "__main__":
    main()
