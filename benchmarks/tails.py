"""How often the far quantiles are exceeded, and whether means are right, under `target="train"`.

    python benchmarks/tails.py [--parts tables bags] [--seeds 10] [--first-seed 0]

A label is exp(x/2) times a draw from a Pareto (shape 0.2 or 0.5), lognormal or gamma law, where x
is one of three normal features. It is also mirrored, and set to zero four times in five. A bag has
20 samples round those features. The chance of exceeding a quantile is exact, from the law, and is
averaged over 300 new examples and the seeds. The mean ratio is the median over the seeds. The peer
is LightGBM on a bag's means, with a Pareto tail on the top 3√n of its held-out scaled residuals.
"""

import argparse
import warnings
from itertools import product

import numpy as np
import pandas as pd
from harness import header, in_processes, row
from scipy import stats
from sklearn.model_selection import cross_val_predict

import bpd_prob as bp

LAWS = {
    "Pareto 0.2": stats.genpareto(0.2),
    "Pareto 0.5": stats.genpareto(0.5),
    "Lognormal": stats.lognorm(1.2),
    "Gamma": stats.gamma(2.0),
}
# The sign of the labels, and the share of them that is not zero.
FORMS = {"plain": (1, 1.0), "mirrored": (-1, 1.0), "80% zeros": (1, 0.2)}
SIZES, TEST, BAG_SIZE = (500, 2000), 300, 20
CHANCES = np.array([1e-3, 1e-4])


def peer(x, y, x_new):
    """The quantiles [2, n] that positive labels exceed with the `CHANCES`, and their means."""
    from lightgbm import LGBMRegressor

    learner = LGBMRegressor(
        objective="poisson", n_estimators=60, learning_rate=0.05, num_leaves=4, n_jobs=1, verbose=-1
    )
    scaled, mean = np.sort(y / cross_val_predict(learner, x, y)), learner.fit(x, y).predict(x_new)
    count = int(3 * np.sqrt(len(y)))
    shape, _, scale = stats.genpareto.fit(scaled[-count:] - scaled[-count - 1], floc=0)
    excess = stats.genpareto(shape, scale=scale).isf(CHANCES * len(y) / count)
    return np.outer(scaled[-count - 1] + excess, mean), mean


def one_run(part, law, form, n, seed, with_peer=True):
    """For us and for the peer, each quantile's exceedance over its promise, and the mean ratio."""
    warnings.simplefilter("ignore", bp.DataNotice)
    rng = np.random.default_rng([seed, n, list(LAWS).index(law), list(FORMS).index(form)])
    (sign, share), x = FORMS[form], rng.normal(size=(n + TEST, 3))
    scale = np.exp(x[:, 0] / 2)
    y = scale * LAWS[law].rvs(len(x), random_state=rng) * (rng.random(len(x)) < share)
    X, model = x, bp.DebiasedRegressor(target="train", random_state=seed)
    if part == "bags":
        samples = x[:, None] + rng.normal(size=(len(x), BAG_SIZE, 3))
        X, x, model = list(samples), samples.mean(axis=1), bp.BagRegressor(random_state=seed)
    dist = model.fit(X[:n], sign * y[:n] + 0.0).predict_dist(X[n:])
    ours = sign * dist.quantile(1 - CHANCES if sign > 0 else CHANCES), sign * dist.mean()
    found = []
    for quantiles, mean in (ours, *([peer(x[:n], y[:n], x[n:])] if with_peer else [])):
        found += list(share * LAWS[law].sf(quantiles / scale[n:]).mean(axis=1) / CHANCES)
        found.append(mean.mean() / (share * LAWS[law].mean() * scale[n:].mean()))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", default=["tables", "bags"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    jobs = list(product(options.parts, LAWS, FORMS, SIZES, seeds))
    names = ["99.9%", "99.99%", "Mean", "Peer's 99.9%", "Peer's 99.99%", "Peer's mean"]
    index = pd.MultiIndex.from_tuples(jobs, names=["Inputs", "Law", "Form", "Examples", "seed"])
    runs = pd.DataFrame(in_processes(one_run, jobs), index, names)
    summaries = {name: "median" if "ean" in name else "mean" for name in names}
    for keys in (index.names[:-1], *([name] for name in index.names[:-1])):
        header(*keys, *names)
        for key, values in runs.groupby(list(keys), sort=False).agg(summaries).iterrows():
            row(*map(str, np.atleast_1d(key)), *(f"{value:.2f}" for value in values))
    print(f"\nThe mean ratio of single fits: {runs['Mean'].min():.2f} to {runs['Mean'].max():.2f}.")


if __name__ == "__main__":
    main()
