"""Estimating an unknown label shift: its error, its intervals, and the test of its assumption.

    python benchmarks/shift.py --data DIR    # DIR/tables/*.csv.gz and DIR/bags/*.csv.gz
    python benchmarks/shift.py               # simulated populations, whose labels are known

With --data, a default model is fitted to a random half. The other half is resampled by its labels
alone: flat over the central 99% of their range, or tilted toward high, low or middle ranks. Errors
are Wasserstein distances from the resampled labels, in standard deviations of the training labels.
"EM" is the textbook re-estimation of the prior on the same cells. The NLL columns are changes from
the training prior to the estimated one, on the shifted rows and on the unshifted half.
Last, the numeric feature most correlated with the label is raised by one standard deviation.

Simulated labels are Normal(5, 1.5²) in training, and four features each measure the label with
standard normal noise. In the covariate shift, the label is instead the sum of two features and
noise. "Band" is the share of cells whose 90% band holds their true share.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import LinearRegression

import bpd_prob as bp

TABLES = ("abalone", "california_housing", "accel")
BAGS = ("aircraft_seats", "galaxy_groups", "chem97_schools")
ROWS = 1000


def load(name, data):
    if name in BAGS:
        X, y = bp.read_bags(data / "bags" / f"{name}.csv.gz", bag="bag", label="y")
        return bp.BagRegressor, X.__getitem__, y.to_numpy()
    X, y = bp.read_table(data / "tables" / f"{name}.csv.gz", label="y")
    return bp.DebiasedRegressor, X.take, y.to_numpy()


def shifts(y):
    """The weight of each row under each new label distribution."""
    rank = stats.rankdata(y) / len(y)
    return {
        "flat": bp.metrics.balancing_weights(
            y, bins=10, bounds=tuple(np.quantile(y, [0.005, 0.995]))
        ),
        "high": np.exp(4 * rank),
        "low": np.exp(-4 * rank),
        "middle": stats.norm.pdf(rank, 0.5, 0.15),
    }


def distance(prior, y):
    return stats.wasserstein_distance(prior.quantile((np.arange(2000) + 0.5) / 2000), y)


def textbook_em(dist, shift, y):
    """The distance of the maximum likelihood cell masses, from samples of each predictive."""
    cells = np.searchsorted(shift.edges[1:-1], dist.sample(64, random_state=0))
    predicted = np.mean(cells[..., None] == np.arange(len(shift.train_shares)), axis=0)
    shares = shift.train_shares
    for _ in range(200):
        joint = predicted * shares / shift.train_shares
        shares = np.mean(joint / joint.sum(axis=1, keepdims=True), axis=0)
    density = np.maximum(shares, 1e-12) / np.diff(shift.edges)
    return distance(bp.priors.Binned(shift.edges, np.log(density)), y)


def nll_change(model, X, y, shift):
    before, after = (model.predict_dist(X, target=target) for target in ("train", shift))
    return bp.metrics.nll(y, after) - bp.metrics.nll(y, before)


def with_moved_feature(X, y):
    """The inputs with their most telling numeric feature raised by one sd, and its name."""
    frame = X
    if isinstance(X, bp.Bags):
        frame, y = X.collect().frame, np.repeat(y, X.sizes)
    frame = frame.reset_index(drop=True)
    name = frame.select_dtypes("number").corrwith(pd.Series(y)).abs().idxmax()
    frame = frame.assign(**{name: frame[name] + frame[name].std()})
    if isinstance(X, bp.Bags):
        return bp.Bags.from_rows(frame, X.sizes, covariates=X.covariates), name
    return frame, name


def measured(n, rng, mean=5.0, sd=1.5, offset=0.0, gain=1.0):
    """Features, labels and the labels' distribution. `offset` and `gain` move the first feature."""
    y = rng.normal(mean, sd, n)
    X = y[:, None] + rng.normal(size=(n, 4))
    X[:, 0] = gain * X[:, 0] + offset
    return X, y, stats.norm(mean, sd)


def caused(n, rng, offset=0.0):
    X = rng.normal(size=(n, 4)) + np.array([offset, 0, 0, 0])
    return X, 5 + X[:, 0] + X[:, 1] + rng.normal(size=n), stats.norm(5 + offset, np.sqrt(3))


