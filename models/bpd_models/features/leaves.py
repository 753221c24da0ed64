"""Tree-leaf embeddings: the share of a bag that falls in each leaf of random trees."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

_TREES, _SLOTS = 32, 48
_DEPTHS = (4, 8, 12, 16)


@dataclass(frozen=True, eq=False)
class Leaves:
    """Trees that ask the same question all across a level, so that a leaf is a string of bits.

    Tree t compares features `columns[t]` with `cuts[t]`, which are values of random samples. The
    leaves resolve sharp, local structure (codes, routes, thresholds) that smooth kernels blur.
    `common[t]` lists the leaves that get a slot of their own; the others share the slots.
    """

    columns: tuple[np.ndarray, ...]
    cuts: tuple[np.ndarray, ...]
    common: tuple[np.ndarray, ...]

    @classmethod
    def fit(cls, x: np.ndarray, rng: np.random.Generator) -> Self:
        """From a subsample [n, p]."""
        columns, cuts, common, medians = [], [], [], np.median(x, axis=0)
        for depth in np.resize(_DEPTHS, _TREES):
            # Half of the trees attend to few features, which they then cut finely.
            odds = rng.dirichlet(np.full(x.shape[1], rng.choice([1.0, 10.0]) / x.shape[1]))
            asked = rng.choice(x.shape[1], depth, p=odds)
            values = x[rng.integers(len(x), size=depth), asked]
            # Cut beside the sampled value, so that rounding cannot move its ties across.
            cut = values + np.where(values > medians[asked], -1e-5, 1e-5)
            leaves, counts = np.unique(_leaf(x.T, asked, cut), return_counts=True)
            columns.append(asked)
            cuts.append(cut)
            common.append(leaves[np.argsort(-counts, kind="stable")[:_SLOTS]])
        return cls(tuple(columns), tuple(cuts), tuple(common))

    def __len__(self) -> int:
        return sum(map(len, self.common))

    @cached_property
    def _slots(self) -> list[np.ndarray]:
        """The slot of each leaf of each tree."""
        tables = []
        for asked, common in zip(self.columns, self.common, strict=True):
            tables.append((_scatter(2 ** len(asked)) % len(common)).astype(np.uint8))
            tables[-1][common] = np.arange(len(common))
        return tables

    def sums(
        self, x: np.ndarray, bag: np.ndarray, weights: np.ndarray | None, out: np.ndarray
    ) -> None:
        """Fill `out` [bags, len(self)] with each slot's weight, for rows x [n, p] of each `bag`."""
        by_column, widths = np.ascontiguousarray(x.T, np.float32), list(map(len, self.common))
        parts, firsts = np.split(out, np.cumsum(widths)[:-1], axis=1), bag * max(widths)
        for asked, cut, slots, part in zip(
            self.columns, self.cuts, self._slots, parts, strict=True
        ):
            cell = firsts + slots.take(_leaf(by_column, asked, cut))
            totals = np.bincount(cell, weights, len(out) * max(widths)).reshape(len(out), -1)
            part[:] = totals[:, : part.shape[1]]


def _leaf(by_column: np.ndarray, asked: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    leaf = np.zeros(by_column.shape[1], dtype=np.uint16)
    for column, cut in zip(asked, cuts.tolist(), strict=True):
        leaf += leaf
        leaf += by_column[column] > cut
    return leaf


def _scatter(count: int) -> np.ndarray:
    """A fixed hash of 0 … count − 1, by Knuth's multiplication."""
    return (np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 16).astype(np.uint16)
