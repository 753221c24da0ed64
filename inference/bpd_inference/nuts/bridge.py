"""NUTS for a Pyro function: the compiled sampler calls back into torch for each gradient."""

import threading
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions

from bpd_inference.engine import Init
from bpd_inference.laplace.density import open_density, placement
from bpd_inference.posterior import Posterior
from bpd_models.backend import Backend, Data, Parameters, Program
from bpd_models.backend.on_numpyro import on_host


def sample_from_torch(
    sample: Callable[[Program, Data, str, Init], Posterior],
    program: Program,
    data: Data,
    device: str,
    init: Init,
) -> Posterior:
    """`sample` a NumPyro program of the unconstrained unknowns that has the same density."""
    with open_density(program, data, device, init) as density:
        start = density.start.cpu().numpy()
        # Chains that took turns within a gradient would spend their time waiting for Python.
        one_at_a_time = threading.Lock()

        def evaluate(point: np.ndarray) -> np.ndarray:
            with one_at_a_time, placement(density.start.device):
                value, gradient = density.value_and_gradient(density.start.new_tensor(point))
            return np.r_[value, gradient.cpu().numpy()]

        def unknowns(backend: Backend, starts: Data) -> Parameters:
            flat = distributions.constraints.real, ()
            sites = {
                name: backend.sample(name, distributions.ImproperUniform(*flat, values.shape))
                for name, values in starts.items()
            }
            point = jnp.concatenate(list(sites.values()))
            found = on_host(evaluate, (1 + len(start),), point)
            backend.factor(
                "density", -found[0] - found[1:] @ (point - jax.lax.stop_gradient(point))
            )
            return sites

        parts = zip(("weights", "scales"), np.split(start, [density.n_weights]), strict=True)
        starts = {name: values for name, values in parts if len(values)}
        bridged = replace(program, prior=unknowns, scales=("scales",), library="numpyro")
        posterior = sample(bridged, starts, "cpu", starts)
        points = np.concatenate([posterior.draws[name] for name in starts], axis=-1)
        draws = density.parameters(density.start.new_tensor(np.concatenate(points)))
    by_chain = {name: v.reshape(*points.shape[:2], *v.shape[2:]) for name, v in draws.items()}
    return replace(posterior, draws=by_chain)
