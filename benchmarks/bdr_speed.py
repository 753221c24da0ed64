"""BDR's effective samples per second, against baselines in NumPyro and Stan.

python benchmarks/bdr_speed.py [--baselines numpyro stan stan-tuned] [--full numpyro ...]
python benchmarks/bdr_speed.py --scaling

The rate is the least bulk ESS of any parameter, over the time of chains of 500 warm-up iterations
and 1,000 draws: our default four, and one a core for the baselines. Every contender runs in a new
process. Ours is timed over the whole of `fit`: embedding, choosing the kernel and sampling, and in
the first fit importing JAX and compiling. The baselines are handed the shrunk embeddings, and their
log densities are checked against ours. The dense baselines can take hours, so those that `--full`
does not name are estimated, as printed. The tuned Stan program is run on all the bags, and on the
few weighted rows that our sampler reduces them to.

`--scaling` instead times a fit to 10⁴ and to 10⁵ bags of 10 samples.
"""

import argparse
import os
import tempfile
from functools import partial

import bdr_baselines
import numpy as np
from harness import fastest, header, in_new_process

import bpd_prob as bp
from bpd_inference.diagnostics import bulk_ess, r_hat
from bpd_models.programs.compression import compress_normal_rows
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD
from bpd_models.shrinkage.posterior import remaining_variance

DENSE = {
    "numpyro": (
        "NumPyro, dense",
        bdr_baselines.numpyro_gradient_seconds,
        bdr_baselines.numpyro_full,
    ),
    "stan": ("Stan, dense", bdr_baselines.stan_gradient_seconds, bdr_baselines.stan_full),
}
METHOD = """
Estimated rates are (ESS per gradient) × (gradients per second). The first factor comes from
{chains} whole chain(s) of NumPyro's default NUTS on the baselines' own parameters and density, with
the covariances shared by bag size to make it affordable: {ess:.0f} ESS in {steps:,} gradients. The
second is measured on each dense model, and credited with perfect scaling to {cores} cores and with
no compilation. `--full NAME` runs a baseline to the end instead."""


def fit_ours(n_bags, n_landmarks):
    """The draws, the seconds of a first and a second fit, and the problem in each form."""
    X, y = bp.datasets.make_gamma_bags(n_bags, random_state=0)
    model = bp.BDR(n_landmarks=n_landmarks, random_state=0, device="cpu")
    seconds = [fastest(partial(model.fit, X, y), 1) for _ in range(2)]
    return bdr_baselines.stack_sites(model.posterior_.draws), seconds, problems_of(model)


def problems_of(model):
    """The model's problem in each baseline's form, with our log density at one draw."""
    import jax
    from numpyro.infer.util import log_density

    from bpd_models.backend import numpyro_backend

    data, draws = model.problem_.data, model.posterior_.draws
    basis, remaining = data["basis"], remaining_variance(data["spectrum"], data["distinct_sizes"])
    sampled = {name: draws[name][0, -1] for name in (*bdr_baselines.SITES[:3], "weights_raw")}
    with jax.enable_x64():
        ours = float(log_density(model.program, (numpyro_backend(), data), {}, sampled)[0])
    names = ("intercept_std", "noise_scale", "weight_scale_median", "least_weight_scale")
    priors = {name: float(getattr(data["priors"], name)) for name in names}
    priors["weight_scale_spread"] = WEIGHT_SCALE_SPREAD

    def tuned(rows):
        return priors | {
            "features": rows["features"] @ basis.vectors,
            "y": rows["y"],
            "size_index": rows["size_index"] + 1,
            "weighted": int(np.any(rows.get("weight", 1) != 1)),
            "weight": rows.get("weight", np.ones(len(rows["y"]))),
            "sizes": len(remaining),
            "components": len(data["spectrum"]),
            "eigenvectors": basis.vectors,
            "eigenvalues": basis.values,
            "loadings": data["loadings"].T @ basis.vectors,
            "remaining": remaining,
            "point": sampled,
            "log_density": ours,
        }

    # Our sampler's coordinates are the weights, rotated and stretched.
    std = data["priors"].weights_std(sampled["weight_scale"])
    stretch = 0.5 * np.sum(np.log(basis.values + std**-2))
    dense = priors | {
        "features": data["features"],
        "y": data["y"],
        "covariances": np.einsum("ik,gk,jk->gij", data["loadings"], remaining, data["loadings"]),
        "group": data["size_index"],
        "point": {name: draws[name][0, -1] for name in bdr_baselines.SITES},
        "log_density": ours + stretch,
    }
    return dense, {"all bags": tuned(data), "our weighted rows": tuned(compress_normal_rows(data))}


