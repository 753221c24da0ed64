"""The score models' sampling, and their fits and predictions on long and on wide inputs.

    python benchmarks/score_speed.py [nuts] [long] [wide] [compare]

`nuts` times `refit("nuts")` on 1,000 bags or rows, beside `BDR` on the same bags. The rate is the
least bulk ESS of any parameter, over the whole of that call. A first call imports JAX and compiles,
and a second does neither. `long` times `to_frame` on 10⁵ bags of 10 and on 10⁶ rows, from models
that were fitted to a tenth of those bags, and to all or a hundredth of those rows.
`wide` times a fit and `to_frame` on 1,000 rows of 4,096 columns. `compare` times the
comparison of `DebiasedRegressor` and `BayesianPD` on 10⁴ rows, after a small one that does the
imports. Every line is measured in a new process. Only the public interface is used, so another
release can be measured by putting it first on `PYTHONPATH`.
"""

import argparse
import os
import warnings
from functools import partial

import numpy as np
from harness import fastest, header, in_new_process, row
from sweep_jobs import analyses, bags, examples, table

import bpd_prob as bp

PARTS = ("nuts", "long", "wide", "compare")


def sampling(name):
    """The seconds of a first and a second run of NUTS, and the draws' diagnostics."""
    model = getattr(bp, name)(inference="map", random_state=0, device="cpu")
    model.fit(*examples(name, 1000))
    refits = []
    seconds = [fastest(lambda: refits.append(model.refit("nuts")), 1) for _ in range(2)]
    return seconds, refits[-1].posterior_.diagnostics


def fit_and_frame(name, make, n, n_train):
    """The seconds of a fit to the first `n_train` of n examples, and of `to_frame` on all."""
    (X, y), model = make(n), getattr(bp, name)(random_state=0)
    fit = fastest(partial(model.fit, X[:n_train], y[:n_train]), 1)
    return fit, fastest(lambda: model.predict_dist(X).to_frame(), 1)


def comparison():
    with warnings.catch_warnings(action="ignore"):
        steps = (next(analyses("DebiasedRegressor", n))[1] for n in (100, 10**4))
        return [fastest(step, 1) for step in steps][-1]


def bags_of_ten(n):
    return bags(n, partial(np.full, fill_value=10))


def compare_sampling():
    header("NUTS", "Call", "Seconds", "Least bulk ESS", "Largest R̂", "ESS/s", "BDR's rate over it")
    rates = {}
    for name in ("BDR", "BagRegressor", "DebiasedRegressor"):
        seconds, found = in_new_process(sampling, name)
        for call, each in zip(("first", "second"), seconds, strict=True):
            rates[name, call] = rate = found.ess / each
            ratio = f"{rates['BDR', call] / rate:.1f}×" if name == "BagRegressor" else ""
            figures = f"{each:.2f}", f"{found.ess:,.0f}", f"{found.r_hat:.3f}"
            row(name, call, *figures, f"{rate:,.0f}", ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {', '.join(PARTS)}")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if "nuts" in parts:
        compare_sampling()
    if "compare" in parts:
        print(f"\n`compare` on 10⁴ rows: {in_new_process(comparison):.1f} s")
    jobs = {}
    if "long" in parts:
        jobs["10⁵ bags of 10"] = "BagRegressor", bags_of_ten, 10**5, 10**4
        jobs["10⁶ rows"] = "DebiasedRegressor", table, 10**6, 10**6
        jobs["10⁶ rows, fitted to 10⁴"] = "DebiasedRegressor", table, 10**6, 10**4
    if "wide" in parts:
        wide = partial(table, features=4096)
        jobs["1,000 rows × 4,096 columns"] = "DebiasedRegressor", wide, 1000, 1000
    if jobs:
        header("Input", "Model", "Fit (s)", "`to_frame` (s)")
    for label, job in jobs.items():
        row(label, job[0], *(f"{each:.1f}" for each in in_new_process(fit_and_frame, *job)))


if __name__ == "__main__":
    main()
