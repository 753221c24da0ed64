"""Fits on a GPU beside the same fits on the CPU, with their predictions compared.

    python benchmarks/gpu.py [--device cuda] [--bags 5000] [--seconds 120]

A tiny fit on each device comes first, so that imports and starting the card are not timed. NUTS's
time includes compiling. The difference is the largest gap between the two predictions, in
predictive standard deviations. No fit starts once `--seconds` have passed, and the command fails
if any fit fails or differs by more than 0.2.
"""

import argparse
import time
import traceback
from functools import partial

import numpy as np
from harness import fastest, header, row
from sweep_jobs import bags, table

import bpd_prob as bp

LARGEST_DIFFERENCE = 0.2


def compare(name, make, X, y, device):
    """Print one row of the table, and return whether the two fits agree."""
    models = [make(device=each, random_state=0) for each in (device, "cpu")]
    there, here = (fastest(partial(model.fit, X, y), 1) for model in models)
    (found, _), (mean, sd) = (model.predict(X[:200], return_std=True) for model in models)
    gap = np.max(np.abs(found - mean) / sd)
    row(name, f"{there:.2f}", f"{here:.2f}", f"{here / there:.1f}×", f"{gap:.3f}")
    return gap <= LARGEST_DIFFERENCE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bags", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    bagged, rows = bags(options.bags, features=32), table(20 * options.bags, features=32)
    for device in (options.device, "cpu"):
        bp.Shrinkage(n_landmarks=5, inference="map", device=device).fit(*bags(50))
    nuts = bp.NUTS(draws=500, warmup=300)
    jobs = {
        "BLR, 500 landmarks": (partial(bp.BLR, n_landmarks=500), bagged),
        "BayesianPD, MAP": (partial(bp.BayesianPD, inference="map"), rows),
        "BayesianPD, Laplace": (partial(bp.BayesianPD, inference="laplace"), rows),
        "BDR, SVI": (partial(bp.BDR, n_landmarks=50, inference="svi"), bagged),
        "BagRegressor": (bp.BagRegressor, bagged),
        "BDR, NUTS": (partial(bp.BDR, n_landmarks=30, inference=nuts), bagged),
    }
    header("Fit", f"{options.device} (s)", "cpu (s)", "Speed-up", "Difference")
    failed = []
    for name, (make, (X, y)) in jobs.items():
        if time.monotonic() > deadline:
            row(name, "not run", "", "", "")
            continue
        try:
            if not compare(name, make, X, y, options.device):
                failed.append(name)
        except Exception:
            # Time on a card is scarce, so one failure does not hide the other results.
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
