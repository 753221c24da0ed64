"""The first-stage learners of format 1, as arrays that can predict and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist

from bpd_prob.data import Schema, as_table
from bpd_prob.embedding.embeddings import Embeddings

# Pairs of a row and a tree, or of a row and an anchor, that are worked on at once.
_BLOCK = 2**17
_COVARIATE_GAIN = 0.5


@dataclass(frozen=True, eq=False)
class StoredTrees:
    """All trees' nodes in one table. A leaf's two `children` are itself.

    A row goes to the second child if its value is above the cut, or is blank and `blanks_right`.
    """

    roots: np.ndarray
    columns: np.ndarray
    cuts: np.ndarray
    blanks_right: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def from_histogram_boosting(cls, tables: Sequence[np.ndarray]) -> Self:
        """From scikit-learn's structured arrays of nodes, one for each tree."""
        counts = [len(table) for table in tables]
        roots, nodes = np.cumsum([0, *counts[:-1]]), np.concatenate(tables)
        children = np.repeat(roots, counts) + np.stack([nodes["left"], nodes["right"]])
        children = np.where(nodes["is_leaf"], np.arange(len(nodes)), children).T
        columns, cuts = nodes["feature_idx"].astype(np.int32), nodes["num_threshold"].copy()
        blanks_right = nodes["missing_go_to_left"] == 0
        values = nodes["value"].copy()
        return cls(roots, columns, cuts, blanks_right, children.astype(np.int32), values)

    def moments(self, x: np.ndarray) -> np.ndarray:
        """The mean and the standard deviation [2, n] of the trees' values."""
        votes = map(self._votes, _blocks(x, len(self.roots)))
        return np.hstack([(each.mean(axis=0), each.std(axis=0, ddof=1)) for each in votes])

    def _votes(self, x: np.ndarray) -> np.ndarray:
        node, row = np.repeat(self.roots, len(x)), np.tile(np.arange(len(x)), len(self.roots))
        moving = np.arange(len(node))
        while len(moving):
            at = node[moving]
            value = x[row[moving], self.columns[at]]
            right = np.where(np.isnan(value), self.blanks_right[at], value > self.cuts[at])
            node[moving] = child = self.children[at, right.view(np.uint8)]
            moving = moving[child > at]
        return self.values[node].reshape(len(self.roots), -1).astype(float)


@dataclass(frozen=True, eq=False)
class StoredBoosting:
    """The default learner of a table. Columns that were never `filled` count as zero."""

    schema: Schema
    filled: np.ndarray
    trees: StoredTrees
    shift: float
    scale: float

    def __repr__(self) -> str:
        return "histogram gradient boosting"

    def predict(self, X: Any) -> np.ndarray:
        x = np.where(self.filled, self.schema.encode(as_table(X)), 0.0)
        return self.shift + self.scale * len(self.trees.roots) * self.trees.moments(x)[0]


@dataclass(frozen=True, eq=False)
class StoredForest:
    """A forest on the bags' summaries and covariates."""

    trees: StoredTrees

    def __call__(self, bags: Embeddings) -> np.ndarray:
        return self.moments(bags)[0]

    def moments(self, bags: Embeddings) -> np.ndarray:
        return self.trees.moments(np.hstack([bags.summaries, bags.covariates], dtype=np.float32))


@dataclass(frozen=True, eq=False)
class StoredRidge:
    """A linear function of the embeddings named in `gains`, each scaled, and the covariates."""

    gains: dict[str, float]
    weights: np.ndarray
    intercept: float | np.ndarray

    def __call__(self, bags: Embeddings) -> np.ndarray:
        return self.intercept + self.design(bags) @ self.weights

    def design(self, bags: Embeddings) -> np.ndarray:
        parts = [*(getattr(bags, name) for name in self.gains), bags.covariates]
        x = np.hstack(parts, dtype=np.result_type(*parts[:-1]))
        gains = np.array([*self.gains.values(), _COVARIATE_GAIN], x.dtype)
        return x * np.repeat(gains, [part.shape[1] for part in parts])


@dataclass(frozen=True, eq=False)
class StoredKernelRidge(StoredRidge):
    """Weights on the Matérn-3/2 kernel at `anchors`, with inverse length scales `stretch`."""

    anchors: np.ndarray
    stretch: np.ndarray

    def __call__(self, bags: Embeddings) -> np.ndarray:
        stretch = np.sqrt(3) * self.stretch
        blocks = _blocks(self.design(bags), len(self.anchors))
        distances = (cdist(x * stretch, self.anchors * stretch) for x in blocks)
        return self.intercept + np.hstack([(1 + r) * np.exp(-r) @ self.weights for r in distances])


def _blocks(x: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(x, max(1, len(x) * width // _BLOCK))
