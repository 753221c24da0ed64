"""The baselines of `bdr_speed.py`, all under default NUTS.

The dense ones have a covariance matrix for each bag. The tuned one has our own basis and diagonal
algebra. Each function takes `data`, a fitted model's problem in that form, and runs in a process of
its own. Stan needs `cmdstanpy`, and the CMDSTAN environment variable naming its installation;
conda-forge's build also needs its own compiler in CXX, as activating its environment arranges.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

SITES = ("intercept", "noise", "weight_scale", "weights")
# One chain a core: more would add as much time as effective samples.
CHAINS, WARMUP, DRAWS = min(os.cpu_count(), 4), 500, 1000


def stack_sites(draws):
    """[chain, draw, parameter] from each site's [chain, draw, ...]."""
    return np.concatenate([np.atleast_3d(draws[name]) for name in SITES], axis=-1)


def check_density(log_density, data):
    if not np.isclose(log_density, data["log_density"], rtol=1e-7, atol=1e-5):
        raise SystemExit(f"the log density is {log_density}, but ours is {data['log_density']}")


def dense_model(data, covariances, group=None):
    """With `group`, bags of one size share a covariance: the same density for far less work."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    intercept = numpyro.sample("intercept", dist.Normal(0.0, data["intercept_std"]))
    noise = numpyro.sample("noise", dist.HalfNormal(data["noise_scale"]))
    prior = dist.LogNormal(jnp.log(data["weight_scale_median"]), data["weight_scale_spread"])
    scale = jnp.hypot(numpyro.sample("weight_scale", prior), data["least_weight_scale"])
    features = data["features"]
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(features.shape[1]), scale))
    variance = noise**2 + covariances @ weights @ weights
    std = jnp.sqrt(variance if group is None else variance[group])
    numpyro.sample("y", dist.Normal(intercept + features @ weights, std), obs=data["y"])


def _numpyro_arguments(data, shared):
    import numpyro
    from numpyro.infer.util import log_density

    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    by_size, group = data["covariances"], data["group"]
    arguments = (data, by_size, group) if shared else (data, by_size[group])
    check_density(float(log_density(dense_model, arguments, {}, data["point"])[0]), data)
    return arguments


def _numpyro_nuts(arguments, seed, chains, warmup):
    """Draws, and the gradients that each chain took, those of the warm-up included."""
    import jax
    from numpyro.infer import MCMC, NUTS

    lengths = {"num_warmup": warmup, "num_samples": DRAWS, "num_chains": chains}
    mcmc = MCMC(NUTS(dense_model), **lengths, progress_bar=False)
    counted = {"extra_fields": ["num_steps"]}
    mcmc.warmup(jax.random.key(seed), *arguments, collect_warmup=True, **counted)
    steps = int(mcmc.get_extra_fields()["num_steps"].sum())
    mcmc.run(mcmc.post_warmup_state.rng_key, *arguments, **counted)
    steps += int(mcmc.get_extra_fields()["num_steps"].sum())
    return stack_sites(mcmc.get_samples(group_by_chain=True)), steps


def shared_chains(data, seconds):
    """Whole chains of default NUTS on the cheap form of the density, while they fit the time."""
    arguments, runs, start = _numpyro_arguments(data, shared=True), [], time.perf_counter()
    while not runs or (time.perf_counter() - start) * (1 + 1 / len(runs)) < seconds:
        runs.append(_numpyro_nuts(arguments, len(runs), 1, WARMUP))
    return np.concatenate([draws for draws, _ in runs]), sum(steps for _, steps in runs)


def numpyro_gradient_seconds(data):
    import jax
    from numpyro.infer.util import potential_energy

    arguments = _numpyro_arguments(data, shared=False)
    start = {name: np.log(v) if name in SITES[1:3] else v for name, v in data["point"].items()}
    gradient = jax.grad(lambda point: potential_energy(dense_model, arguments, {}, point))

    def step(_, point):
        return jax.tree.map(lambda value, slope: value - 1e-12 * slope, point, gradient(point))

    steps = 500
    run = jax.jit(lambda point: jax.lax.fori_loop(0, steps, step, point))
    jax.block_until_ready(run(start))
    begun = time.perf_counter(), time.process_time()
    jax.block_until_ready(run(start))
    # The lesser clock, so that neither idle threads nor other processes count against it.
    return min(time.perf_counter() - begun[0], time.process_time() - begun[1]) / steps


def numpyro_full(data):
    arguments, start = _numpyro_arguments(data, shared=False), time.perf_counter()
    draws, _ = _numpyro_nuts(arguments, 0, CHAINS, WARMUP)
    return draws, time.perf_counter() - start


def _stan(data, folder, build=None):
    """The compiled model that fits the form of `data`, and the options that pass it the data."""
    import cmdstanpy

    logging.getLogger("cmdstanpy").disabled = True
    given = {name: data[name] for name in data.keys() - {"group", "point", "log_density"}}
    given |= dict(zip("nd", data["features"].shape, strict=True))
    if dense := "covariances" in data:
        given["covariances"] = data["covariances"][data["group"]]
    source = Path(__file__).with_name("bdr_dense.stan" if dense else "bdr_tuned.stan")
    tuning = {"stanc_options": {"O1": True}, "cpp_options": {"STAN_NO_RANGE_CHECKS": True}}
    source = shutil.copy2(source, build or folder)
    model = cmdstanpy.CmdStanModel(stan_file=source, **({} if dense else tuning))
    path = os.path.join(folder, "data.json")
    cmdstanpy.write_stan_json(path, given)
    found = model.log_prob(data["point"], path, jacobian=False, sig_figs=15)
    check_density(found["lp__"].iloc[0], data)
    options = {"data": path, "inits": data["point"], "seed": 0}
    return model, options | {"show_progress": False, "output_dir": folder}


def stan_gradient_seconds(data):
    with tempfile.TemporaryDirectory() as folder:
        model, options = _stan(data, folder)
        fixed = {"adapt_engaged": False, "iter_warmup": 0, "step_size": 1e-7, "max_treedepth": 7}
        fit = model.sample(chains=1, iter_sampling=8, **fixed, **options)
        log = "".join(path.read_text() for path in Path(folder).glob("*.csv"))
        seconds = float(re.search(r"(\S+) seconds \(Sampling\)", log)[1])
        return seconds / fit.method_variables()["n_leapfrog__"].sum()


def stan_full(data, build=None):
    """The draws, and the seconds of warm-up and sampling. A `build` folder keeps the program."""
    with tempfile.TemporaryDirectory() as folder:
        model, options = _stan(data, folder, build)
        start = time.perf_counter()
        fit = model.sample(chains=CHAINS, iter_warmup=WARMUP, iter_sampling=DRAWS, **options)
        seconds, draws = time.perf_counter() - start, fit.stan_variables()
    by_chain = {name: v.reshape(CHAINS, DRAWS, -1) for name, v in draws.items()}
    return stack_sites(by_chain), seconds
