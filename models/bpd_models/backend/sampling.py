"""The probabilistic half of the backend: the primitives that Pyro and NumPyro share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from bpd_models.backend.arrays import Array, Ops, jax_ops, torch_ops


@dataclass(frozen=True, eq=False, repr=False)
class Backend:
    """Array functions, sampling primitives and distributions of one stack."""

    ops: Ops
    dist: Any
    sample: Callable[..., Array]
    factor: Callable[[str, Array], None]
    plate: Callable[..., Any]
    deterministic: Callable[[str, Array], Array]


def _backend(ops: Ops, library: Any) -> Backend:
    return Backend(
        ops,
        library.distributions,
        library.sample,
        library.factor,
        library.plate,
        library.deterministic,
    )


@cache
def pyro_backend() -> Backend:
    """Pyro on torch, imported on first use."""
    import pyro.distributions

    return _backend(torch_ops(), pyro)


@cache
def numpyro_backend() -> Backend:
    """NumPyro on JAX, imported on first use."""
    import numpyro.distributions

    return _backend(jax_ops(), numpyro)
