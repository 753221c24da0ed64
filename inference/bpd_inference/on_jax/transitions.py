"""The one function that is compiled: a run of NUTS transitions, from any state.

A chain moves in whitened coordinates x with unit mass, and θ = start + bend(x · metric). All that
warm-up learns is an argument, so warm-up and sampling share one copy of the transition.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import potential_energy

from bpd_inference.layout import Layout
from bpd_inference.on_jax.bend import Bend
from bpd_inference.on_jax.sites import constrain, unconstrain
from bpd_models.backend import Array, Data, Program, numpyro_backend

CAPACITY = 50
"""The most transitions in one call."""


class Chain(NamedTuple):
    """A chain between calls. `tuner` is NumPyro's dual averaging state, of the log step size."""

    position: Array
    key: Array
    tuner: tuple[Array, ...]


class Settings(NamedTuple):
    """What all chains share. A call ends early once it has taken `budget` leapfrog steps."""

    metric: Array
    bend: Bend
    tuning: Array
    target_accept: Array
    budget: Array

    def unwhiten(self, x: Array) -> Array:
        return x * self.metric if self.metric.ndim == 1 else x @ self.metric


class Run(NamedTuple):
    """One call's result. Only the first `count` rows of `trace` and `draws` are filled."""

    chain: Chain
    count: Array
    finite: Array
    trace: dict[str, Array]
    draws: dict[str, Array]


def run_transitions(
    program: Program,
    max_tree_depth: int,
    data: Data,
    init: dict[str, Array],
    settings: Settings,
    chain: Chain,
    wanted: Array,
) -> Run:
    """Up to `wanted` transitions of one chain."""
    free = unconstrain(program, data, init)
    layout = Layout({name: value.shape for name, value in free.items()})
    start = jnp.concatenate([value.ravel() for value in free.values()])

    def sites(x: Array) -> tuple[dict[str, Array], Array]:
        offset, log_jacobian = settings.bend.apply(settings.unwhiten(x))
        return layout.split(start + offset), log_jacobian

    # Under jit, the two uses of the potential are traced and differentiated once.
    @jax.jit
    def potential(x: Array) -> Array:
        values, log_jacobian = sites(x)
        return potential_energy(program, (numpyro_backend(), data), {}, values) - log_jacobian

    begin, transition = hmc(potential, algo="NUTS")
    _, tune = dual_averaging()
    first = begin(
        chain.position,
        num_warmup=0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=max_tree_depth,
        rng_key=jax.random.wrap_key_data(chain.key, impl="threefry2x32"),
    )

    def going(carry: Any) -> Array:
        count, spent, *_ = carry
        return (count < jnp.minimum(wanted, CAPACITY)) & (spent < settings.budget)

    def advance(carry: Any) -> Any:
        count, spent, state, tuner, trace = carry
        adapt_state = state.adapt_state._replace(step_size=jnp.exp(tuner[0]))
        state = transition(state._replace(adapt_state=adapt_state))
        tuned = tune(settings.target_accept - state.accept_prob, tuner)
        tuner = jax.tree.map(lambda new, old: jnp.where(settings.tuning, new, old), tuned, tuner)
        trace = {name: trace[name].at[count].set(value) for name, value in _record(state).items()}
        return count + 1, spent + state.num_steps, state, tuner, trace

    empty = {name: jnp.zeros((CAPACITY, *v.shape), v.dtype) for name, v in _record(first).items()}
    count, _, last, tuner, trace = jax.lax.while_loop(
        going, advance, (0, 0, first, chain.tuner, empty)
    )
    return Run(
        Chain(last.z, jax.random.key_data(last.rng_key), tuner),
        count,
        jnp.isfinite(first.potential_energy + first.z_grad.sum()),
        trace,
        jax.vmap(lambda x: constrain(program, data, sites(x)[0]))(trace["position"]),
    )


def _record(state: Any) -> dict[str, Array]:
    return {
        "position": state.z,
        "gradient": state.z_grad,
        "lp": -state.potential_energy,
        "energy": state.energy,
        "acceptance_rate": state.accept_prob,
        "step_size": state.adapt_state.step_size,
        "n_steps": state.num_steps,
        "diverging": state.diverging,
    }
