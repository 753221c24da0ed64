"""Fits on a GPU beside the same fits on the CPU, with their predictions compared.

    python benchmarks/gpu.py [--device cuda] [--bags 10000]

Each fit is run twice and the quicker is reported, so compiling is not counted. The difference is
the largest gap between the two predictions, in predictive standard deviations.
"""

import argparse
from functools import partial

import numpy as np
from harness import fastest, header, row
from sweep_jobs import bags, table

import bpd_prob as bp


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bags", type=int, default=10_000)
    options = parser.parse_args()
    bagged, rows = bags(options.bags, features=64), table(10 * options.bags, features=64)
    jobs = {
        "BLR, 500 landmarks": (partial(bp.BLR, n_landmarks=500), bagged),
        "BDR, SVI": (partial(bp.BDR, inference="svi"), bagged),
        "BDR, NUTS": (bp.BDR, bagged),
        "BagRegressor": (bp.BagRegressor, bagged),
        "BayesianPD": (bp.BayesianPD, rows),
    }
    header("Fit", f"{options.device} (s)", "cpu (s)", "Speed-up", "Difference")
    for name, (make, (X, y)) in jobs.items():
        models = [make(device=device, random_state=0) for device in (options.device, "cpu")]
        there, here = (fastest(partial(model.fit, X, y), 2) for model in models)
        (found, _), (mean, sd) = (model.predict(X[:500], return_std=True) for model in models)
        gap = np.max(np.abs(found - mean) / sd)
        row(name, f"{there:.2f}", f"{here:.2f}", f"{here / there:.1f}×", f"{gap:.3f}")


if __name__ == "__main__":
    main()
