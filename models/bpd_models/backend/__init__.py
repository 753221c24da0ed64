"""The record through which one piece of mathematics runs on NumPy, torch and JAX."""

from bpd_models.backend.arrays import (
    NUMPY,
    Array,
    Ops,
    cuda_index,
    flatten,
    jax_ops,
    map_arrays,
    torch_device,
    torch_ops,
    unflatten,
)
from bpd_models.backend.program import (
    Backend,
    Data,
    Likelihood,
    Observed,
    Parameters,
    Program,
    Quadratic,
    numpyro_backend,
    pyro_backend,
)

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "Data",
    "Likelihood",
    "Observed",
    "Ops",
    "Parameters",
    "Program",
    "Quadratic",
    "cuda_index",
    "flatten",
    "jax_ops",
    "map_arrays",
    "numpyro_backend",
    "pyro_backend",
    "torch_device",
    "torch_ops",
    "unflatten",
]
