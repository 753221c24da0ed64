"""What all engines share: their interface, their starting point and their progress bar."""

import math
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from bpd_inference.posterior import Posterior
from bpd_models.backend import Array, Backend, Data, Parameters, Program, Quadratic, flatten

Init: TypeAlias = Mapping[str, ArrayLike] | None
"""Starting values by site, in the sites' own (constrained) space."""

Advance: TypeAlias = Callable[[int], None]
"""Moves a progress bar on by some steps."""

Task: TypeAlias = Callable[[Any, Backend, Parameters, Data], dict[str, Array]]
"""A function of its owner, a library, one draw and the data, which may sample.

Each library's `run_each(task, owner, draws, data, seed, count)` runs it for `count` draws, and
stacks the results [count, ...] in NumPy.
"""

# Bars that were drawn at the same time would overwrite each other.
_TERMINAL = threading.Lock()

BAD_START = (
    "the log density or its gradient is not finite at the starting point: check the data for "
    "non-finite values, and that `init` and the labels lie inside their supports"
)


@runtime_checkable
class Engine(Protocol):
    """A configured algorithm that turns a program and its data into a posterior."""

    name: ClassVar[str]

    def check_device(self, device: str) -> None:
        """Raise a ValueError unless the library that this engine runs on can use `device`."""

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """Fit to NumPy `data`, warning with `ConvergenceWarning` on failure to converge.

        `init` gives starting values by site. The others start at zero in unconstrained space.
        """


def require_counts(engine: object, **minimums: int) -> None:
    """Refuse an engine unless each named option is a whole number of at least its minimum."""
    for option, minimum in minimums.items():
        value = getattr(engine, option)
        if not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(
                f"{type(engine).__name__}({option}={value!r}): {option} must be a whole number of "
                f"at least {minimum}"
            )


@dataclass(frozen=True)
class SiteLayout:
    """Where each site sits in the one unconstrained vector that engines work on.

    >>> SiteLayout({"weights": (2,), "noise": ()}).split(np.arange(3))
    {'weights': array([0, 1]), 'noise': array(2)}
    """

    shapes: dict[str, tuple[int, ...]]

    def size(self, names: Iterable[str]) -> int:
        """How many numbers the named sites hold."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def split(self, vector: Array) -> dict[str, Array]:
        """Each site's part of vectors [..., size]."""
        parts, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parts[name] = vector[..., start:stop].reshape((*vector.shape[:-1], *shape))
            start = stop
        return parts


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The normal distribution that a program's own `quadratic` defines.

    `lower` is the Cholesky factor of its precision.
    """

    quadratic: Quadratic
    lower: np.ndarray

    @classmethod
    def of(cls, program: Program, data: Data, init: Init) -> "Gaussian | None":
        """None if the program has no quadratic. There is one mode, so `init` is only checked."""
        if program.quadratic is None:
            return None
        quadratic = Quadratic(*program.quadratic(data))
        require_sites(init or (), quadratic.mode)
        if not all(np.isfinite(a).all() for a in (*quadratic.mode.values(), quadratic.precision)):
            raise ValueError(BAD_START)
        return cls(quadratic, np.linalg.cholesky(quadratic.precision))

    @property
    def mode(self) -> dict[str, np.ndarray]:
        return self.quadratic.mode

    @property
    def layout(self) -> SiteLayout:
        return SiteLayout({name: np.shape(value) for name, value in self.mode.items()})

    @property
    def half_log_det(self) -> float:
        """Half the log determinant of the precision."""
        return float(np.log(self.lower.diagonal()).sum())

    def root(self, sites: Collection[str]) -> np.ndarray:
        """A matrix R such that Rᵀ R is the covariance of the `sites`, in the order given."""
        if set(sites) != set(self.mode):
            raise ValueError(
                f"the program samples {list(sites)}, but its quadratic has {list(self.mode)}"
            )
        size = len(self.lower)
        columns = self.layout.split(np.arange(size))
        root = linalg.solve_triangular(self.lower, np.eye(size), lower=True)
        return root[:, np.concatenate([columns[name].ravel() for name in sites])]


def require_sites(names: Iterable[str], sites: Collection[str]) -> None:
    """Refuse starting values for anything that the program does not sample."""
    if unknown := [name for name in names if name not in sites]:
        raise ValueError(f"init names {unknown}, but the program samples only {list(sites)}")


def check_fit(engine: Engine, program: object, device: str) -> None:
    """Refuse what is not a program, and a device that the engine's library cannot use."""
    if not isinstance(program, Program):
        raise TypeError(
            f"an engine fits a Program, not {program!r}. For a NumPyro or Pyro function, use "
            "bp.ModelRegressor(function, inference=engine).fit(X, y)"
        )
    # A program that names its library is computed by that one, whatever the engine.
    if not program.library:
        engine.check_device(device)


def each_draw(draws: Parameters, count: int) -> Iterator[Parameters]:
    return ({name: values[i] for name, values in draws.items()} for i in range(count))


def stacked(results: list[dict[str, Array]], to_numpy: Callable[[Array], Any]) -> dict[str, Any]:
    return {name: np.stack([to_numpy(each[name]) for each in results]) for name in results[0]}


def in_double(array: ArrayLike) -> np.ndarray:
    """A contiguous, writable array, in float64 if it holds floats. Copies only where needed."""
    array = np.asarray(array)
    return np.require(array, np.float64 if array.dtype.kind == "f" else None, ["C", "W"])


def data_size(data: Data) -> int:
    """How many numbers the data hold: a rough measure of what one gradient costs."""
    return sum(leaf.size for leaf in flatten(data)[0])


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Advance]:
    """Show a bar that vanishes at the end, and yield the function by which any thread advances it.

    It is shown only on a terminal, and only if no other bar is showing.
    """
    if sys.stderr is None or not sys.stderr.isatty() or not _TERMINAL.acquire(blocking=False):
        yield lambda steps: None
        return
    try:
        from rich import progress as bars
        from rich.console import Console

        with bars.Progress(
            bars.TextColumn(label),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            # Redirection would replace sys.stdout for every thread.
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda steps: bar.advance(task, steps)
    finally:
        _TERMINAL.release()
