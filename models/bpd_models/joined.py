"""Several predictives, each for some of the rows, joined into one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import Array
from bpd_models.censoring import Censored
from bpd_models.labels import LabelUnits
from bpd_models.predictive import Distribution, Predictive, Question, Summary
from bpd_models.priors import Atoms
from bpd_models.priors.interface import Seed


@dataclass(frozen=True, eq=False, repr=False)
class JoinedPredictive(Predictive):
    """Each of `parts` answers for the rows at its entry of `positions`.

    The parts may come from different models, such as those of cross-validation. They keep their own
    units and posterior draws, so the whole has no `likelihood`.

    >>> low, high = (Predictive.from_grid([end - 2, end], [[0.0]]) for end in (2, 8))
    >>> JoinedPredictive.of([low, high], [[1], [0]], pd.RangeIndex(2)).mean().round(6).tolist()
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
        far, target = partial(_far, tuple(parts), places), parts[0].target
        return cls(
            _no_blocks,
            index,
            names=names,
            far=far,
            target=target,
            parts=tuple(parts),
            positions=places,
        )

    @property
    def atoms(self) -> tuple[Atoms | None, ...]:
        """For each label dimension, those of the part that allows the most labels."""
        by_dimension = zip(*(part.atoms for part in self.parts), strict=True)
        return tuple(max(found, key=_generality) for found in by_dimension)

    @cached_property
    def units(self) -> LabelUnits:
        first = self.parts[0].units
        return LabelUnits(0.0, 1.0, (None,) * len(first.atoms), first.shape)

    def _log_censored(self, y: Censored) -> Array:
        y = y.by_position()
        return _join((part.log_prob(y[at]) for part, at in self._each), self.positions)

    def _log_exact(self, y: ArrayLike) -> Array:
        # The whole has shift 0 and scale 1, so this only checks the labels and orders them.
        labels = self.standardise(y)
        return _join((part.log_prob(labels[at]) for part, at in self._each), self.positions)

    def sample(self, n: int = 1, random_state: Seed = None) -> Array:
        """Labels [n, rows]. Only the rows of one part share a posterior draw."""
        rng = np.random.default_rng(random_state)
        return _join((part.sample(n, rng) for part in self.parts), self.positions, axis=1)

    def moments_by_draw(self) -> tuple[Array, Array]:
        """A part that has fewer draws than another repeats them."""
        parts = [np.array(part.moments_by_draw()) for part in self.parts]
        draws = np.arange(max(part.shape[1] for part in parts))
        means, variances = _join((p[:, draws % p.shape[1]] for p in parts), self.positions, axis=2)
        return means, variances

    def _summary(self, levels: Array, tolerance: float, with_bounds: bool = False) -> Summary:
        parts = [part._summary(levels, tolerance, with_bounds) for part in self.parts]
        at_bound = _join((part.at_bound for part in parts), self.positions)
        if with_bounds and self.default_bounds is not None:
            at_bound = self._is_piled(self.cdf_table(self._rims()))
        return Summary(
            _join((part.mean for part in parts), self.positions),
            _join((part.std for part in parts), self.positions),
            _join((part.quantiles for part in parts), self.positions, axis=1),
            at_bound,
        )

    def _at_labels(self, question: Question, labels: list[Array]) -> Array:
        ordered = [self.standardise(y) for y in labels]
        found = (part._at_labels(question, [y[at] for y in ordered]) for part, at in self._each)
        return _join(found, self.positions, axis=1)

    @property
    def _each(self) -> Iterable[tuple[Predictive, np.ndarray]]:
        return zip(self.parts, self.positions, strict=True)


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
    raise TypeError("these rows were predicted by different models: use .parts")
