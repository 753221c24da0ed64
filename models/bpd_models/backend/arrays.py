"""The array half of the backend: a standard namespace and the functions that it lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from scipy import linalg, special

Array: TypeAlias = Any
"""A NumPy array, torch tensor or JAX array, matching the `Ops` beside it."""


@dataclass(frozen=True, eq=False, repr=False)
class Ops:
    """Array functions of one library.

    `logsumexp(x, axis)` drops the axis. `solve_triangular(lower, b)` solves L x = b for matrices
    b, over leading batch axes. `constant(x)` stops gradients.
    """

    xp: Any
    logsumexp: Callable[[Array, int], Array]
    log_ndtr: Callable[[Array], Array]
    erfc: Callable[[Array], Array]
    lgamma: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    softplus: Callable[[Array], Array]
    solve_triangular: Callable[[Array, Array], Array]
    constant: Callable[[Array], Array]


def _logsumexp(x: Array, axis: int) -> Array:
    # SciPy's handles signs, weights and complex numbers, at five times the cost.
    top = np.nan_to_num(np.max(x, axis=axis, keepdims=True), neginf=0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.sum(np.exp(x - top), axis=axis)) + np.squeeze(top, axis)


NUMPY = Ops(
    xp=np,
    logsumexp=_logsumexp,
    log_ndtr=special.log_ndtr,
    erfc=special.erfc,
    lgamma=special.gammaln,
    sigmoid=special.expit,
    softplus=lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))),
    solve_triangular=lambda lower, b: linalg.solve_triangular(lower, b, lower=True),
    constant=lambda x: x,
)


@cache
def torch_ops() -> Ops:
    """The array functions of torch, imported on first use."""
    import array_api_compat.torch as xp
    import torch

    return Ops(
        xp=xp,
        logsumexp=torch.logsumexp,
        log_ndtr=torch.special.log_ndtr,
        erfc=torch.erfc,
        lgamma=torch.lgamma,
        sigmoid=torch.sigmoid,
        softplus=lambda x: torch.nn.functional.softplus(x, threshold=40.0),
        solve_triangular=lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False),
        constant=torch.Tensor.detach,
    )


@cache
def jax_ops() -> Ops:
    """The array functions of JAX, imported on first use."""
    import jax
    import jax.scipy as jsp

    return Ops(
        xp=jax.numpy,
        logsumexp=jsp.special.logsumexp,
        log_ndtr=jsp.special.log_ndtr,
        erfc=jsp.special.erfc,
        lgamma=jsp.special.gammaln,
        sigmoid=jax.nn.sigmoid,
        softplus=jax.nn.softplus,
        solve_triangular=lambda lower, b: jsp.linalg.solve_triangular(lower, b, lower=True),
        constant=jax.lax.stop_gradient,
    )


# Below about this many arithmetic operations a call, launching kernels costs more than it saves.
_GPU_WORK = 1e8


def torch_device(device: str, work: float) -> str:
    """Resolve a `device=` argument for a step of about `work` arithmetic operations."""
    if device == "cpu" or (device == "auto" and work < _GPU_WORK):
        return "cpu"
    if device != "auto" and device.partition(":")[0] != "cuda":
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    import torch

    if torch.cuda.is_available():
        return "cuda" if device == "auto" else device
    if device == "auto":
        return "cpu"
    raise ValueError(
        f"device={device!r} was asked for, but torch {torch.__version__} sees no CUDA device: "
        "install a CUDA build of torch on a machine with a GPU, or pass device='cpu'"
    )
