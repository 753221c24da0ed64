"""`BagRegressor.fit` beside LightGBM on summary statistics, the summaries included.

    python benchmarks/bag_speed.py [--bags 10000]

Bags have about 100 samples of five features. Both sides start from one long table in memory, and
their errors on new bags are printed beside their times.
"""

import argparse

import numpy as np
from harness import fastest, header, row
from real_bags import PEERS, summaries
from sweep_jobs import long_table, usual_sizes

import bpd_prob as bp


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bags", type=int, default=10_000)
    n = parser.parse_args().bags
    frame = long_table(usual_sizes(n + 2000)).drop(columns="kind")
    old, new = frame[frame["bag"] < n], frame[frame["bag"] >= n]
    peer, ours = PEERS["LightGBM"](0), bp.BagRegressor(random_state=0)
    X_new, y_new = bp.read_bags(new, bag="bag", label="y")

    theirs = fastest(lambda: peer.fit(summaries(old), old.groupby("bag")["y"].first()))
    own = fastest(lambda: ours.fit(*bp.read_bags(old, bag="bag", label="y")))
    header(f"{n:,} bags, {len(old):,} samples", "Fit (s)", "Ratio", "Held-out MSE")
    for name, seconds, predicted in [
        ("Summaries and LightGBM", theirs, peer.predict(summaries(new))),
        ("BagRegressor", own, ours.predict(X_new)),
    ]:
        error = np.mean((predicted - y_new) ** 2)
        row(name, f"{seconds:.2f}", f"{seconds / theirs:.1f}×", f"{error:.3f}")


if __name__ == "__main__":
    main()
