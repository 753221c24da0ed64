"""Choosing the device that NUTS runs on."""

import os
from typing import Any

import jax

# Chains in lockstep on a GPU launch many small kernels a step, which only this many numbers of
# data repay.
_GPU_DATA = 1e7
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def jax_device(device: str, size: int) -> Any:
    """Resolve a `device=` argument for data of `size` numbers."""
    kind, _, index = device.partition(":")
    if device not in ("auto", "cpu") and kind != "cuda":
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    gpus = [found for found in _start_backends() if found.platform == "gpu"]
    if kind == "cuda" and int(index or 0) >= len(gpus):
        raise ValueError(
            f"device={device!r} was asked for, but JAX {jax.__version__} sees {len(gpus)} CUDA "
            "devices: install 'jax[cuda13]' on a machine with a GPU, or pass device='cpu'"
        )
    if kind == "cuda" or (kind == "auto" and gpus and size >= _GPU_DATA):
        return gpus[int(index or 0)]
    return jax.devices("cpu")[0]


def _start_backends() -> list[Any]:
    """Start JAX without letting it reserve most of a card, which torch may need too."""
    if _PREALLOCATE in os.environ:
        return jax.devices()
    os.environ[_PREALLOCATE] = "false"
    try:
        return jax.devices()
    finally:
        del os.environ[_PREALLOCATE]
