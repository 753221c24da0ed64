"""Running a program's prior under NumPyro. Everything here is called only while tracing."""

from typing import Any

import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to

from bpd_inference.layout import require_sites
from bpd_models.backend import Array, Data, Program, numpyro_backend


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
