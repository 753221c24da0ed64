"""Extremely randomised trees over bag embeddings, kept as plain arrays."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.features.sums import in_threads

# Rows × features × trees to spend on growing a forest, and the limits on its number of trees.
_WORK, _FEWEST, _MOST = 8e6, 48, 200
_ROWS_PER_TREE = 20_000
_SHARE = 0.75
# Pairs of a row and a tree descend in blocks, and by some levels before those that are done leave.
_BLOCK, _STRIDE = 2**14, 5


@dataclass(frozen=True, eq=False)
class Forest:
    """All trees' nodes in one table. A leaf's two `children` are itself."""

    roots: np.ndarray
    columns: np.ndarray
    cuts: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        alone: np.ndarray,
        min_leaf: int,
        rng: np.random.Generator,
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """The forest, each row's `predict` [2, n] by the trees that never saw it, and importances.

        A tree sees all the rows of a group, or none, except that those marked `alone` are also left
        out singly, and are predicted by the trees that saw the rest of their group.
        """
        from sklearn import config_context
        from sklearn.tree import ExtraTreeRegressor

        # In single precision, rounding in the sums behind x and y cannot change a split.
        x, y = x.astype(np.float32), np.round(y * 2**16) / 2**16
        tried = min(max(1, round(0.6 * x.shape[1])), 64)
        n_seen = min(int(_SHARE * len(y)), _ROWS_PER_TREE)
        n_trees = int(np.clip(_WORK / (n_seen * tried), _FEWEST, _MOST))
        unit = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
        count, weights = unit.max() + 1, weights.astype(np.float32).astype(float)
        seen = np.array(
            [rng.permutation(count) < max(count * n_seen // len(y), 1) for _ in range(n_trees)]
        )
        seen = seen[:, unit]
        voting = ~seen
        if alone.any():
            voting[:, alone] = seen[:, alone] & (rng.random((n_trees, alone.sum())) > _SHARE)
            seen &= ~voting | ~alone

        def grow(rows: np.ndarray, seed: int) -> tuple[Any, np.ndarray, np.ndarray]:
            tree = ExtraTreeRegressor(
                min_samples_leaf=min_leaf, max_features=tried, random_state=seed
            )
            with config_context(skip_parameter_validation=True, assume_finite=True):
                tree.fit(x[rows], y[rows], weights[rows], check_input=False)
            return tree.tree_, tree.predict(x, check_input=False), tree.feature_importances_

        trees, *grown = zip(*in_threads(grow, seen, rng.integers(2**31, size=n_trees)), strict=True)
        votes, importances = np.array(grown[0]), np.mean(grown[1], axis=0)
        mean = np.sum(votes, axis=0, where=voting) / np.maximum(np.sum(voting, axis=0), 1)
        square = np.sum((votes - mean) ** 2, axis=0, where=voting)
        spread = np.sqrt(square / np.maximum(np.sum(voting, axis=0) - 1, 1))
        return cls._gather(list(trees)), np.array([mean, spread]), importances

    @classmethod
    def _gather(cls, trees: list) -> Self:
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = []
        for root, tree in zip(roots, trees, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
        return cls(
            roots,
            np.concatenate([np.maximum(tree.feature, 0) for tree in trees], dtype=np.int32),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate(children, dtype=np.int32),
            np.concatenate([tree.value.ravel() for tree in trees], dtype=np.float32),
        )

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the trees' votes, each [n]."""
        x, step = np.ascontiguousarray(x, np.float32), max(_BLOCK // len(x), 1)
        # A few trees at a time, so that their nodes stay in the cache.
        trees = (self.roots[start : start + step] for start in range(0, len(self.roots), step))
        votes = np.concatenate([self.values[self._leaves(x, roots)] for roots in trees])
        return votes.mean(axis=0, dtype=float), votes.std(axis=0, ddof=1, dtype=float)

    def _leaves(self, x: np.ndarray, roots: np.ndarray) -> np.ndarray:
        """The leaf [trees, n] in which each row ends."""
        at, row = np.repeat(roots, len(x)), np.tile(np.arange(len(x)) * x.shape[1], len(roots))
        leaves, moving = at.copy(), np.arange(len(at))
        while len(moving):
            for _ in range(_STRIDE):
                right = x.take(row + self.columns.take(at)) > self.cuts.take(at)
                before, at = at, self.children.take(2 * at + right).astype(np.intp)
            leaves[moving], inner = at, np.flatnonzero(at != before)
            at, row, moving = at[inner], row[inner], moving[inner]
        return leaves.reshape(len(roots), -1)
