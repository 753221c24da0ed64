"""Running on JAX: its devices, its compiler, and the lock on NumPyro's handlers."""

import os
import threading
from functools import cache
from typing import Any

import jax

from bpd_inference.engine import in_double
from bpd_models.backend import Array, cuda_index

TRACING = threading.RLock()
"""NumPyro keeps one handler stack for the whole process."""

# These shorten compiling for a CPU, and the code runs as fast. No release of XLA has to know them.
_QUICK_COMPILE = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 8),
}
# Chains in lockstep on a GPU launch many small kernels a step, which only this many numbers of
# data repay.
_GPU_DATA = 1e7
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def compiler_options(device: Any) -> dict[str, Any]:
    return {
        k: v for k, v in _QUICK_COMPILE.items() if device.platform == "cpu" and _xla_knows(k, v)
    }


def placed(arrays: list[Array], device: Any) -> list[Array]:
    """NumPy arrays on a device, in double precision, which must be switched on."""
    # JAX remembers an array by its identity, in the precision in which it first saw it.
    return [jax.device_put(in_double(array).copy(), device) for array in arrays]


@cache
def _xla_knows(option: str, value: Any) -> bool:
    """Whether this release of XLA accepts a compiler option. It has no list of them."""
    try:
        jax.jit(lambda: None).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jax_device(device: str, size: int) -> Any:
    """Resolve a `device=` argument for data of `size` numbers."""
    index, cards = cuda_index(device), gpus()
    if index is None:
        use_gpu = device == "auto" and cards and size >= _GPU_DATA
        return cards[0] if use_gpu else jax.devices("cpu")[0]
    if index >= len(cards):
        raise ValueError(
            f"device={device!r} was asked for, but JAX {jax.__version__} sees {len(cards) or 'no'} "
            f"CUDA device{'s' * (len(cards) > 1)}: run pip install '.[cuda]' in the clone on a "
            "machine with a GPU, or pass device='cpu'"
        )
    return cards[index]


@cache
def gpus() -> list[Any]:
    """JAX's GPUs. It is started without reserving most of a card, which torch may need too."""
    # JAX reads this variable once, as it starts, and has no argument for it.
    with TRACING:
        ours = _PREALLOCATE not in os.environ
        os.environ.setdefault(_PREALLOCATE, "false")
        try:
            return [device for device in jax.devices() if device.platform == "gpu"]
        finally:
            if ours:
                del os.environ[_PREALLOCATE]
