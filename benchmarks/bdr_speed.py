"""BDR's effective samples per second, against dense baselines in NumPyro and Stan.

python benchmarks/bdr_speed.py [--budget SECONDS] [--baselines numpyro stan] [--full numpyro ...]

The rate is the least bulk ESS of any parameter, over the time of chains of 500 warm-up iterations
and 1,000 draws: our default four, and one a core for the baselines. Every contender runs in a new
process. Ours is timed over the whole of `fit`: importing JAX, embedding, choosing the kernel,
compiling and sampling. The baselines are handed the shrunk embeddings and their covariances, and
their log densities are checked against ours. They can take hours, so those that `--full` does not
name are estimated, as printed.
"""

import argparse
import os
import time

import bdr_dense
import numpy as np
from harness import in_new_process

import bpd_prob as bp
from bpd_inference.diagnostics import bulk_ess, r_hat
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD
from bpd_models.shrinkage.posterior import remaining_variance

BASELINES = {
    "numpyro": ("NumPyro", bdr_dense.numpyro_gradient_seconds, bdr_dense.numpyro_full),
    "stan": ("Stan", bdr_dense.stan_gradient_seconds, bdr_dense.stan_full),
}
METHOD = """
Estimated rates are (ESS per gradient) × (gradients per second). The first factor comes from
{chains} whole chain(s) of NumPyro's default NUTS on the baselines' own parameters and density, with
the covariances shared by bag size to make it affordable: {ess:.0f} ESS in {steps:,} gradients. The
second is measured on each dense model, and credited with perfect scaling to {cores} cores and with
no compilation. `--full NAME` runs a baseline to the end instead."""


def fit_ours(n_bags, n_landmarks):
    X, y = bp.datasets.make_gamma_bags(n_bags, random_state=0)
    model = bp.BDR(n_landmarks=n_landmarks, random_state=0, device="cpu")
    start = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - start
    return bdr_dense.stack_sites(model.posterior_.draws), seconds, dense_problem(model)


def dense_problem(model):
    """The model's problem with a covariance for each bag size, and our density at one draw."""
    import jax
    from numpyro.infer.util import log_density

    from bpd_models.backend import numpyro_backend

    data, draws = model.problem_.data, model.posterior_.draws
    remaining = remaining_variance(data["spectrum"], data["distinct_sizes"])
    sampled = {name: draws[name][0, -1] for name in (*bdr_dense.SITES[:3], "weights_raw")}
    with jax.enable_x64():
        ours = float(log_density(model.program, (numpyro_backend(), data), {}, sampled)[0])
    # Our sampler's coordinates are the weights, rotated and stretched.
    stretch = 0.5 * np.sum(np.log(data["basis"].values + sampled["weight_scale"] ** -2))
    priors = ("intercept_std", "noise_scale", "weight_scale_median")
    return {
        "features": data["features"],
        "y": data["y"],
        "covariances": np.einsum("ik,gk,jk->gij", data["loadings"], remaining, data["loadings"]),
        "group": data["size_index"],
        **{name: float(getattr(data["priors"], name)) for name in priors},
        "weight_scale_spread": WEIGHT_SCALE_SPREAD,
        "point": {name: draws[name][0, -1] for name in bdr_dense.SITES},
        "log_density": ours + stretch,
    }


def report(name, landmarks, draws, seconds):
    ess = bulk_ess(draws).min()
    cells = f"{seconds:,.1f} | {ess:,.0f} | {r_hat(draws).max():.3f} | {ess / seconds:.3g}"
    print(f"| {name} | {landmarks} | {cells} |", flush=True)
    return ess / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bags", type=int, default=1000)
    parser.add_argument("--landmarks", type=int, nargs="+", default=[30, 90])
    parser.add_argument("--baselines", nargs="*", default=list(BASELINES), choices=BASELINES)
    parser.add_argument("--budget", type=float, default=150, help="seconds for the estimate")
    parser.add_argument("--full", nargs="+", default=[], choices=BASELINES, help="run to the end")
    options = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    cores, first = bdr_dense.CHAINS, options.landmarks[0]

    print("| Sampler | Landmarks | Seconds | Least bulk ESS | Largest R̂ | ESS/s |")
    print("|---" * 6 + "|")
    rates, problems, theirs = {}, {}, {}
    for count in options.landmarks:
        draws, seconds, problems[count] = in_new_process(fit_ours, options.bags, count)
        rates[count] = report("bpd-prob", count, draws, seconds)
    estimate = set(options.baselines) - set(options.full)
    if estimate:
        draws, steps = in_new_process(bdr_dense.shared_chains, problems[first], options.budget)
    for key in options.baselines:
        name, gradient_seconds, full = BASELINES[key]
        if key in estimate:
            gradient = in_new_process(gradient_seconds, problems[first])
            label = f"{name}, dense, estimated ({1e3 * gradient:.2f} ms a gradient)"
            theirs[name] = report(label, first, draws, steps * gradient / cores)
        else:
            theirs[name] = report(f"{name}, dense", first, *in_new_process(full, problems[first]))

    print()
    for name, rate in theirs.items():
        print(f"- At {first} landmarks, bpd-prob has {rates[first] / rate:,.0f}× {name}'s rate.")
    for count in options.landmarks[1:]:
        print(f"- At {count} landmarks it keeps {rates[count] / rates[first]:.0%} of its rate.")
    if estimate:
        print(METHOD.format(chains=len(draws), ess=bulk_ess(draws).min(), steps=steps, cores=cores))


if __name__ == "__main__":
    main()