def seconds_for_small_bags(n_bags):
    X, y = bp.datasets.make_gamma_bags(n_bags, sizes=10, random_state=0)
    return fastest(partial(bp.BDR(random_state=0, device="cpu").fit, X, y), 1)


def report(name, landmarks, draws, seconds):
    ess = bulk_ess(draws).min()
    cells = f"{seconds:,.2f} | {ess:,.0f} | {r_hat(draws).max():.3f} | {ess / seconds:,.2f}"
    print(f"| {name} | {landmarks} | {cells} |", flush=True)
    return ess / seconds


def compare_rates(options):
    cores, first = bdr_baselines.CHAINS, options.landmarks[0]
    header("Sampler", "Landmarks", "Seconds", "Least bulk ESS", "Largest R̂", "ESS/s")
    rates, problems, theirs = {}, {}, {}
    for count in options.landmarks:
        draws, seconds, problems[count] = in_new_process(fit_ours, options.bags, count)
        rates[count] = [
            report(f"bpd-prob, {which} fit", count, draws, each)
            for which, each in zip(("first", "second"), seconds, strict=True)
        ]
    dense, tuned = problems[first]
    estimate = set(options.baselines) & DENSE.keys() - set(options.full)
    if estimate:
        draws, steps = in_new_process(bdr_baselines.shared_chains, dense, options.budget)
    for key in filter(DENSE.get, options.baselines):
        name, gradient_seconds, full = DENSE[key]
        if key in estimate:
            gradient = in_new_process(gradient_seconds, dense)
            label = f"{name}, estimated ({1e3 * gradient:.2f} ms a gradient)"
            theirs[name] = report(label, first, draws, steps * gradient / cores)
        else:
            theirs[name] = report(name, first, *in_new_process(full, dense))
    if "stan-tuned" in options.baselines:
        with tempfile.TemporaryDirectory() as build:
            for rows, problem in tuned.items():
                name = f"Stan, our algebra, {rows}"
                result = in_new_process(bdr_baselines.stan_full, problem, build)
                theirs[name] = report(name, first, *result)

    print()
    for name, rate in theirs.items():
        cold, warm = (ours / rate for ours in rates[first])
        print(f"- {name}: our first fit has {cold:,.1f}× its rate, and our second {warm:,.1f}×.")
    for count in options.landmarks[1:]:
        kept = rates[count][0] / rates[first][0]
        print(f"- At {count} landmarks our first fit keeps {kept:.0%} of its rate at {first}.")
    if estimate:
        print(METHOD.format(chains=len(draws), ess=bulk_ess(draws).min(), steps=steps, cores=cores))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    baselines = [*DENSE, "stan-tuned"]
    parser.add_argument("--bags", type=int, default=1000)
    parser.add_argument("--landmarks", type=int, nargs="+", default=[30, 90])
    parser.add_argument("--baselines", nargs="*", default=baselines, choices=baselines)
    parser.add_argument("--budget", type=float, default=150, help="seconds for the estimate")
    parser.add_argument("--full", nargs="+", default=[], choices=DENSE, help="run to the end")
    parser.add_argument("--scaling", action="store_true", help="time many small bags instead")
    options = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if options.scaling:
        few, many = (in_new_process(seconds_for_small_bags, n) for n in (10**4, 10**5))
        print(f"10⁴ bags of 10 take {few:.1f} s, and 10⁵ take {many:.1f} s: {many / few:.1f}×.")
    else:
        compare_rates(options)


if __name__ == "__main__":
    main()
