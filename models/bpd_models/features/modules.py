"""Kernels as GPyTorch modules: for a user's own kernel, for a GPU, and for gradients."""

import copy
from collections.abc import Mapping
from typing import Any

import gpytorch
import numpy as np
import torch

# Kernel values a block: enough to hide GPyTorch's overhead, and on a GPU to fill the device.
_CPU_VALUES, _GPU_VALUES = 2**19, 2**25


def build_module(kernel: Any, state: Mapping[str, np.ndarray]) -> Any:
    """A private double-precision module: a stock kernel of unit length, or a copy of the user's."""
    if isinstance(kernel, str):
        stock = gpytorch.kernels.RBFKernel() if kernel == "rbf" else gpytorch.kernels.MaternKernel()
        module = stock.double()
        module.lengthscale = 1.0
        return module.requires_grad_(False)
    module = copy.deepcopy(kernel).to("cpu", torch.float64)
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return module


def module_state(kernel: Any) -> dict[str, np.ndarray]:
    """The parameters and buffers of a GPyTorch kernel, as arrays."""
    if not isinstance(kernel, gpytorch.kernels.Kernel):
        raise TypeError(
            f"kernel must be 'rbf', 'matern' or a gpytorch.kernels.Kernel instance, not {kernel!r}"
        )
    if kernel.batch_shape:
        raise ValueError(
            f"the kernel has batch shape {tuple(kernel.batch_shape)}, but an embedding takes one "
            "kernel: add or multiply kernels to combine them"
        )
    return {
        name: value.detach().cpu().numpy().copy() for name, value in kernel.state_dict().items()
    }


def kernel_matrix(module: Any, x: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """The dense matrix k(x, points), [n, L]."""
    return module(x, points).to_dense()


def module_sums(
    module: Any,
    x: np.ndarray,
    points: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray | None,
    device: str,
) -> np.ndarray:
    """Σ_j w_j k(x_j, points) for each bag, [bags, L], in blocks on `device`."""
    module = module.to(device)
    rows = max((_CPU_VALUES if device == "cpu" else _GPU_VALUES) // len(points), 1)
    landmarks = torch.tensor(points, device=device)
    bag = torch.tensor(np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)), device=device)
    total = landmarks.new_zeros(len(offsets) - 1, len(points))
    with torch.no_grad():
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            values = kernel_matrix(module, torch.tensor(x[block], device=device), landmarks)
            if weights is not None:
                values = values * torch.tensor(weights[block, None], device=device)
            total.index_add_(0, bag[block], values)
    return total.cpu().numpy()
