"""The one function that is compiled: a run of NUTS transitions, from any state.

A chain moves in whitened coordinates x with unit mass, and θ = start + skew_map(x · metric). All
that warm-up learns is an argument, so warm-up and sampling share one copy of the transition.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import potential_energy
from scipy import special

from bpd_inference.engine import SiteLayout
from bpd_inference.jax_sites import constrain, unconstrain
from bpd_models.backend import Array, Data, Program, numpyro_backend

CAPACITY = 50
"""The most transitions in one call."""

WIDEST_TURN = 1.2
"""The largest step in radians of a normal posterior's orbit. Three such steps make a U-turn."""

# Hoffman and Gelman's κ.
_FORGETTING = 0.75
_FEWEST_DRAWS = 200
_POWERS = np.linspace(0.0, 2.0, 9)
# Less skew than this, in widths, could be noise.
_LEAST_SKEW = 0.2
_TAIL = 1.645


class BoxCox(NamedTuple):
    """A change of variable that takes the skew out of scales. Its fields c, w and λ are [size].

    The logarithm θ of a scale that could be zero has a long lower tail and a short upper one. No
    step size suits both, and the scale mixes worst of all the unknowns. So chains move in v, where

        θ = c + log(softplus((1 + λ (v − c)) / w) / softplus(1 / w)) / λ,        θ = v if λ = 0.

    Around the centre c, v is linear in the scale's λ-th power. Where that would reach zero, θ's
    exponential tail is drawn in to the width w of its bulk. The Jacobian is in the density, so the
    posterior is the same for any c, w and λ.
    """

    centre: Array
    width: Array
    power: Array

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    @classmethod
    def fit(cls, draws: np.ndarray, allowed: np.ndarray) -> Self:
        """Give v symmetric quantiles, in the `allowed` columns of θ's draws [n, size].

        >>> logs = np.log(np.abs(np.random.default_rng(0).normal(size=(4000, 2))))
        >>> BoxCox.fit(logs, np.array([True, False])).power > 0
        array([ True, False])
        """
        levels = special.ndtr([-_TAIL, -1, 0, 1, _TAIL])
        low, below, centre, above, high = np.quantile(draws, levels, axis=0)
        width = np.where(above > below, (above - below) / 2, 1.0)
        clear = allowed & (centre - (low + high) / 2 > _LEAST_SKEW * width)
        ends = np.clip([low - centre, high - centre], -100, 100)[:, None]
        soft = np.logaddexp(0, 1 / width) * np.exp(_POWERS[1:, None] * ends)
        left, right = width * (soft + np.log(-np.expm1(-soft))) - 1
        best = _POWERS[1:][np.argmin(np.abs(right + left) / (right - left + 1e-300), axis=0)]
        return cls(centre, width, np.where(clear & (len(draws) >= _FEWEST_DRAWS), best, 0.0))

    def apply(self, v: Array) -> tuple[Array, Array]:
        """θ, and the log Jacobian."""
        bent = self.power > 0
        z = (1 + self.power * (v - self.centre)) / self.width
        soft = jax.nn.softplus(z)
        logs = jnp.log(soft / jax.nn.softplus(1 / self.width)) / jnp.where(bent, self.power, 1.0)
        log_slope = z - soft - jnp.log(soft * self.width)
        return jnp.where(bent, self.centre + logs, v), jnp.where(bent, log_slope, 0.0).sum()


class Chain(NamedTuple):
    """A chain between calls. `tuner` is NumPyro's dual averaging state, of the log step size."""

    position: Array
    key: Array
    tuner: tuple[Array, ...]


