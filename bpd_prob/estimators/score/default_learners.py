"""The default learners of a table: a kernel ridge regression, and boosting from its estimate."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from bpd_models.anonymity import FEWEST_EXAMPLES
from bpd_models.features.boosting import MOST_LEAVES, BoostedTrees
from bpd_models.features.layer import Layer
from bpd_models.ridge import Ridge
from bpd_prob.data import Schema, as_table
from bpd_prob.data.folds import Fold
from bpd_prob.estimators.score.experts import cross_validated_ridge

BOOSTING = {
    "plain": {"learning_rate": 0.08, "num_iterations": 160, "min_data_in_leaf": 3}
    | {"feature_fraction_bynode": 0.6, "bagging_fraction": 0.7, "bagging_freq": 1},
    "reweighted": {"learning_rate": 0.15, "num_iterations": 150, "min_data_in_leaf": 3}
    | {"extra_trees": True, "num_leaves": MOST_LEAVES},
    "hurdle": {"learning_rate": 0.06, "num_iterations": 60, "min_data_in_leaf": 40}
    | {"num_leaves": 4},
    "errors": {"learning_rate": 0.07, "num_iterations": 50, "min_data_in_leaf": 20}
    | {"num_leaves": 8},
}
"""LightGBM's parameters for each job. The plain and the reweighted trees are unlike on purpose."""

CLOSE_FIT = {"learning_rate": 0.15, "num_leaves": MOST_LEAVES, "min_data_in_leaf": 3}
"""The parameters that replace those where trees should reproduce their training rows."""

# Every node scans every bin of every column that it may use, however few its rows.
_MOST_BINS, _MOST_COLUMNS = 2**14, 256
# A level's mean label is shrunk as by this many rows with the overall mean.
_LEVEL_PRIOR = 3.0
_BLANK = -1e30
_KERNEL_ROWS = 20_000
_LABELS_PER_KNOT, _MOST_KNOTS = 10, 41


def table_inputs(schema: Schema, X: Any) -> tuple[np.ndarray, np.ndarray]:
    """The trees' matrix [rows, columns], and the kernel's encoded rows.

    The matrix holds numbers, with blanks below them all, and levels by their number from 1.
    """
    table, matrix = as_table(X), np.empty((len(X), len(schema.columns)), order="F")
    encoded, numeric = schema.encode(table), ~schema.is_indicator
    numbers = np.clip(encoded[:, numeric], _BLANK, -_BLANK)
    matrix[:, schema.sources[numeric]] = np.nan_to_num(numbers, copy=False, nan=_BLANK)
    for i, values in schema.level_codes(table).items():
        matrix[:, i] = values + 1
    return matrix, encoded


