"""The record through which one piece of mathematics runs on NumPy, torch and JAX."""

from bpd_models.backend.arrays import NUMPY, Array, Ops, jax_ops, torch_device, torch_ops
from bpd_models.backend.program import Data, Likelihood, Parameters, Program
from bpd_models.backend.sampling import Backend, numpyro_backend, pyro_backend
from bpd_models.backend.trees import flatten, map_arrays, unflatten

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "Data",
    "Likelihood",
    "Ops",
    "Parameters",
    "Program",
    "flatten",
    "jax_ops",
    "map_arrays",
    "numpyro_backend",
    "pyro_backend",
    "torch_device",
    "torch_ops",
    "unflatten",
]
