"""The gamma problem of Law et al., against their published figures and the Bayes optimum.

python benchmarks/gamma.py [--models BLR BDR ...] [--seed 0] [--parts varying noisy coverage]

Every model has its default settings, and is trained on 1,500 bags and tested on 1,000. Excess is
the negative log likelihood (NLL) less that of the Bayes-optimal predictor on the same test bags.
"""

import argparse
from functools import cache

import numpy as np
from harness import header, row

import bpd_prob as bp
from bpd_prob.datasets import gamma_optimal, make_gamma_bags

MODELS = ("BLR", "Shrinkage", "BDR", "BagRegressor")
SHARES = (0, 10, 25, 40, 50)
SIZES, BAGS_OF_EACH_SIZE = (5, 20, 100, 1000), 2500

# NLL and MSE for each share, from the authors' result files: one seed, after a grid search.
PUBLISHED = {
    "BLR": [(0.664, 0.238), (0.984, 0.456), (1.162, 0.613), (1.234, 0.690), (1.304, 0.800)],
    "Shrinkage": [(0.212, 0.179), (0.436, 0.315), (0.738, 0.465), (0.947, 0.563), (1.179, 0.725)],
    "BDR": [(0.203, 0.179), (0.405, 0.282), (0.701, 0.430), (0.910, 0.532), (1.137, 0.688)],
    "optimum": [(-0.117, 0.139), (0.045, 0.208), (0.372, 0.350), (0.627, 0.446), (0.888, 0.602)],
}
PUBLISHED_NOISY = {"BLR": 0.68, "Shrinkage": 0.70, "BDR": 0.70}


@cache
def split(seed, share=25, noisy=False):
    """Training and test bags, independent of those for any other arguments."""
    rng = np.random.default_rng([seed, share, noisy])
    design = {"sizes": 1000, "noise": 1.0} if noisy else {"small_share": share / 100}
    return tuple(make_gamma_bags(n, **design, random_state=rng) for n in (1500, 1000))


@cache
def predictor(name, seed, share=25, noisy=False):
    if name == "optimum":
        return lambda X: gamma_optimal(X, noise=float(noisy))
    train, _ = split(seed, share, noisy)
    return getattr(bp, name)(random_state=seed).fit(*train).predict_dist


def scores(name, *setting):
    X, y = split(*setting)[1]
    dist = predictor(name, *setting)(X)
    return bp.metrics.nll(y, dist), bp.metrics.mse(y, dist.mean())


def varying(names, seed):
    shares = [f"s = {share}" for share in SHARES]
    header("NLL / MSE, with s% of bags of five", *shares, "Mean excess")
    optimum = np.array([scores("optimum", seed, share, False) for share in SHARES])

    def report(label, results, best):
        excess = np.mean(np.asarray(results)[:, 0] - np.asarray(best)[:, 0])
        row(label, *(f"{nll:.3f} / {mse:.3f}" for nll, mse in results), f"{excess:.3f}")

    for name in [*names, "optimum"]:
        report(name, [scores(name, seed, share, False) for share in SHARES], optimum)
        if name in PUBLISHED:
            report(f"{name}, published", PUBLISHED[name], PUBLISHED["optimum"])


def noisy(names, seed):
    title = "Bags of 1,000 samples, with N(0, 1) noise on each coordinate"
    header(title, "NLL", "MSE", "Published NLL")
    for name in [*names, "optimum"]:
        nll, mse = scores(name, seed, 25, True)
        published = f"{PUBLISHED_NOISY[name]:.2f}" if name in PUBLISHED_NOISY else ""
        row(name, f"{nll:.3f}", f"{mse:.3f}", published)


def coverage(names, seed):
    title = f"Coverage of 90% intervals, on {BAGS_OF_EACH_SIZE:,} new bags of each size (s = 25)"
    header(title, *(f"N = {size:,}" for size in SIZES))
    sizes = np.repeat(SIZES, BAGS_OF_EACH_SIZE)
    X, y = make_gamma_bags(sizes=sizes, random_state=np.random.default_rng([seed, 1000]))
    for name in [*names, "optimum"]:
        covered = bp.metrics.coverage(y, predictor(name, seed, 25, False)(X), average=False)
        row(name, *(f"{covered[sizes == size].mean():.1%}" for size in SIZES))


def main():
    parts = {part.__name__: part for part in (varying, noisy, coverage)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=["RBFNetwork", *MODELS])
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.models, options.seed)


if __name__ == "__main__":
    main()
