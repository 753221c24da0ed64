"""The cost of `Shifted` in a stock model, and of `ModelRegressor` beside each library's own NUTS.

    python benchmarks/own_model_speed.py [gradient] [nuts]

`gradient` times what stock NUTS computes at each step: the potential energy of a line and its
gradient, on 1,000 skewed labels in single precision. NumPyro's runs in a compiled loop, as in NUTS.
`nuts` fits one Student-t regression to 500 rows, with four chains of 500 and 1,000 iterations.
Pyro's own NUTS runs one chain, and is credited with two in the same time.
"""

import argparse
import time
import timeit

import jax
import numpy as np
import numpyro
import pyro
import pyro.distributions
import torch
from harness import header, row
from numpyro.infer.util import potential_energy

import bpd_prob as bp
from bpd_inference.diagnostics import bulk_ess

STEPS = 50


def line(library, ours, evidence, prior, varies):
    dist = library.distributions

    def model(x, y):
        slope = library.sample("slope", dist.Normal(0.0, 3.0))
        noise = library.sample("noise", dist.HalfNormal(2.0)) * (1 + 0.01 * x**2 if varies else 1)
        labels = getattr(dist, evidence)(*[4.0] * (evidence == "StudentT"), slope * x, noise)
        with library.plate("row", len(x)):
            library.sample("y", labels if prior is None else ours.Shifted(labels, prior), obs=y)

    return model


def numpyro_gradient(model, x, y):
    gradient = jax.grad(lambda at: potential_energy(model, (x, y), {}, at))

    def step(_, at):
        return jax.tree.map(lambda value, slope: value - 1e-7 * slope, at, gradient(at))

    run = jax.jit(lambda at: jax.lax.fori_loop(0, STEPS, step, at))
    start = {"slope": np.float32(1), "noise": np.float32(0)}
    return min(timeit.repeat(lambda: jax.block_until_ready(run(start)), number=1, repeat=6)) / STEPS


def pyro_gradient(model, x, y):
    start = {"slope": torch.tensor(1.0), "noise": torch.tensor(0.0)}
    data = torch.tensor(x), torch.tensor(y)
    potential = pyro.infer.mcmc.util.initialize_model(model, data, initial_params=start)[1]
    gradient = pyro.ops.integrator.potential_grad
    return min(timeit.repeat(lambda: gradient(potential, start), number=10, repeat=6)) / 10


def gradients():
    rng = np.random.default_rng(0)
    y = rng.exponential(size=1000).astype(np.float32)
    x = y + rng.normal(size=1000).astype(np.float32)
    mixture, binned = bp.priors.GaussianMixture.fit(y), bp.priors.Binned.fit(y)
    cases = {
        "Normal, no prior": ("Normal", None, False),
        "Normal × GaussianMixture": ("Normal", mixture, False),
        "Normal × Binned": ("Normal", binned, False),
        "StudentT × Binned": ("StudentT", binned, False),
        "Gumbel × Binned": ("Gumbel", binned, False),
        "Normal × GaussianMixture, a scale for each row": ("Normal", mixture, True),
        "Normal × Binned, a scale for each row": ("Normal", binned, True),
        "StudentT × Binned, a scale for each row": ("StudentT", binned, True),
        "Gumbel × Binned, a scale for each row": ("Gumbel", binned, True),
    }
    header("Likelihood", "NumPyro (ms)", "Over normal", "Pyro (ms)", "Over normal")
    plain = None
    for name, case in cases.items():
        seconds = [
            numpyro_gradient(line(numpyro, bp.numpyro, *case), x, y),
            pyro_gradient(line(pyro, bp.pyro, *case), x, y),
        ]
        plain = plain or seconds
        cells = [(f"{1e3 * s:.3g}", f"{s / p:,.0f}×") for s, p in zip(seconds, plain, strict=True)]
        row(name, *cells[0], *cells[1])


def robust(library):
    dist = library.distributions

    def model(X, y=None):
        intercept = library.sample("intercept", dist.Normal(0.0, 10.0))
        weights = library.sample("weights", dist.Normal(0.0, 5.0).expand([X.shape[1]]).to_event(1))
        noise = library.sample("noise", dist.HalfNormal(5.0))
        with library.plate("row", len(X)):
            library.sample("y", dist.StudentT(4.0, intercept + X @ weights, noise), obs=y)

    return model


def sampling():
    rng = np.random.default_rng(0)
    X = 1 + rng.normal(size=(500, 5)) + rng.normal(size=(500, 1))
    y = X @ rng.normal(size=5) + rng.standard_t(4, 500)

    def stock_numpyro():
        kernel = numpyro.infer.NUTS(robust(numpyro))
        options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=1000, **options)
        mcmc.run(jax.random.key(0), X, y)
        return mcmc.get_samples(group_by_chain=True), 1

    def stock_pyro():
        pyro.set_rng_seed(0)
        mcmc = pyro.infer.MCMC(pyro.infer.NUTS(robust(pyro)), 1000, 500, disable_progbar=True)
        mcmc.run(torch.tensor(X).float(), torch.tensor(y).float())
        return mcmc.get_samples(group_by_chain=True), 2

    def ours(library):
        return lambda: (bp.ModelRegressor(robust(library)).fit(X, y).posterior_.draws, 1)

    samplers = {
        "NumPyro's own": stock_numpyro,
        "ModelRegressor, NumPyro function": ours(numpyro),
        "Pyro's own": stock_pyro,
        "ModelRegressor, Pyro function": ours(pyro),
    }
    header("NUTS", "Seconds", "Least bulk ESS", "ESS/s")
    for name, run in samplers.items():
        start = time.perf_counter()
        draws, credit = run()
        flat = [np.asarray(v).reshape(*v.shape[:2], -1) for v in draws.values()]
        seconds, ess = time.perf_counter() - start, credit * bulk_ess(np.dstack(flat)).min()
        row(name, f"{seconds:.1f}", f"{ess:,.0f}", f"{ess / seconds:,.0f}")


if __name__ == "__main__":
    parts = {"gradient": gradients, "nuts": sampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()
