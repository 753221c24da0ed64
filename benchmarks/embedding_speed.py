"""`BLR.predict`, against scikit-learn's kernel and a pandas group mean.

python benchmarks/embedding_speed.py [--samples 1000000] [--features 5] [--landmarks 100]

Both sides start from samples in memory. Ours checks and standardises the columns and predicts on
the clock, while the baseline is handed standardised columns and stops at the mean embeddings. The
difference is that of the two sides' predictions, in predictive standard deviations.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from harness import fastest, header, row
from sklearn.metrics.pairwise import rbf_kernel

import bpd_prob as bp


def fit(features, n_landmarks, rng):
    rows = rng.normal(size=(2000, 50, features))
    y = np.tanh(rows[..., 0] + rows[..., -1] ** 2).mean(axis=1) + rng.normal(0, 0.03, len(rows))
    return bp.BLR(n_landmarks=n_landmarks, random_state=0, device="cpu").fit(rows, y)


def compare(model, rows, sizes, repeats):
    bags, fitted = bp.Bags.from_rows(rows, sizes), model.fitted_
    landmarks, bag = fitted.design.landmarks, np.repeat(np.arange(len(sizes)), sizes)
    x = fitted.design.encoder.transform(pd.DataFrame(rows))
    gamma = 0.5 / landmarks.length_scale[0] ** 2

    def baseline():
        values = rbf_kernel(x, landmarks.points, gamma=gamma)
        return pd.DataFrame(values, copy=False).groupby(bag).mean().to_numpy()

    features = {"features": baseline() - fitted.initial.basis.centre, "size": sizes}
    expected = fitted.predictive(features, bags.ids, "train")
    difference = np.max(np.abs(model.predict(bags) - expected.mean()) / expected.std())
    if not difference < 1e-2:
        raise SystemExit(f"the predictions differ by {difference:.1e} standard deviations")
    # They take turns, so that a busy spell on the machine does not fall on one side alone.
    steps = lambda: model.predict(bags), lambda: model.predict_dist(bags).mean()
    rounds = [[fastest(baseline, 1), *(fastest(step) for step in steps)] for _ in range(repeats)]
    return *np.min(rounds, axis=0), difference


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10**6)
    parser.add_argument("--features", type=int, default=5)
    parser.add_argument("--landmarks", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    n, rng = options.samples, np.random.default_rng(0)
    model = fit(options.features, options.landmarks, rng)
    rows = rng.normal(size=(n, options.features))
    # These bags are unlike the training ones in size.
    warnings.simplefilter("ignore", bp.DataNotice)
    print(f"{n:,} samples, {options.features} features, {options.landmarks} landmarks")
    header("Bag size", "Baseline", "`predict`", "`predict_dist`, then `mean`", "Difference")
    for size in (10, 100, 1000):
        sizes = np.diff(np.append(np.arange(0, n, size), n))
        theirs, *ours, difference = compare(model, rows, sizes, options.repeats)
        times = (f"{1e3 * each:,.0f} ms, {theirs / each:.1f}×" for each in ours)
        row(f"{size:,}", f"{1e3 * theirs:,.0f} ms", *times, f"{difference:.0e}")


if __name__ == "__main__":
    main()
