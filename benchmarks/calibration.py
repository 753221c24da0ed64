"""Coverage of 90% intervals, on a grid of estimators, label kinds, sizes and targets.

    python benchmarks/calibration.py [--parts tables bags conformal] [--figure docs/calibration.png]

Labels are drawn first and features from them, so that any label prior can be tested. Under "train"
the test labels come from the generator, and under "balanced" from the fitted model's own balanced
prior. Coverage is randomised at atoms. A cell is repeated until its standard error is under 1.5
points. "censored" training labels are hidden above a random limit, and are judged as they really
are. "dependent" examples come site by site, unannounced, and are tested on new sites.
"""

import argparse
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from harness import header, row

import bpd_prob as bp

# Each kind is a function of a standard normal z, and features are noisy measurements of `trace(y)`.
KINDS = {
    "continuous": (lambda z: z, lambda y: y),
    "heavy-tailed": (np.exp, lambda y: np.log(np.maximum(y, 1e-3))),
    "counts": (lambda z: np.floor(np.exp(0.7 * z + 0.8)), lambda y: 1.8 * np.log1p(np.abs(y))),
    "yes/no": (lambda z: 1.0 * (z > 0.6), lambda y: 1.5 * y),
    "zero-heavy": (lambda z: np.maximum(z - 0.2, 0) ** 1.5, lambda y: 2 * np.sqrt(np.abs(y))),
    "capped": (lambda z: np.minimum(z, 1.0), lambda y: y),
    "ratings": (lambda z: np.clip(np.round(z + 3.3), 1, 5), lambda y: y),
    "censored": (lambda z: z, lambda y: y),
    "dependent": (lambda z: z, lambda y: y),
}
SITE_ROWS = 5
SIZES = {"tables": (10, 30, 100, 1000, 10_000), "bags": (10, 30, 100, 1000, 10_000)}
BAG_SIZES = (2, 8, 30)
TEST, GREATEST_ERROR = 600, 0.015


