"""Compiling the transitions once for each program and shape of data, and calling them."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np

from bpd_inference.layout import Init, data_size, in_double
from bpd_inference.on_jax.bend import Bend
from bpd_inference.on_jax.devices import jax_device
from bpd_inference.on_jax.sites import unconstrain
from bpd_inference.on_jax.transitions import Chain, Run, Settings, run_transitions
from bpd_models.backend import Array, Data, Program, flatten, unflatten

# NumPyro keeps one handler stack for the whole process.
_TRACING = threading.Lock()
# A dense metric adds two products of this size squared to every gradient.
_DENSE_LIMIT = 500
# A call returns to Python, where Ctrl-C is seen, after gradients over about this many numbers.
_WORK_PER_CALL = 2e8
# Together these halve the time to compile for a CPU, and the code runs as fast.
_QUICK_COMPILE = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 8),
}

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
    with _TRACING, jax.enable_x64():
        target = jax_device(device, data_size(data))
        lanes = 1 if target.platform == "cpu" else chains
        # Programs write `weights @ features.T`, and XLA would redo that transpose at every step.
        leaves = [jax.device_put(in_double(leaf.T), target) for leaf in leaves]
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
    def inputs(transposed: list[Array]) -> tuple[Data, dict[str, Array]]:
        return unflatten(structure, (leaf.T for leaf in transposed))

    def transitions(leaves: list[Array], settings: Settings, chains: Chain, wanted: Array) -> Run:
        run = partial(run_transitions, program, max_tree_depth, *inputs(leaves), settings)
        if lanes > 1:
            return jax.vmap(run)(chains, wanted)
        # vmap would turn the tree's branches into selections, which take both sides.
        return jax.tree.map(lambda a: a[None], run(*jax.tree.map(lambda a: a[0], (chains, wanted))))

    def start(leaves: list[Array]) -> OrderedDict[str, Array]:
        # JAX would sort a plain dict's keys.
        return OrderedDict(unconstrain(program, *inputs(leaves)))

    sizes = {name: value.size for name, value in jax.eval_shape(start, shapes).items()}
    size = sum(sizes.values())
    dense = size <= _DENSE_LIMIT if dense_mass is None else dense_mass
    real, whole = np.zeros(lanes), np.zeros(lanes, np.int64)
    metric = np.empty((size, size) if dense else size)
    settings = Settings(metric, Bend.none(size), np.True_, real[0], whole[0])
    tuner = (real, real, real, whole, real)
    chains = Chain(np.zeros((lanes, size)), np.zeros((lanes, 2), np.uint32), tuner)
    lowered = jax.jit(transitions).lower(list(shapes), settings, chains, whole)
    try:
        executable = lowered.compile(_QUICK_COMPILE)
    except jax.errors.JaxRuntimeError:
        # XLA promises no option from one release to the next.
        executable = lowered.compile()
    return executable, sizes, dense
