"""CRPS of the recommended estimators on real data, to compare two versions of the package.

    python benchmarks/crps.py --data DIR --save old.json       # with the other version installed
    python benchmarks/crps.py --data DIR --against old.json

Two thirds of each set train. CRPS is under the training prior, from 50 quantiles, so that both
versions are scored by the same code.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import real_tables
from harness import header, row
from scipy import stats

import bpd_prob as bp

BAGS = ("aircraft_seats", "chem97_schools", "galaxy_groups", "radon_counties")


def crps(name, data):
    if name in BAGS:
        X, y = bp.read_bags(data / "bags" / f"{name}.csv.gz", bag="bag", label="y")
        order = np.random.default_rng(0).permutation(len(y))
        X, y, estimator = X[order], y.to_numpy()[order], bp.BagRegressor
    else:
        (X, y), estimator = real_tables.load(name, data), bp.DebiasedRegressor
    n = 2 * len(y) // 3
    dist = estimator(target="train", random_state=0).fit(X[:n], y[:n]).predict_dist(X[n:])
    gaps = y[n:, None] - dist.quantile(real_tables.LEVELS).T
    return 2 * np.mean(gaps * (real_tables.LEVELS - (gaps < 0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    scores = {name: crps(name, options.data) for name in (*real_tables.TABLES, *BAGS)}
    if options.save:
        options.save.write_text(json.dumps(scores))
    others = json.loads(options.against.read_text()) if options.against else scores
    header("Set", "CRPS", "To the other version's")
    for name, score in scores.items():
        row(name, f"{score:.4g}", f"{score / others[name]:.3f}")
    row("Geometric mean", "", f"{stats.gmean([v / others[k] for k, v in scores.items()]):.3f}")


if __name__ == "__main__":
    main()
