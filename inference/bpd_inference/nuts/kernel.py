"""Compiling the transitions once for each program, device and shape of data, and calling them."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np

from bpd_inference import jax_runtime
from bpd_inference.engine import Init, data_size
from bpd_inference.jax_runtime import TRACING, compiler_options, jax_device, placed
from bpd_inference.jax_sites import unconstrain
from bpd_inference.nuts.transitions import (
    BoxCox,
    Chain,
    Run,
    Settings,
    run_transitions,
)
from bpd_models.backend import Array, Data, Program, flatten, unflatten

# A dense metric adds two products of this size squared to every gradient.
_DENSE_LIMIT = 500
# A call returns to Python, where Ctrl-C is seen, after gradients over about this many numbers.
_WORK_PER_CALL = 2e8

Shapes: TypeAlias = tuple[jax.ShapeDtypeStruct, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Compiled transitions with their data. `lanes` chains move together in each call.

    `is_scale` [size] marks the unknowns that belong to the program's scales.
    """

    executable: Any
    leaves: list[Array]
    sites: tuple[str, ...]
    is_scale: np.ndarray
    dense: bool
    lanes: int
    budget: int

    @property
    def size(self) -> int:
        return len(self.is_scale)

    def __call__(self, settings: Settings, chains: list[Chain], wanted: list[int]) -> list[Run]:
        # The switch is local to the thread, so each worker sets it.
        with jax.enable_x64():
            stacked = jax.tree.map(lambda *parts: np.stack(parts), *chains)
            runs = self.executable(self.leaves, settings, stacked, np.array(wanted, np.int64))
            leaves, structure = jax.tree.flatten(runs)
            return [structure.unflatten(lane) for lane in zip(*map(np.array, leaves), strict=True)]


def prepare_kernel(
    program: Program,
    data: Data,
    init: Init,
    device: str,
    chains: int,
    max_tree_depth: int,
    dense_mass: bool | None,
) -> Kernel:
    """Place the data and find the executable: for one chain on a CPU, and for all on a GPU."""
    leaves, structure = flatten((data, {name: np.asarray(v) for name, v in (init or {}).items()}))
    with TRACING, jax.enable_x64():
        target = jax_device(device, data_size(data))
        lanes = chains if target in jax_runtime.gpus() else 1
        leaves = placed(leaves, target)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in leaves)
        executable, sizes, dense = _compile(
            program, structure, shapes, lanes, max_tree_depth, dense_mass
        )
    budget = max(1, int(_WORK_PER_CALL / data_size(data)))
    is_scale = np.repeat([name in program.scales for name in sizes], list(sizes.values()))
    return Kernel(executable, leaves, tuple(sizes), is_scale, dense, lanes, budget)


@lru_cache(maxsize=32)
def _compile(
    program: Program,
    structure: Any,
    shapes: Shapes,
    lanes: int,
    max_tree_depth: int,
    dense_mass: bool | None,
) -> tuple[Any, dict[str, int], bool]:
    def transitions(leaves: list[Array], settings: Settings, chains: Chain, wanted: Array) -> Run:
        data, init = unflatten(structure, leaves)
        run = partial(run_transitions, program, max_tree_depth, data, init, settings)
        if lanes > 1:
            return jax.vmap(run)(chains, wanted)
        # vmap would turn the tree's branches into selections, which take both sides.
        return jax.tree.map(lambda a: a[None], run(*jax.tree.map(lambda a: a[0], (chains, wanted))))

    def start(leaves: list[Array]) -> OrderedDict[str, Array]:
        # JAX would sort a plain dict's keys.
        return OrderedDict(unconstrain(program, *unflatten(structure, leaves)))

    sizes = {name: value.size for name, value in jax.eval_shape(start, shapes).items()}
    size = sum(sizes.values())
    dense = size <= _DENSE_LIMIT if dense_mass is None else dense_mass
    real, whole = np.zeros(lanes), np.zeros(lanes, np.int64)
    metric = np.empty((size, size) if dense else size)
    settings = Settings(metric, np.True_, BoxCox.identity(size), np.True_, real[0], whole[0])
    tuner = (real, real, real, whole, real)
    chains = Chain(np.zeros((lanes, size)), np.zeros((lanes, 2), np.uint32), tuner)
    lowered = jax.jit(transitions).lower(list(shapes), settings, chains, whole)
    (device,) = shapes[0].sharding.device_set
    return lowered.compile(compiler_options(device)), sizes, dense
