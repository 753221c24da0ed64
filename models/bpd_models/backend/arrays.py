"""Arrays in NumPy, torch and JAX: their functions, their devices, and moving data between them."""

import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from scipy import special

Array: TypeAlias = Any
"""A NumPy array, torch tensor or JAX array, matching the `Ops` beside it."""


@dataclass(frozen=True, eq=False, repr=False)
class Ops:
    """Array functions of one library.

    `logsumexp(x, axis)` drops the axis. `log_ndtr(x)` is for x below 10. `constant(x)` stops
    gradients. `either(test, f, g)` is f() if a scalar test holds, and else g(), which must be right
    in any case.
    """

    xp: Any
    logsumexp: Callable[[Array, int], Array]
    log_ndtr: Callable[[Array], Array]
    ndtri: Callable[[Array], Array]
    lgamma: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    softplus: Callable[[Array], Array]
    constant: Callable[[Array], Array]
    either: Callable[[Array, Callable[[], Array], Callable[[], Array]], Array]


def _either(test: Array, first: Callable[[], Array], second: Callable[[], Array]) -> Array:
    try:
        holds = bool(test)
    except RuntimeError:  # Under torch's vmap the test has no one value.
        holds = False
    return first() if holds else second()


def _logsumexp(x: Array, axis: int) -> Array:
    # SciPy's handles signs, weights and complex numbers, at five times the cost.
    top = np.nan_to_num(np.max(x, axis=axis, keepdims=True), neginf=0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.sum(np.exp(x - top), axis=axis)) + np.squeeze(top, axis)


NUMPY = Ops(
    xp=np,
    logsumexp=_logsumexp,
    log_ndtr=special.log_ndtr,
    ndtri=special.ndtri,
    lgamma=special.gammaln,
    sigmoid=special.expit,
    softplus=lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))),
    constant=lambda x: x,
    either=_either,
)


@cache
def torch_ops() -> Ops:
    """The array functions of torch, imported on first use."""
    import array_api_compat.torch as xp
    import torch

    return Ops(
        xp=xp,
        logsumexp=torch.logsumexp,
        # torch's own has no rule for vmap.
        log_ndtr=lambda x: torch.log(torch.special.erfcx(-x * 0.5**0.5) / 2) - x * x / 2,
        ndtri=torch.special.ndtri,
        lgamma=torch.lgamma,
        sigmoid=torch.sigmoid,
        softplus=lambda x: torch.nn.functional.softplus(x, threshold=40.0),
        constant=torch.Tensor.detach,
        either=_either,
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
        ndtri=jsp.special.ndtri,
        lgamma=jsp.special.gammaln,
        sigmoid=jax.nn.sigmoid,
        softplus=jax.nn.softplus,
        constant=jax.lax.stop_gradient,
        # Without the checkpoint, the branch that is not taken would still fill its gradient's tape.
        either=lambda test, first, second: jax.lax.cond(test, first, jax.checkpoint(second)),
    )


def ops_of(array: Any) -> Ops:
    """The functions of an array's own library. Anything that is not torch's or JAX's is NumPy's."""
    if _belongs(array, "torch", "Tensor"):
        return torch_ops()
    return jax_ops() if _belongs(array, "jax", "Array") else NUMPY


def _belongs(array: Any, library: str, kind: str) -> bool:
    """Without importing the library."""
    return isinstance(array, getattr(sys.modules.get(library), kind, ()))


# Below about this many arithmetic operations a call, launching kernels costs more than it saves.
_GPU_WORK = 1e8


def cuda_index(device: str) -> int | None:
    """The number of the GPU that a `device=` argument asks for, or None for "auto" and "cpu".

    >>> cuda_index("cuda"), cuda_index("cuda:1"), cuda_index("auto")
    (0, 1, None)
    """
    if not isinstance(device, str) or not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    return int(device.partition(":")[2] or 0) if device.startswith("cuda") else None


def torch_device(device: str, work: float) -> str:
    """Resolve a `device=` argument for a step of about `work` arithmetic operations."""
    index = cuda_index(device)
    if device == "cpu" or (device == "auto" and work < _GPU_WORK):
        return "cpu"
    kind, count = _torch_gpus()
    if index is None:
        return kind if count else "cpu"
    if index >= count:
        raise ValueError(
            f"device={device!r} was asked for, but torch sees "
            f"{count or 'no'} CUDA device{'s' * (count > 1)}: install a CUDA build of torch on a "
            "machine with a GPU, or pass device='cpu'"
        )
    return device.replace("cuda", kind)


def _torch_gpus() -> tuple[str, int]:
    """The type and number of torch's GPUs. Tests put a stand-in device here."""
    import torch

    return "cuda", torch.cuda.device_count() if torch.cuda.is_available() else 0


T = TypeVar("T")


def flatten(tree: Any) -> tuple[list[Array], Hashable]:
    """Split nested mappings, tuples and dataclasses into their arrays and a hashable structure.

    NumPy scalars count as arrays. Python numbers, text and None belong to the structure, so a
    value that varies from fit to fit should be an array, or compiled programs are not reused.
    """
    leaves: list[Array] = []

    def describe(node: Any) -> Hashable:
        if hasattr(node, "shape") and hasattr(node, "dtype"):
            leaves.append(node)
            return ("array", None)
        if isinstance(node, Mapping):
            return (dict, tuple((key, describe(value)) for key, value in node.items()))
        if isinstance(node, tuple):
            return (tuple, tuple(map(describe, node)))
        if is_dataclass(node) and not isinstance(node, Ops | type):
            named = ((f.name, describe(getattr(node, f.name))) for f in fields(node))
            return (type(node), tuple(named))
        return ("static", node)

    return leaves, describe(tree)


def unflatten(structure: Any, leaves: Iterable[Array]) -> Any:
    """The inverse of `flatten`. Dataclasses are rebuilt without running their validation."""
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Array]) -> Any:
    kind, content = structure
    if kind == "array":
        return next(leaves)
    if kind == "static":
        return content
    if kind is tuple:
        return tuple(_build(child, leaves) for child in content)
    named = {name: _build(child, leaves) for name, child in content}
    if kind is dict:
        return named
    node = object.__new__(kind)
    node.__dict__.update(named)
    return node


def map_arrays(function: Callable[[Array], Array], tree: T) -> T:
    """Apply `function` to every array: `map_arrays(torch.as_tensor, prior)`."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def beside(ops: Ops, tree: T, like: Array) -> T:
    """With every NumPy array as one of `ops`, in the precision and on the device of `like`."""
    if ops is NUMPY:
        return tree
    xp, place = ops.xp, {"device": like.device} if _belongs(like, "torch", "Tensor") else {}
    real = like.dtype if xp.isdtype(like.dtype, "real floating") else xp.asarray(0.0).dtype

    def move(array: Array) -> Array:
        if not isinstance(array, np.ndarray | np.generic):
            return array
        return xp.asarray(np.array(array), dtype=real if array.dtype.kind == "f" else None, **place)

    return map_arrays(move, tree)