class Settings(NamedTuple):
    """What all chains share. A call ends early once it has taken `budget` leapfrog steps.

    `is_normal` says that the whitened posterior is expected to be close to a standard normal.
    """

    metric: Array
    is_normal: Array
    skew_map: BoxCox
    tuning: Array
    target_accept: Array
    budget: Array

    def unwhiten(self, x: Array) -> Array:
        return x * self.metric if self.metric.ndim == 1 else x @ self.metric

    def integrator(self, log_step: Array) -> tuple[Array, Array]:
        """The leapfrog's step size, and a gain that multiplies its gradients.

        On a standard normal, the step sin t with the gain 1 / cos²(t/2) is an exact rotation by t,
        so steps are limited only by the posterior's departure from it. With any gain the leapfrog
        is reversible and preserves volume, and states are still weighed by the true energy, so the
        posterior is unchanged.
        """
        turn = jnp.exp(log_step)
        step = jnp.where(self.is_normal, jnp.sin(turn), turn)
        return step, jnp.where(self.is_normal, jnp.cos(turn / 2) ** -2, 1.0)

    def tune(self, tuner: tuple[Array, ...], acceptance: Array) -> tuple[Array, ...]:
        """A step of dual averaging, whose log steps and their average stay within any limit."""
        _, update = dual_averaging(kappa=_FORGETTING)
        latest, _, error, count, centre = update(self.target_accept - acceptance, tuner)
        latest = jnp.minimum(latest, jnp.where(self.is_normal, np.log(WIDEST_TURN), jnp.inf))
        tuned = latest, tuner[1] + count**-_FORGETTING * (latest - tuner[1]), error, count, centre
        return jax.tree.map(lambda new, old: jnp.where(self.tuning, new, old), tuned, tuner)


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
    layout = SiteLayout({name: value.shape for name, value in free.items()})
    start = jnp.concatenate([value.ravel() for value in free.values()])

    def sites(x: Array) -> tuple[dict[str, Array], Array]:
        offset, log_jacobian = settings.skew_map.apply(settings.unwhiten(x))
        return layout.split(start + offset), log_jacobian

    # Under jit, the two uses of the potential are traced and differentiated once.
    @jax.jit
    def potential(x: Array) -> Array:
        values, log_jacobian = sites(x)
        return potential_energy(program, (numpyro_backend(), data), {}, values) - log_jacobian

    begin, transition = hmc(
        potential_fn_gen=lambda gain: lambda x: _amplified(potential(x), gain), algo="NUTS"
    )
    first = begin(
        chain.position,
        num_warmup=0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=max_tree_depth,
        model_args=(1.0,),
        rng_key=jax.random.wrap_key_data(chain.key, impl="threefry2x32"),
    )

    def going(carry: Any) -> Array:
        count, spent, *_ = carry
        return (count < jnp.minimum(wanted, CAPACITY)) & (spent < settings.budget)

    def advance(carry: Any) -> Any:
        count, spent, state, tuner, trace = carry
        step, gain = settings.integrator(tuner[0])
        adapt_state = state.adapt_state._replace(step_size=step)
        state = state._replace(adapt_state=adapt_state, z_grad=state.z_grad * gain)
        state = transition(state, model_args=(gain,))
        state = state._replace(z_grad=state.z_grad / gain)
        tuner = settings.tune(tuner, state.accept_prob)
        trace = {name: trace[name].at[count].set(value) for name, value in _record(state).items()}
        return count + 1, spent + state.num_steps, state, tuner, trace

    empty = {name: jnp.zeros((CAPACITY, *v.shape), v.dtype) for name, v in _record(first).items()}
    count, _, last, tuner, trace = jax.lax.while_loop(
        going, advance, (0, 0, first, chain.tuner, empty)
    )
    values, log_jacobians = jax.vmap(sites)(trace["position"])
    # The sampler's own change of variable is no part of the model's density.
    trace["lp"] -= log_jacobians
    return Run(
        Chain(last.z, jax.random.key_data(last.rng_key), tuner),
        count,
        jnp.isfinite(first.potential_energy + first.z_grad.sum()),
        trace,
        jax.vmap(partial(constrain, program, data))(values),
    )


def _amplified(value: Array, gain: Array) -> Array:
    """The same value, with `gain` times its gradient. An infinite one becomes NaN, and diverges."""
    fixed = jax.lax.stop_gradient(value)
    return fixed + gain * (value - fixed)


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
