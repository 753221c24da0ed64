"""Compiling the transitions once for each program, device and shape of data, and calling them."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np

from bpd_inference.engine import Init, data_size, in_double
from bpd_inference.nuts.transitions import (
    BoxCox,
    Chain,
    Run,
    Settings,
    run_transitions,
    unconstrain,
)
from bpd_models.backend import Array, Data, Program, cuda_index, flatten, unflatten

# NumPyro keeps one handler stack for the whole process.
_TRACING = threading.RLock()
# A dense metric adds two products of this size squared to every gradient.
_DENSE_LIMIT = 500
# A call returns to Python, where Ctrl-C is seen, after gradients over about this many numbers.
_WORK_PER_CALL = 2e8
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
        lanes = chains if target in _gpus() else 1
        # JAX remembers an array by its identity, in the precision in which it first saw it.
        leaves = [jax.device_put(in_double(leaf).copy(), target) for leaf in leaves]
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
    on_cpu = all(device.platform == "cpu" for device in shapes[0].sharding.device_set)
    options = {k: v for k, v in _QUICK_COMPILE.items() if on_cpu and _xla_knows(k, v)}
    return lowered.compile(options), sizes, dense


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
    index, gpus = cuda_index(device), _gpus()
    if index is None:
        use_gpu = device == "auto" and gpus and size >= _GPU_DATA
        return gpus[0] if use_gpu else jax.devices("cpu")[0]
    if index >= len(gpus):
        raise ValueError(
            f"device={device!r} was asked for, but JAX {jax.__version__} sees {len(gpus) or 'no'} "
            f"CUDA device{'s' * (len(gpus) > 1)}: run pip install '.[cuda]' in the clone on a "
            "machine with a GPU, or pass device='cpu'"
        )
    return gpus[index]


@cache
def _gpus() -> list[Any]:
    """JAX's GPUs. It is started without reserving most of a card, which torch may need too."""
    # JAX reads this variable once, as it starts, and has no argument for it.
    with _TRACING:
        ours = _PREALLOCATE not in os.environ
        os.environ.setdefault(_PREALLOCATE, "false")
        try:
            return [device for device in jax.devices() if device.platform == "gpu"]
        finally:
            if ours:
                del os.environ[_PREALLOCATE]
