"""The predictions of several folds' models as one `Predictive`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import Array
from bpd_models.predictive import Distribution, Predictive
from bpd_models.quantiles import TOLERANCE


@dataclass(frozen=True, eq=False, repr=False)
class Stitched(Predictive):
    """Each of `parts` answers for the rows at its `positions`, in its own units and draws."""

    parts: Sequence[Predictive] = field(kw_only=True)
    positions: Sequence[np.ndarray] = field(kw_only=True)

    @classmethod
    def of(
        cls,
        parts: Sequence[Predictive],
        positions: Sequence[np.ndarray],
        index: pd.Index,
        names: tuple[str, ...],
    ) -> Self:
        def far() -> Array:
            return dist._flags(lambda part: part.far and part.far())

        dist = cls(_no_shared_draws, index, names=names, far=far, parts=parts, positions=positions)
        return dist

    def mean(self) -> Array:
        return self._join(part.mean() for part in self.parts)

    def std(self) -> Array:
        return self._join(part.std() for part in self.parts)

    def quantile(self, q: ArrayLike, *, tolerance: float = TOLERANCE) -> Array:
        found = (part.quantile(q, tolerance=tolerance) for part in self.parts)
        return self._join(found, axis=np.ndim(q))

    def log_prob(self, y: ArrayLike) -> Array:
        return self._join(part.log_prob(labels) for part, labels in self._with_labels(y))

    def cdf(self, y: ArrayLike) -> Array:
        return self._join(part.cdf(labels) for part, labels in self._with_labels(y))

    def sample(self, n: int = 1, random_state: Any = None) -> Array:
        """Labels [n, rows]. Only the rows of one fold share a posterior draw."""
        rng = np.random.default_rng(random_state)
        return self._join((part.sample(n, rng) for part in self.parts), axis=1)

    def _at_bound(self) -> Array:
        return self._flags(lambda part: part._at_bound())

    @property
    def _layout(self) -> tuple[int, tuple[int, ...], int]:
        return self.parts[0]._layout

    def _with_labels(self, y: ArrayLike) -> Iterable[tuple[Predictive, Array]]:
        labels = self._standardise(y)
        return zip(self.parts, (labels[at] for at in self.positions), strict=True)

    def _flags(self, flag: Callable[[Predictive], Any]) -> Array:
        return self._join(
            np.broadcast_to(flag(part), len(part)).astype(bool) for part in self.parts
        )

    def _join(self, values: Iterable[Array], axis: int = 0) -> Array:
        order = np.argsort(np.concatenate(self.positions))
        return np.concatenate(list(values), axis).take(order, axis)


def _no_shared_draws(rows: slice) -> Distribution:
    raise TypeError("these rows were predicted by different models: use the likelihoods of .parts")
