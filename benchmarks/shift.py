"""Estimating an unknown label shift, on real tables and bags resampled to new label distributions.

    python benchmarks/shift.py --data DIR    # DIR/tables/*.csv.gz and DIR/bags/*.csv.gz

A default model is fitted to a random half. The other half is resampled by its labels alone:
flat over the central 99% of their range, or tilted toward high, low or middle ranks. Errors are
Wasserstein distances from the resampled labels, in standard deviations of the training labels.
"EM" is the textbook re-estimation of the prior on the same cells. The NLL columns are changes from
the training prior to the estimated one, on the shifted rows and on the unshifted half.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=TABLES + BAGS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ratios, costs = [], []
    print("| data | shift | plain predictions | EM | ours | ours / plain | NLL change |")
    print("|---" * 7 + "|")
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
            print(f"| {name} | {kind} | {cells} | {ratios[-1]:.2f} | {change:+.3f} |", flush=True)
        X, labels = rows(test[:ROWS]), y[test[:ROWS]]
        costs.append(nll_change(model, X, labels, bp.estimate_shift(model, X)))
        print(f"| {name} | none | | | | | {costs[-1]:+.3f} |", flush=True)
    print(
        f"\nWasserstein error over the plain predictions': {stats.gmean(ratios):.2f} in geometric"
        f" mean, {max(ratios):.2f} at worst. With no shift, NLL rises by {max(costs):.3f} at most."
    )


if __name__ == "__main__":
    main()
