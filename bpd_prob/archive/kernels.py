"""GPyTorch kernels: the common stock ones by description, and any other by name alone."""

from typing import Any

import numpy as np

from bpd_prob.archive.errors import ModelFileError

# Each stock kernel's constructor arguments, besides `ard_num_dims` and `active_dims`.
_STOCK = {
    "AdditiveKernel": (),
    "CosineKernel": (),
    "LinearKernel": (),
    "MaternKernel": ("nu",),
    "PeriodicKernel": (),
    "PiecewisePolynomialKernel": ("q",),
    "PolynomialKernel": ("power",),
    "ProductKernel": (),
    "RBFKernel": (),
    "RQKernel": (),
    "ScaleKernel": (),
}
_COMBINATIONS = ("AdditiveKernel", "ProductKernel")


def is_kernel(value: Any) -> bool:
    """Whether it is a GPyTorch kernel, without importing GPyTorch."""
    return any(kind.__module__.startswith("gpytorch.kernels") for kind in type(value).__mro__)


def kernel_parts(kernel: Any) -> tuple[str] | tuple[str, Any, dict[str, np.ndarray], list[str]]:
    """The class's name and, if they rebuild it exactly, its recipe, state and frozen parameters."""
    name, recipe = type(kernel).__name__, _describe(kernel)
    if recipe is None or _outline(_assemble(*recipe)) != _outline(kernel):
        return (name,)
    state = {key: value.cpu().numpy() for key, value in kernel.state_dict().items()}
    frozen = [key for key, value in kernel.named_parameters() if not value.requires_grad]
    return name, recipe, state, frozen


def build_kernel(given: Any, name: str, *stored: Any) -> Any:
    """The stored kernel, or the one `given` to `load` where only a name was stored."""
    if not stored:
        if type(given).__name__ != name:
            instead = "" if given is None else f", not a {type(given).__name__}"
            raise ModelFileError(
                f"it was fitted with your own kernel, whose code a file cannot hold: pass it again "
                f"as load(path, kernel={name}(...)){instead}"
            )
        return given
    import torch

    recipe, state, frozen = stored
    kernel = _assemble(*recipe)
    kernel.load_state_dict({key: torch.tensor(value) for key, value in state.items()}, assign=True)
    for key, parameter in kernel.named_parameters():
        parameter.requires_grad_(key not in frozen)
    return kernel


def _describe(kernel: Any) -> tuple[str, list[Any], dict[str, Any]] | None:
    name = type(kernel).__name__
    if name not in _STOCK:
        return None
    if name in _COMBINATIONS:
        inner, options = list(kernel.kernels), {}
    else:
        inner = [kernel.base_kernel] if name == "ScaleKernel" else []
        options = {option: getattr(kernel, option) for option in (*_STOCK[name], "ard_num_dims")}
        if kernel.active_dims is not None:
            options["active_dims"] = kernel.active_dims.tolist()
    recipes = [_describe(part) for part in inner]
    return None if None in recipes else (name, recipes, options)


def _assemble(name: str, recipes: list[Any], options: dict[str, Any]) -> Any:
    if name not in _STOCK:
        raise ModelFileError(f"it names {name}, which is not a kernel that a file can hold")
    from gpytorch import kernels

    return getattr(kernels, name)(*(_assemble(*recipe) for recipe in recipes), **options)


def _outline(kernel: Any) -> Any:
    """What a recipe has to reproduce: priors, other constraints and batches all show up here."""
    modules = [(key, type(module)) for key, module in kernel.named_modules()]
    return modules, {key: value.shape for key, value in kernel.state_dict().items()}