POPULATIONS = {
    measured: {
        "no shift": {},
        "labels Normal(5.2, 1.5²)": {"mean": 5.2},
        "labels Normal(6.5, 1)": {"mean": 6.5, "sd": 1.0},
        "a feature + 0.25": {"offset": 0.25},
        "a feature + 0.5": {"offset": 0.5},
        "a feature + 1": {"offset": 1.0},
        "a feature + 3": {"offset": 3.0},
        "a feature × 1.5": {"gain": 1.5},
    },
    caused: {"covariate shift": {"offset": 1.0}},
}


def outcome(shift, truth):
    low, high = shift.mean_interval(0.9)
    lower, upper = np.quantile(shift.shares, [0.05, 0.95], axis=0)
    shares = np.diff(truth.cdf(shift.edges[1:-1]), prepend=0.0, append=1.0)
    return {
        "test fails": shift.assumption == "failed",
        "error of the mean": shift.prior.mean - truth.mean(),
        "90% interval covers": low <= truth.mean() <= high,
        "width": high - low,
        "band": np.mean((lower <= shares) & (shares <= upper)),
    }


def simulated(options):
    for n_train in options.train_rows:
        found = {}
        for seed in range(options.seed, options.seed + options.repeats):
            rng = np.random.default_rng(seed)
            for draw, changes in POPULATIONS.items():
                model = bp.DebiasedRegressor(LinearRegression(), random_state=seed)
                model.fit(*draw(n_train, rng)[:2])
                for name, change in changes.items():
                    X, _, truth = draw(options.new_rows, rng, **change)
                    found[name, seed] = outcome(bp.estimate_shift(model, X), truth)
        table = pd.DataFrame(found).T.astype(float).groupby(level=0, sort=False).mean()
        print(f"\n{n_train:,} training rows\n{table.round(2).to_string()}", flush=True)


def real(options):
    ratios, costs, failed = [], [], []
    print("| data | shift | plain predictions | EM | ours | ours / plain | NLL change | misfits |")
    print("|---" * 8 + "|")
    for name in options.sets:
        rng, (estimator, rows, y) = np.random.default_rng(options.seed), load(name, options.data)
        train, test = np.array_split(rng.permutation(len(y)), 2)
        model = estimator(target="train", random_state=options.seed).fit(rows(train), y[train])
        for kind, weights in shifts(y[test]).items():
            at = rng.choice(test, min(ROWS, len(test)), p=weights / weights.sum())
            X = rows(at)
            shift, dist = bp.estimate_shift(model, X), model.predict_dist(X)
            plain = stats.wasserstein_distance(dist.mean(), y[at])
            errors = np.array(
                [plain, textbook_em(dist, shift, y[at]), distance(shift.prior, y[at])]
            )
            ratios.append(errors[2] / plain)
            cells = " | ".join(f"{error:.3f}" for error in errors / y[train].std())
            change = nll_change(model, X, y[at], shift)
            cells += f" | {ratios[-1]:.2f} | {change:+.3f}"
            failed.append(shift.assumption == "failed")
            print(f"| {name} | {kind} | {cells} | {shift.misfits} |", flush=True)
        X, labels = rows(test[:ROWS]), y[test[:ROWS]]
        shift = bp.estimate_shift(model, X)
        costs.append(nll_change(model, X, labels, shift))
        failed.append(shift.assumption == "failed")
        print(f"| {name} | none | | | | | {costs[-1]:+.3f} | {shift.misfits} |")
        X, feature = with_moved_feature(X, labels)
        print(f"| {name} | {feature} moved | | | | | | {bp.estimate_shift(model, X).misfits} |")
    print(
        f"\nWasserstein error over the plain predictions': {stats.gmean(ratios):.2f} in geometric"
        f" mean, {max(ratios):.2f} at worst. With no shift, NLL rises by {max(costs):.3f} at most."
        f" With no feature moved, the test fails {sum(failed)} of {len(failed)} times."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=TABLES + BAGS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--train-rows", type=int, nargs="+", default=[100, 2000])
    parser.add_argument("--new-rows", type=int, default=500)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    (real if options.data else simulated)(options)


if __name__ == "__main__":
    main()
