"""Real imbalanced tables: `DebiasedRegressor` beside its base learner and reweighting.

    python benchmarks/real_tables.py --data DIR    # DIR/tables/NAME.csv.gz, with a label y
    python benchmarks/real_tables.py --data DIR --tables wine delays diabetes
    python benchmarks/real_tables.py --speed

Shuffled 3-fold cross-validation, predictions pooled. Balanced MAE is over 20 equal bins of the
label range, without those of under 5 rows, as a ratio to that of the uncorrected LightGBM.
Coverage is that of 90% intervals: under the balanced target on test rows weighted to be flat over
the training range; likewise under a uniform target on the central 99% of the labels, where the
weights rest on more rows; and under the training prior on the test rows as they are.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from harness import fastest
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.model_selection import KFold

import bpd_prob as bp

TABLES = ("abalone", "cpuSm", "availPwr", "fuelCons", "accel", "california_housing")


def learner(seed):
    # n_jobs=0 follows OMP_NUM_THREADS.
    return LGBMRegressor(
        n_estimators=150, learning_rate=0.07, n_jobs=0, verbose=-1, random_state=seed
    )


def skewed(n):
    X, y = make_friedman1(n, noise=2.0, random_state=0)
    return X, np.exp(y / 10)


def load(name, data):
    """Features as numbers, and labels."""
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
    return pd.get_dummies(pd.DataFrame(X)).to_numpy(float), np.asarray(y, dtype=float)


def one_fold(X, y, X_test, y_test, seed):
    def reweighted(power):
        weights = bp.reweighting.label_weights(y, power=power)
        return learner(seed).fit(X, y, sample_weight=weights).predict(X_test)

    def covered(dist):
        low, high = dist.interval(0.9)
        return (low <= y_test) & (y_test <= high)

    model = bp.DebiasedRegressor(learner(seed), random_state=seed).fit(X, y)
    balanced, train = model.predict_dist(X_test), model.predict_dist(X_test, target="train")
    central = np.quantile(y, [0.005, 0.995], method="nearest")
    low, high = central + np.diff(np.unique(y)).min() * np.array([-0.5, 0.5])
    columns = {
        "y": y_test,
        "base": learner(seed).fit(X, y).predict(X_test),
        "LDS": reweighted(1.0),
        "√LDS": reweighted(0.5),
        "ours, median": balanced.median(),
        "ours, mean": balanced.mean(),
        "train": train.median(),
        "covered": covered(balanced),
        "in range": (y.min() <= y_test) & (y_test <= y.max()),
        "covered in centre": covered(model.predict_dist(X_test, bp.priors.Uniform(low, high))),
        "central": (low <= y_test) & (y_test <= high),
        "covered in train": covered(train),
    }
    return pd.DataFrame(columns | {"share": model.reweighting_, "strength": model.correction_})


def accuracy(names, data, seed):
    methods, ratios = ["LDS", "√LDS", "ours, median", "ours, mean"], []
    coverages = [f"coverage, {target}" for target in ("balanced", "central", "train")]
    extras = ["reweighting, correction", *coverages, "MAE, train"]
    print("| balanced MAE ratio | " + " | ".join(methods + extras) + " |\n" + "|---" * 10 + "|")
    for name in names:
        X, y = load(name, data)
        folds = KFold(3, shuffle=True, random_state=seed).split(y)
        pooled = pd.concat([one_fold(X[a], y[a], X[b], y[b], seed) for a, b in folds])
        y = pooled["y"].to_numpy()
        weights = bp.metrics.balancing_weights(y, min_count=5, bounds=(y.min(), y.max()))
        errors = pooled[["base", "train", *methods]].sub(y, axis=0).abs()
        ratios.append(weights @ errors[methods] / (weights @ errors["base"]))
        inside, central = pooled[pooled["in range"]], pooled[pooled["central"]]
        cells = [f"{ratio:.3f}" for ratio in ratios[-1]] + [
            f"{pooled['share'].mean():.2f}, {pooled['strength'].mean():.2f}",
            f"{bp.metrics.balancing_weights(inside['y']) @ inside['covered']:.1%}",
            f"{bp.metrics.balancing_weights(central['y']) @ central['covered in centre']:.1%}",
            f"{pooled['covered in train'].mean():.1%}",
            f"{errors['train'].mean() / errors['base'].mean():.3f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for title, values in {
        "geometric mean": stats.gmean(ratios),
        "worst": np.max(ratios, 0),
    }.items():
        print(f"| **{title}** | {' | '.join(f'{value:.3f}' for value in values)} | | | | | |")


def speed(rows, seed):
    X, y = skewed(rows)
    base, ours = learner(seed), bp.DebiasedRegressor(learner(seed), random_state=seed)
    print(f"| {rows:,} rows | LightGBM | DebiasedRegressor | ratio |\n" + "|---" * 4 + "|")
    jobs = {
        "fit": (lambda: base.fit(X, y), lambda: ours.fit(X, y)),
        "predict": (lambda: base.predict(X), lambda: ours.predict(X)),
        "predict, with intervals": (
            lambda: base.predict(X),
            lambda: ours.predict_dist(X).to_frame(),
        ),
    }
    for name, pair in jobs.items():
        peer, own = map(fastest, pair)
        print(f"| {name} | {peer:.2f} s | {own:.2f} s | {own / peer:.1f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--rows", type=int, default=100_000, help="for --speed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.speed:
        speed(options.rows, options.seed)
    elif options.data is None:
        parser.error("pass --data DIR or --speed")
    else:
        accuracy(options.tables, options.data, options.seed)


if __name__ == "__main__":
    main()
