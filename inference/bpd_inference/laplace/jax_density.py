"""A NumPyro function as a `Density`: JAX takes the derivatives, and torch holds the vectors."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
import torch
from numpyro import handlers
from numpyro.infer.util import potential_energy
from torch import Tensor

from bpd_inference.engine import Init, SiteLayout, data_size
from bpd_inference.jax_runtime import TRACING, compiler_options, jax_device, placed
from bpd_inference.jax_sites import constrain, unconstrain
from bpd_inference.laplace.density import Density
from bpd_models.backend import Array, Data, Program, flatten, numpyro_backend, unflatten

# Directions are differentiated in batches of one size, so that they are compiled once.
_MOST_DIRECTIONS, _DIRECTIONS_BY_ROWS = 32, 2**16
# The step of a finite difference, in posterior standard deviations.
_DIFFERENCE = 0.1


@dataclass(frozen=True)
class _Functions:
    """What JAX compiles. Each method takes the data's arrays first."""

    program: Program
    structure: Any

    def start(self, leaves: list[Array], init: dict[str, Array]) -> OrderedDict[str, Array]:
        # JAX would sort a plain dict's keys.
        return OrderedDict(unconstrain(self.program, unflatten(self.structure, leaves), init))

    def value(self, leaves: list[Array], point: Array) -> Array:
        arguments = numpyro_backend(), unflatten(self.structure, leaves)
        return potential_energy(self.program, arguments, {}, self._sites(leaves, point))

    def value_and_gradient(self, leaves: list[Array], point: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.value, 1)(leaves, point)

    def hessian_times(self, leaves: list[Array], point: Array, directions: Array) -> Array:
        gradient = jax.grad(partial(self.value, leaves))
        return jax.vmap(lambda v: jax.jvp(gradient, (point,), (v,))[1])(directions)

    def parameters(self, leaves: list[Array], points: Array) -> OrderedDict[str, Array]:
        data = unflatten(self.structure, leaves)
        return jax.vmap(
            lambda p: OrderedDict(constrain(self.program, data, self._sites(leaves, p)))
        )(points)

    def _sites(self, leaves: list[Array], point: Array) -> dict[str, Array]:
        shapes = jax.eval_shape(self.start, leaves, {})
        order = sorted(shapes, key=lambda name: name in self.program.scales)
        return SiteLayout({name: shapes[name].shape for name in order}).split(point)


@lru_cache(maxsize=64)
def _compiled(functions: _Functions, method: str, device: Any) -> Callable[..., Any]:
    return jax.jit(getattr(functions, method), compiler_options=compiler_options(device))


class JaxDensity(Density):
    def __init__(self, program: Program, data: Data, device: str, init: Init) -> None:
        leaves, structure = flatten(data)
        self._functions, self._device = (
            _Functions(program, structure),
            jax_device(device, data_size(data)),
        )
        with jax.enable_x64():
            self._leaves = placed(leaves, self._device)
        start = self.call("start", {name: np.array(v, float) for name, v in (init or {}).items()})
        super().__init__(start, program.scales)
        most = min(_MOST_DIRECTIONS, len(self.start), _DIRECTIONS_BY_ROWS // len(data["y"]))
        self.batch = max(most, 1)

    def call(self, method: str, *arguments: Any) -> Any:
        """One of the compiled `_Functions`, from tensors to tensors."""
        given = [a.detach().numpy() if torch.is_tensor(a) else a for a in arguments]
        with TRACING, jax.enable_x64(), handlers.block():
            found = _compiled(self._functions, method, self._device)(self._leaves, *given)
        return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), found)

    def value_and_gradient(self, point: Tensor) -> tuple[float, Tensor]:
        value, gradient = self.call("value_and_gradient", point)
        return (float(value) if value.isfinite() & gradient.isfinite().all() else np.inf), gradient

    def expand(self, point: Tensor) -> "JaxExpansion":
        return JaxExpansion(self, point)

    def parameters(self, points: Tensor) -> dict[str, np.ndarray]:
        return {name: v.numpy()[None] for name, v in self.call("parameters", points).items()}


class JaxExpansion:
    """An `Expansion` that takes a pass through the data for each direction."""

    def __init__(self, density: JaxDensity, point: Tensor) -> None:
        self._density, self._point = density, point
        self.value, self.gradient = density.value_and_gradient(point)

    def hessian_times(self, directions: Tensor) -> Tensor:
        size, call = self._density.batch, partial(self._density.call, "hessian_times", self._point)
        padded = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % size))
        return torch.cat([call(batch) for batch in padded.split(size)])[: len(directions)]

    def trace_gradient(self, directions: Tensor) -> Tensor:
        """From second differences of the gradient, since third derivatives take long to compile."""
        total = torch.zeros_like(self.gradient)
        for step in _DIFFERENCE * directions:
            (_, ahead), (_, behind) = map(
                self._density.value_and_gradient, self._point + torch.stack([step, -step])
            )
            total += (ahead + behind - 2 * self.gradient).nan_to_num(0.0, 0.0, 0.0)
        return total / (2 * _DIFFERENCE**2)
