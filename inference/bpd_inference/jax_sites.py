"""Running a program's prior under NumPyro, in double precision and hidden from outer handlers."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from bpd_inference.engine import Task, each_draw, require_sites, stacked
from bpd_inference.jax_runtime import TRACING, compiler_options, jax_device, placed
from bpd_models.backend import (
    Array,
    Backend,
    Data,
    Parameters,
    Program,
    flatten,
    numpyro_backend,
    unflatten,
)


def unconstrain(program: Program, data: Data, init: dict[str, Array]) -> dict[str, Array]:
    """Each latent site's unconstrained start: from `init`, or else zero."""
    free = {}

    def choose(site: dict[str, Any]) -> Array:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name, shape, transform = site["name"], site["fn"].shape(), biject_to(site["fn"].support)
        if name in init:
            free[name] = transform.inv(jnp.broadcast_to(init[name], shape).astype(float))
        else:
            free[name] = jnp.zeros(transform.inverse_shape(shape))
        return transform(free[name])

    handlers.substitute(program.prior, substitute_fn=choose)(numpyro_backend(), data)
    require_sites(init, free)
    return free


def constrain(program: Program, data: Data, free: dict[str, Array]) -> dict[str, Array]:
    """Every site's value and every parameter that the prior returns."""
    values = {}

    def choose(site: dict[str, Any]) -> Array:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        values[site["name"]] = biject_to(site["fn"].support)(free[site["name"]])
        return values[site["name"]]

    parameters = handlers.substitute(program.prior, substitute_fn=choose)(numpyro_backend(), data)
    return {**values, **parameters}


def run_each(
    task: Task, owner: Hashable, draws: Parameters, data: Data, seed: int, count: int
) -> Any:
    """See `engine.Task`. It is compiled once for each `owner` and shape of data, for the CPU."""
    leaves, structure = flatten(data)
    with TRACING, jax.enable_x64():
        device = jax_device("cpu", 0)
        run, leaves = _compiled(task, owner, structure, device), placed(leaves, device)
        keys = np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)
        pairs = zip(each_draw(draws, count), keys, strict=True)
        return stacked([run(draw, leaves, key) for draw, key in pairs], np.asarray)


@lru_cache(maxsize=64)
def _compiled(task: Task, owner: Hashable, structure: Any, device: Any) -> Callable[..., Any]:
    def run(draw: Parameters, leaves: list[Array], key: Array) -> Any:
        with (
            handlers.block(),
            handlers.seed(rng_seed=jax.random.wrap_key_data(key, impl="threefry2x32")),
        ):
            return task(owner, numpyro_backend(), draw, unflatten(structure, leaves))

    return jax.jit(run, compiler_options=compiler_options(device))


def run_for_shapes(function: Callable[[Backend, Data], None], data: Data) -> None:
    """Run a function for what it notes of its sites. Nothing is computed."""
    leaves, structure = flatten(data)
    with TRACING, jax.enable_x64(), handlers.block():
        jax.eval_shape(
            lambda arrays: handlers.seed(function, 0)(
                numpyro_backend(), unflatten(structure, arrays)
            ),
            [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves],
        )


def log_densities(
    program: Program, backend: Backend, draw: Parameters, data: Data
) -> dict[str, Array]:
    """A `Task`: the log density of each site and factor of the prior."""
    trace = handlers.trace(handlers.substitute(program.prior, draw)).get_trace(backend, data)
    scored = {name: site for name, site in trace.items() if site["type"] == "sample"}
    return {
        name: jnp.sum(
            site["fn"].log_prob(site["value"]) * (1.0 if site["scale"] is None else site["scale"])
        )
        for name, site in scored.items()
    }
