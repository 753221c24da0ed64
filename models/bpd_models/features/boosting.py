"""Gradient-boosted trees, grown by LightGBM and kept as plain arrays.

Prediction needs only NumPy. It follows QuickScorer (Lucchese et al., 2015): a tree's leaves are the
bits of an integer, every split that a row fails clears the leaves on its left, and the row ends in
the first leaf that remains. So a feature costs one table lookup for all the trees at once.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bpd_models.anonymity import FEWEST_EXAMPLES

MOST_LEAVES = 32
_BLOCK = 2**16


@dataclass(frozen=True, eq=False)
class BoostedTrees:
    """The splits of all trees in one table, and the `values` [trees, leaves] from left to right.

    Split j belongs to `trees[j]`. A row with x[`columns[j]`] > `cuts[j]` goes right, and can then
    end only in the leaves whose bits are set in `masks[j]`.
    """

    trees: np.ndarray
    columns: np.ndarray
    cuts: np.ndarray
    masks: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray, **options: Any) -> Self:
        """Least-squares boosting of finite x [n, p]. `options` are LightGBM's parameters."""
        import lightgbm

        # One thread a model: models grow side by side, and no OpenMP team starts beside torch's.
        options |= {"num_threads": 1, "verbosity": -1, "force_col_wise": True, "use_missing": False}
        options |= {"min_data_in_bin": 1, "feature_pre_filter": False, "enable_bundle": False}
        if not np.ptp(x, axis=0).any():
            empty = np.empty(0, np.int32)
            mean = np.array([[np.average(y, weights=weights)]])
            return cls(empty, empty, np.empty(0), empty.astype(np.uint32), mean)
        data = lightgbm.Dataset(x, y, weight=weights)
        booster = lightgbm.train(options, data, keep_training_booster=True)
        return cls._parse(booster.model_to_string())

    @classmethod
    def _parse(cls, text: str) -> Self:
        def numbers(name: str) -> list[float]:
            return list(map(float, " ".join(re.findall(f"\n{name}=(.*)", text)).split()))

        sizes = np.array(numbers("num_leaves"))[:, None]

        def table(name: str, fill: float) -> np.ndarray:
            values = np.full((len(sizes), MOST_LEAVES), float(fill))
            given = np.arange(MOST_LEAVES) < sizes - (not name.startswith("leaf"))
            values[given] = numbers(name)
            return values

        columns = table("split_feature", -1).astype(np.int32)
        # Splits are nodes 0 to 31, each after its parent, and LightGBM's leaf ~k is node 32 + k.
        children = [table(f"{side}_child", 0).astype(int) for side in ("left", "right")]
        left, right = (np.where(child < 0, MOST_LEAVES + ~child, child) for child in children)
        counts, firsts = np.ones((len(columns), 2 * MOST_LEAVES), int), 0 * np.hstack(children)
        owners = [np.flatnonzero(used) for used in columns.T >= 0]
        for node, t in reversed(list(enumerate(owners))):
            counts[t, node] = counts[t, left[t, node]] + counts[t, right[t, node]]
        means = np.hstack([table("internal_value", np.nan), table("leaf_value", np.nan)])
        rows = np.hstack([table("internal_count", 0), table("leaf_count", 0)])
        for node, t in enumerate(owners):
            # LightGBM takes weights for numbers of rows, and so lets a heavy row have its own leaf.
            for child in (left[t, node], right[t, node]):
                is_small = rows[t, child] < FEWEST_EXAMPLES
                means[t, child] = np.where(is_small, means[t, node], means[t, child])
            firsts[t, left[t, node]] = firsts[t, node]
            firsts[t, right[t, node]] = firsts[t, node] + counts[t, left[t, node]]

        t, split = np.nonzero(columns >= 0)
        masks = ~((2 ** counts[t, left[t, split]] - 1) << firsts[t, split])
        stored = means[:, MOST_LEAVES:]
        tree, leaf = np.nonzero(~np.isnan(stored))
        values = np.zeros((len(stored), leaf.max() + 1), np.float32)
        values[tree, firsts[tree, MOST_LEAVES + leaf]] = stored[tree, leaf]
        cuts = table("threshold", 0)[t, split]
        return cls(t.astype(np.int32), columns[t, split], cuts, masks.astype(np.uint32), values)

    @cached_property
    def _tables(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each feature its distinct cuts, and the leaves [cuts + 1, trees] left by each bin."""
        bits = np.uint16 if self.values.shape[1] <= 16 else np.uint32
        order = np.lexsort((self.cuts, self.columns))
        columns, cuts = self.columns[order], self.cuts[order]
        is_first = np.diff(columns, prepend=-1) > 0
        is_new = is_first | (np.diff(cuts, prepend=np.nan) != 0)
        # All tables are built as one, in which a row without any cut comes before each feature's.
        rows = np.cumsum(is_new) + np.cumsum(is_first) - 1
        whole = np.full((rows.max(initial=-1) + 1, len(self.values)), np.iinfo(bits).max, bits)
        np.bitwise_and.at(whole, (rows, self.trees[order]), self.masks[order].astype(bits))
        own_cuts = np.split(cuts[is_new], np.flatnonzero(is_first[is_new]))[1:]
        tables = map(np.bitwise_and.accumulate, np.split(whole, rows[is_first] - 1)[1:])
        return list(zip(columns[is_first], own_cuts, tables, strict=True))

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The sum over the trees [n]."""
        count, width = self.values.shape
        if not self._tables:
            return np.full(len(x), self.values.sum(dtype=float))
        (first, table), *others = [
            (np.searchsorted(cuts, x[:, column]), table) for column, cuts, table in self._tables
        ]
        result, step, starts = np.empty(len(x)), max(_BLOCK // count, 1), width * np.arange(count)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            alive = table.take(first[rows], axis=0)
            for at, other in others:
                alive &= other.take(at[rows], axis=0)
            leaves = np.bitwise_count(~alive & (alive - 1)) + starts
            result[rows] = self.values.take(leaves).sum(axis=1)
        return result
