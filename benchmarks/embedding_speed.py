"""Embedding bags at landmarks, against scikit-learn's kernel and a pandas group mean.

python benchmarks/embedding_speed.py [--samples 1000000] [--features 5] [--landmarks 100]

Both sides start from samples in memory and end with the mean embeddings. Ours also checks and
standardises the columns on the clock, while the baseline is handed standardised ones.
"""

import argparse

import numpy as np
import pandas as pd
from harness import fastest
from sklearn.metrics.pairwise import rbf_kernel

import bpd_prob as bp
from bpd_prob.embedding.pipeline import EncodedSample, embed


def compare(rows, sizes, n_landmarks, repeats):
    bags = bp.Bags.from_rows(rows, sizes)
    sample = EncodedSample.draw(bags, seed=0)
    candidates = sample.landmarks(n_landmarks, "rbf", None, seed=0)
    landmarks = candidates[len(candidates) // 2]
    x, bag = sample.encoder.transform(pd.DataFrame(rows)), np.repeat(np.arange(len(sizes)), sizes)
    gamma = 0.5 / landmarks.length_scale[0] ** 2

    def baseline():
        values = rbf_kernel(x, landmarks.points, gamma=gamma)
        return pd.DataFrame(values, copy=False).groupby(bag).mean().to_numpy()

    def ours():
        return embed(bags, sample.encoder, [landmarks], "cpu")[0]

    difference = np.abs(ours() - baseline()).max()
    if not difference < 1e-5:
        raise SystemExit(f"the embeddings differ by {difference:.1e}")
    # They take turns, so that a busy spell on the machine does not fall on one side alone.
    rounds = [(fastest(baseline, 2), fastest(ours, 4)) for _ in range(repeats)]
    return *np.min(rounds, axis=0), difference


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10**6)
    parser.add_argument("--features", type=int, default=5)
    parser.add_argument("--landmarks", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    n = options.samples
    rows = np.random.default_rng(0).normal(size=(n, options.features))
    print(f"{n:,} samples, {options.features} features, {options.landmarks} landmarks\n")
    print("| Bag size | scikit-learn and pandas | bpd-prob | Speed-up | Largest difference |")
    print("|---" * 5 + "|")
    for size in (10, 100, 1000, n):
        sizes = np.diff(np.append(np.arange(0, n, size), n))
        theirs, ours, difference = compare(rows, sizes, options.landmarks, options.repeats)
        times = f"{1e3 * theirs:,.0f} ms | {1e3 * ours:,.0f} ms | {theirs / ours:.1f}×"
        print(f"| {size:,} | {times} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
