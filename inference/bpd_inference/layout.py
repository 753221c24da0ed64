"""Where each latent site sits in the one unconstrained vector that engines work on."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import Array, Data, flatten

Init: TypeAlias = Mapping[str, ArrayLike] | None
"""Starting values by site, in the sites' own (constrained) space."""

BAD_START = (
    "the log density or its gradient is not finite at the starting point: check the data for "
    "non-finite values, and that `init` and the labels lie inside their supports"
)


@dataclass(frozen=True)
class Layout:
    """The unconstrained shape of each site, in order.

    >>> Layout({"weights": (2,), "noise": ()}).split(np.arange(3))
    {'weights': array([0, 1]), 'noise': array(2)}
    """

    shapes: dict[str, tuple[int, ...]]

    def size(self, names: Iterable[str]) -> int:
        """How many numbers the named sites hold."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def split(self, vector: Array) -> dict[str, Array]:
        """Each site's part of a vector."""
        parts, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parts[name] = vector[start:stop].reshape(shape)
            start = stop
        return parts


def require_sites(names: Iterable[str], sites: Collection[str]) -> None:
    """Refuse starting values for anything that the program does not sample."""
    if unknown := [name for name in names if name not in sites]:
        raise ValueError(f"init names {unknown}, but the program samples only {list(sites)}")


def in_double(array: ArrayLike) -> np.ndarray:
    """A contiguous, writable array, in float64 if it holds floats. Copies only where needed."""
    array = np.asarray(array)
    return np.require(array, np.float64 if array.dtype.kind == "f" else None, ["C", "W"])


def data_size(data: Data) -> int:
    """How many numbers the data hold: a rough measure of what one gradient costs."""
    return sum(leaf.size for leaf in flatten(data)[0])