def by_site(rng, shape, site_rows):
    """Standard normals, of whose variance each run of `site_rows` shares nine tenths."""
    own = rng.normal(size=shape)
    if site_rows == 1:
        return own
    return 0.1**0.5 * own + 0.9**0.5 * rng.normal(size=shape)[np.arange(len(own)) // site_rows]


def inputs(part, kind, y, rng, site_rows=1):
    """Three features, one of them useless. A bag's samples scatter round them."""
    trace = KINDS[kind][1](y)
    noise = by_site(rng, (len(y), 3), site_rows)
    x = np.outer(trace, [1.0, 0.5, 0.0]) + [0.5, 0.7, 1.0] * noise
    if part == "tables":
        return x
    sizes = rng.choice(BAG_SIZES, len(y))
    return bp.Bags.from_rows(np.repeat(x, sizes, axis=0) + rng.normal(size=(sizes.sum(), 3)), sizes)


def one_run(part, kind, n, seed):
    """The coverage under each target, and for bags at each size."""
    rng = np.random.default_rng([seed, n, list(KINDS).index(kind)])
    site_rows = SITE_ROWS if kind == "dependent" else 1
    y = seen = KINDS[kind][0](by_site(rng, n, site_rows))
    if kind == "censored":
        limits = rng.normal(0.5, 1.0, n)
        seen = bp.Censored(np.minimum(y, limits), np.where(y > limits, np.inf, y))
    estimator = bp.DebiasedRegressor if part == "tables" else bp.BagRegressor
    model, found = estimator(random_state=seed).fit(inputs(part, kind, y, rng, site_rows), seen), {}
    count = TEST if n > 100 else TEST // 3
    tests = {
        "train": KINDS[kind][0](rng.normal(size=count)),
        "balanced": model.fitted_.target.resolve("balanced").sample(count, rng),
    }
    for target, labels in tests.items():
        X = inputs(part, kind, labels, rng)
        inside = np.abs(model.predict_dist(X, target).pit(labels, rng) - 0.5) <= 0.45
        found[target] = inside.mean()
        if part == "bags" and target == "train":
            found |= {f"bags of {size}": inside[X.sizes == size].mean() for size in BAG_SIZES}
    return found


def cell(part, kind, n, first_seed=0, greatest_error=GREATEST_ERROR):
    """Coverage and its standard error, from as many training sets as that takes."""
    runs, least = [], 16 if n <= 30 else 6 if n <= 100 else 2
    while True:
        runs.append(one_run(part, kind, n, first_seed + len(runs)))
        table = pd.DataFrame(runs)
        # A few runs can agree by chance, but not more closely than their test rows allow.
        shares = np.where(table.columns.str.startswith("bags"), 1 / 3, 1.0)
        floor = 0.3 / np.sqrt(len(runs) * shares * (TEST if n > 100 else TEST // 3))
        error = np.fmax(table.sem(), floor)
        if len(runs) >= least and error.max() < greatest_error:
            return pd.DataFrame({"coverage": table.mean(), "error": error, "runs": len(runs)})


def grid(part, sizes, seed):
    header(f"{part}: coverage, %", *(f"n = {n:,}" for n in sizes))
    cells = {}
    for kind in KINDS:
        cells |= {(part, kind, n): cell(part, kind, n, seed) for n in sizes}
        for target in cells[part, kind, sizes[0]].index:
            values = (cells[part, kind, n].at[target, "coverage"] for n in sizes)
            row(f"{kind}, {target}", *(f"{100 * value:.1f}" for value in values))
    table = pd.concat(cells, names=["part", "kind", "n", "target"])
    low, high = table["coverage"].agg(["min", "max"])
    outside = np.sum((table["coverage"] - 0.9).abs() > 0.05)
    print(f"\n{low:.1%} to {high:.1%}; {outside} of {len(table)} cells outside 85 to 95%.")
    return table


def conformal(seed, n=1000, repeats=3):
    """MAPIE's cross-conformal intervals round LightGBM, which know nothing of a label shift."""
    from lightgbm import LGBMRegressor
    from mapie.regression import CrossConformalRegressor

    header("Coverage / mean width", "Labels", "MAPIE", "DebiasedRegressor")
    for kind, target in product(["continuous", "heavy-tailed"], ["train", "balanced"]):
        results = []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, repeat])
            y = KINDS[kind][0](rng.normal(size=n))
            X = inputs("tables", kind, y, rng)
            ours = bp.DebiasedRegressor(random_state=0).fit(X, y)
            learner = LGBMRegressor(n_estimators=100, learning_rate=0.05, num_leaves=8, verbose=-1)
            peer = CrossConformalRegressor(learner, confidence_level=0.9, random_state=0)
            new = KINDS[kind][0](rng.normal(size=2000))
            if target == "balanced":
                new = ours.fitted_.target.resolve(target).sample(len(new), rng)
            X_new = inputs("tables", kind, new, rng)
            theirs = peer.fit_conformalize(X, y).predict_interval(X_new)[1][:, :, 0].T
            both = theirs, ours.predict_dist(X_new, target).interval(0.9)
            results.append([[np.mean((a <= new) & (new <= b)), np.mean(b - a)] for a, b in both])
        cells = (f"{share:.1%} / {width:.2f}" for share, width in np.mean(results, axis=0))
        row(kind, {"train": "as in training", "balanced": "shifted"}[target], *cells)


def draw(table, path):
    import matplotlib.pyplot as plt

    panels = table["coverage"].groupby(["part", "target"], sort=False)
    figure, axes = plt.subplots(2, 4, figsize=(13, 7.5), sharey=True, layout="constrained")
    for ax, ((part, target), values) in zip(axes.flat, panels, strict=False):
        cells = 100 * values.droplevel(["part", "target"]).unstack("n").loc[list(KINDS)]
        image = ax.imshow(cells, cmap="RdBu", vmin=80, vmax=100, alpha=0.7, aspect="auto")
        for (i, j), value in np.ndenumerate(cells.to_numpy()):
            ax.text(j, i, f"{value:.0f}", ha="center", va="center")
        name = "DebiasedRegressor" if part == "tables" else "BagRegressor"
        ax.set(title=f"{name}, {target}", xlabel="training examples")
        ax.set_xticks(range(cells.shape[1]), [f"{n:,}" for n in cells.columns])
        ax.set_yticks(range(len(KINDS)), list(KINDS))
    for ax in axes.flat[panels.ngroups :]:
        ax.set_axis_off()
    figure.colorbar(image, ax=axes, label="coverage of 90% intervals, %", shrink=0.7)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", default=[*SIZES, "conformal"])
    parser.add_argument("--sizes", nargs="+", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    parts = [part for part in options.parts if part in SIZES]
    tables = [grid(part, options.sizes or SIZES[part], options.seed) for part in parts]
    if options.figure:
        draw(pd.concat(tables), options.figure)
    if "conformal" in options.parts:
        conformal(options.seed)


if __name__ == "__main__":
    main()
