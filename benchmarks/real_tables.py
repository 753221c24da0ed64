"""Real imbalanced tables: `DebiasedRegressor` beside CatBoost and a quantile forest.

    python benchmarks/real_tables.py --data DIR    # DIR/tables/NAME.csv.gz, with a label y
    python benchmarks/real_tables.py --data DIR --tables wine delays diabetes friedman
    python benchmarks/real_tables.py --speed [--data DIR]    # without DIR, on tables that it makes

At most 6,000 random rows of each table. Shuffled 3-fold cross-validation, pooled, at the
predictive median. Balanced MAE is over 20 equal bins of the label's range, without those of under 5
rows. Reweighted CatBoost uses the inverse of a 50-bin histogram that is smoothed over 2 bins. CRPS
and the coverage of 90% intervals are under the training prior.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import fastest, header, row
from scipy import ndimage, stats
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.model_selection import KFold

import bpd_prob as bp

TABLES = (
    *("abalone", "cpuSm", "availPwr", "fuelCons", "accel", "california_housing"),
    *("ames", "concrete", "cps1988", "nmes1988", "quakes", "sacramento"),
)
LEVELS = (np.arange(50) + 0.5) / 50


def skewed(n):
    X, y = make_friedman1(n, noise=2.0, random_state=0)
    return X, np.exp(y / 10)


def load(name, data, seed=0):
    """A DataFrame and its labels, in random order."""
    others = {
        "wine": lambda: bp.read_table(data / "raw" / "winequality-red.csv", label="quality"),
        "delays": bp.datasets.load_delays,
        "diabetes": lambda: load_diabetes(return_X_y=True),
        "friedman": lambda: skewed(3000),
    }
    if name in others:
        X, y = others[name]()
    else:
        X = pd.read_csv(data / "tables" / f"{name}.csv.gz")
        y = X.pop("y")
    rows = np.random.default_rng(seed).permutation(len(y))[:6000]
    return pd.DataFrame(X).iloc[rows].reset_index(drop=True), np.asarray(y, dtype=float)[rows]


def balancing(y):
    bins = np.digitize(y, np.linspace(y.min(), y.max(), 21)[1:-1])
    counts = np.bincount(bins)[bins]
    weights = (counts >= 5) / counts
    return weights / weights.sum()


def catboost(**options):
    from catboost import CatBoostRegressor

    return CatBoostRegressor(verbose=0, allow_writing_files=False, **options)


def one_fold(X, y, train, test, seed):
    from quantile_forest import RandomForestQuantileRegressor

    numbers = pd.get_dummies(X).to_numpy(float)
    counts, edges = np.histogram(y[train], 50)
    density = ndimage.gaussian_filter1d(counts.astype(float), 2)[np.digitize(y[train], edges[1:-1])]
    columns = {"y": y[test]}
    for name, weights in (("plain", None), ("reweighted", 1 / density / np.mean(1 / density))):
        peer = catboost(iterations=400, learning_rate=0.07, random_seed=seed)
        columns[name] = peer.fit(numbers[train], y[train], sample_weight=weights).predict(
            numbers[test]
        )
    forest = RandomForestQuantileRegressor(min_samples_leaf=3, max_features=0.33, random_state=seed)
    filled = np.nan_to_num(numbers, nan=-1e9)
    gaps = y[test, None] - forest.fit(filled[train], y[train]).predict(filled[test], list(LEVELS))

    model = bp.DebiasedRegressor(random_state=seed).fit(X.iloc[train], y[train])
    usual = model.predict_dist(X.iloc[test], target="train")
    ours = y[test, None] - usual.quantile(LEVELS).T
    return pd.DataFrame(
        columns
        | {"balanced": model.predict_dist(X.iloc[test]).median(), "train": usual.median()}
        | {"covered": np.abs(usual.pit(y[test], seed + 1) - 0.5) <= 0.45}
        | {k: 2 * np.mean(v * (LEVELS - (v < 0)), 1) for k, v in (("crps", ours), ("forest", gaps))}
    )


def accuracy(names, data, seed):
    columns = "Balanced MAE to reweighted CatBoost's", "MAE to CatBoost's", "CRPS to the forest's"
    header("Table", *columns, "Coverage")
    ratios = []
    for name in names:
        X, y = load(name, data, seed)
        folds = KFold(3, shuffle=True, random_state=seed).split(y)
        pooled = pd.concat([one_fold(X, y, train, test, seed) for train, test in folds])
        errors, weights = pooled.sub(pooled["y"], axis=0).abs(), balancing(pooled["y"].to_numpy())
        ratios.append(
            [
                weights @ errors["balanced"] / (weights @ errors["reweighted"]),
                errors["train"].mean() / errors["plain"].mean(),
                pooled["crps"].mean() / pooled["forest"].mean(),
            ]
        )
        row(name, *(f"{ratio:.3f}" for ratio in ratios[-1]), f"{pooled['covered'].mean():.1%}")
    for title, values in ("Geometric mean", stats.gmean(ratios)), ("Worst", np.max(ratios, 0)):
        row(title, *(f"{value:.3f}" for value in values), "")


def speed(names, data, seed):
    header("Fit", "Rows", "Default CatBoost (s)", "DebiasedRegressor (s)", "Ratio")
    for name in names:
        X, y = load(name, data, seed)
        peer = fastest(partial(catboost().fit, pd.get_dummies(X).to_numpy(float), y), 2)
        own = fastest(partial(bp.DebiasedRegressor(random_state=seed).fit, X, y), 2)
        row(name, f"{len(y):,}", f"{peer:.2f}", f"{own:.2f}", f"{own / peer:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    names = options.tables or (TABLES if options.data else ("diabetes", "friedman", "delays"))
    (speed if options.speed else accuracy)(names, options.data, options.seed)


if __name__ == "__main__":
    main()
