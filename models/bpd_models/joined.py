"""Several predictives, each for some of the rows, joined into one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import Array
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import Atoms
from bpd_models.quantiles import TOLERANCE


@dataclass(frozen=True, eq=False, repr=False)
class JoinedPredictive(Predictive):
    """Each of `parts` answers for the rows at its entry of `positions`.

    The parts may come from different models, such as those of cross-validation. They keep their own
    units and posterior draws, so the whole has no `blocks`.

    >>> low, high = (Predictive.from_grid([end - 2, end], [[0.0]]) for end in (2, 8))
    >>> JoinedPredictive.of([low, high], [[1], [0]], pd.RangeIndex(2)).mean().tolist()
    [7.0, 1.0]
    """

    parts: tuple[Predictive, ...] = field(kw_only=True)
    positions: tuple[np.ndarray, ...] = field(kw_only=True)

    @classmethod
    def of(
        cls,
        parts: Sequence[Predictive],
        positions: Sequence[ArrayLike],
        index: pd.Index,
        names: tuple[str, ...] = (),
    ) -> Self:
        """The predictive of the rows `index`. Every position must occur once."""
        places = tuple(np.asarray(at, dtype=int) for at in positions)
        complete = np.array_equal(np.sort(np.concatenate(places)), np.arange(len(index)))
        if not complete or list(map(len, parts)) != list(map(len, places)):
            raise ValueError(f"each of the {len(index)} rows must be predicted by exactly one part")
        far = partial(_far, tuple(parts), places)
        return cls(_no_blocks, index, names=names, far=far, parts=tuple(parts), positions=places)

    @property
    def atoms(self) -> tuple[Atoms | None, ...]:
        """For each label dimension, those of the part that allows the most labels."""
        by_dimension = zip(*(part.atoms for part in self.parts), strict=True)
        return tuple(max(found, key=_generality) for found in by_dimension)

    def mean(self) -> Array:
        return _join((part.mean() for part in self.parts), self.positions)

    def std(self) -> Array:
        return _join((part.std() for part in self.parts), self.positions)

    def quantile(self, q: ArrayLike, *, tolerance: float = TOLERANCE) -> Array:
        found = (part.quantile(q, tolerance=tolerance) for part in self.parts)
        return _join(found, self.positions, axis=np.ndim(q))

    def log_prob(self, y: ArrayLike) -> Array:
        return self._at_labels(y, lambda part, labels: part.log_prob(labels))

    def cdf(self, y: ArrayLike) -> Array:
        return self._at_labels(y, lambda part, labels: part.cdf(labels))

    def mass(self, y: ArrayLike) -> Array:
        return self._at_labels(y, lambda part, labels: part.mass(labels))

    def cdf_table(self, points: ArrayLike) -> Array:
        return _join((part.cdf_table(points) for part in self.parts), self.positions, axis=1)

    def sample(self, n: int = 1, random_state: Any = None) -> Array:
        """Labels [n, rows]. Only the rows of one part share a posterior draw."""
        rng = np.random.default_rng(random_state)
        return _join((part.sample(n, rng) for part in self.parts), self.positions, axis=1)

    def restore(self, z: Array) -> Array:
        return z

    def _summary(self, level: float) -> tuple[Array, ...]:
        by_column = zip(*(part._summary(level) for part in self.parts), strict=True)
        *columns, at_bound = (_join(found, self.positions) for found in by_column)
        if self.default_bounds is not None:
            at_bound = self._is_piled(self.cdf_table(self._rims()))
        return *columns, at_bound

    @property
    def _layout(self) -> tuple[int, tuple[int, ...], int]:
        return self.parts[0]._layout

    def _at_labels(self, y: ArrayLike, function: Callable[[Predictive, Array], Array]) -> Array:
        # The whole has shift 0 and scale 1, so this only checks the labels and orders them.
        labels = self.standardise(y)
        found = map(function, self.parts, (labels[at] for at in self.positions))
        return _join(found, self.positions)


def _join(values: Iterable[Array], positions: Sequence[np.ndarray], axis: int = 0) -> Array:
    return np.concatenate(list(values), axis).take(np.argsort(np.concatenate(positions)), axis)


def _generality(atoms: Atoms | None) -> tuple[int, int]:
    if atoms is None:
        return 3, 0
    return (2 if not atoms.is_discrete else int(atoms.lattice is not None)), len(atoms.values)


def _far(parts: Sequence[Predictive], positions: Sequence[np.ndarray]) -> Array:
    flags = (np.broadcast_to(part.far() if part.far else False, len(part)) for part in parts)
    return _join(flags, positions)


def _no_blocks(rows: slice) -> Distribution:
    raise TypeError("these rows were predicted by different models: use the blocks of .parts")