@dataclass(frozen=True, eq=False)
class LabelLink:
    """An increasing function that takes standardised labels halfway to their normal scores.

    On that scale a long tail of labels does not draw all of a least-squares learner's effort. It
    is linear between the `knots`, where it has the `values`, and has unit slope beyond them.
    """

    knots: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, z: np.ndarray) -> Self:
        count = np.clip(len(z) // _LABELS_PER_KNOT, 2, _MOST_KNOTS)
        ordered, knots = np.sort(z), np.unique(np.quantile(z, np.linspace(0, 1, count)))
        ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / 2
        return cls(knots, (knots + special.ndtri((ranks + 0.5) / (len(z) + 1))) / 2)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return z + np.interp(z, self.knots, self.values - self.knots)

    def inverse(self, g: np.ndarray) -> np.ndarray:
        return g + np.interp(g, self.values, self.knots - self.values)


@dataclass(frozen=True, eq=False)
class Boosting:
    """Boosted trees on the matrix of `table_inputs`, with `level_values` in place of levels."""

    level_values: dict[int, np.ndarray]
    trees: BoostedTrees

    @classmethod
    def fit(
        cls,
        matrix: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        levels: dict[int, int],
        job: dict[str, Any],
        seed: int,
        start: np.ndarray,
    ) -> Self:
        """Trees that predict y − `start`, with the parameters `job`.

        `levels` counts each category column's codes.
        """
        x, ranks = matrix.copy(), {}
        for column, count in levels.items():
            codes = matrix[:, column].astype(int)
            ranks[column] = _level_ranks(codes, y, count)
            x[:, column] = ranks[column][codes]
        n, p = x.shape
        options = {"num_leaves": 16 if n < 10_000 else MOST_LEAVES, **job}
        options["min_data_in_leaf"] = int(
            np.clip(n // 20, FEWEST_EXAMPLES, options["min_data_in_leaf"])
        )
        options["max_bin"] = int(np.clip(_MOST_BINS // p, 15, 255))
        options |= {"feature_fraction": min(1.0, _MOST_COLUMNS / p), "seed": seed % 2**31}
        return cls(ranks, BoostedTrees.fit(x, y - start, weights / weights.mean(), **options))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        x = matrix.copy(order="F") if self.level_values else matrix
        for column, values in self.level_values.items():
            x[:, column] = values[matrix[:, column].astype(int)]
        return self.trees.predict(x)


def _level_ranks(codes: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """The order of the levels' mean labels, which is all that trees use.

    The means themselves would give single labels away, by their differences between folds.
    """
    totals, sizes = np.bincount(codes, y - y.mean(), count), np.bincount(codes, minlength=count)
    means = totals * (sizes >= FEWEST_EXAMPLES) / (sizes + _LEVEL_PRIOR)
    return np.unique(means.astype(np.float32), return_inverse=True)[1].astype(float)


@dataclass(frozen=True, eq=False)
class KernelColumns:
    """A table's encoded columns on one scale, for a kernel.

    A column's `knots` [p, k] map to `values` halfway between its z-score and its normal score, so
    that neither a heavy tail nor a dense middle decides all distances. Indicators stay 0 and 1.
    """

    knots: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, encoded: np.ndarray) -> Self:
        frame, scores = pd.DataFrame(encoded, copy=False), np.linspace(-3.0, 3.0, 25)
        ordered = np.sort(encoded, axis=0)
        places = np.multiply.outer(special.ndtr(scores), frame.count().to_numpy()).astype(int)
        knots = np.nan_to_num(np.take_along_axis(ordered, places, axis=0)).T
        # Equal knots share the mean of their normal scores.
        equal = knots[:, :, None] == knots[:, None, :]
        weights = equal * np.exp(-(scores**2) / 2)
        normal = weights @ scores / weights.sum(axis=2)
        inner = frame.clip(knots[:, 0], knots[:, -1], axis=1)
        mean, sd = (np.nan_to_num(each.to_numpy())[:, None] for each in (inner.mean(), inner.std()))
        values = (normal + np.clip((knots - mean) / np.where(sd > 0, sd, 1.0), -5, 5)) / 2
        is_two_valued = np.sum(np.diff(knots) > 0, axis=1, keepdims=True) < 2
        return cls(knots, np.where(is_two_valued, knots > knots[:, :1], values))

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        columns = zip(encoded.T, self.knots, self.values, strict=True)
        return np.nan_to_num(np.column_stack([np.interp(*column) for column in columns]))


@dataclass(frozen=True, eq=False)
class KernelRidges:
    """Matérn ridge regressions on K subsets of the rows, which share one evaluation of the kernel.

    `weights` are [anchors, K], and `intercepts` [K].
    """

    columns: KernelColumns
    layer: Layer
    weights: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls,
        encoded: np.ndarray,
        owners: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        order: np.ndarray,
        subsets: list[np.ndarray],
        folds: list[Fold] | None,
    ) -> Self:
        """From a table's encoded rows, of which a large table uses some, evenly along `order`.

        The penalty is that which predicts the `folds` best, or without them the most probable one.
        """
        used = np.r_[order[:: -(-len(order) // _KERNEL_ROWS)], [rows[0] for rows in subsets]]
        used = order[np.isin(order, used)]
        columns, y, weights = KernelColumns.fit(encoded[used]), y[used], weights[used]
        x = columns(encoded[used])
        by_label = np.argsort(y, kind="stable")
        layer = Layer.fit(x[by_label], None, owners[used][by_label])
        features, whiten = layer.features(x)
        if folds is None:
            ridge = Ridge.fit(features, y, weights)
        else:
            own = [(np.isin(used, train), np.isin(used, test)) for train, test in folds]
            ridge = cross_validated_ridge(features, y, weights, own)[0]
        unseen = (~np.isin(used, rows) for rows in subsets)
        fits = [ridge.without(features[at], y[at], weights[at]) for at in unseen]
        levels, slopes = (np.array(each) for each in zip(*fits, strict=True))
        return cls(columns, layer, whiten @ slopes.T, levels - slopes @ ridge.basis.centre)

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        """The estimates [n, K]."""
        return self.intercepts + self.layer(self.columns(encoded), self.weights)
