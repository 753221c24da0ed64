"""The learners of a table: the default ones, and how a user's own is fitted and asked."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from bpd_models.features.boosting import MOST_LEAVES, BoostedTrees
from bpd_prob.data import Schema, as_table
from bpd_prob.data.folds import take

BOOSTING = {
    "plain": {"learning_rate": 0.08, "num_iterations": 200, "min_data_in_leaf": 8}
    | {"feature_fraction_bynode": 0.6, "bagging_fraction": 0.7, "bagging_freq": 1},
    "reweighted": {"learning_rate": 0.1, "num_iterations": 150, "min_data_in_leaf": 4}
    | {"extra_trees": True, "num_leaves": MOST_LEAVES},
    "errors": {"learning_rate": 0.07, "num_iterations": 50, "min_data_in_leaf": 20}
    | {"num_leaves": 8},
}
"""LightGBM's parameters for each job. The plain and the reweighted trees are unlike on purpose."""

_MOST_COPIES = 20
# Every node scans every bin of every column that it may use, however few its rows.
_MOST_BINS, _MOST_COLUMNS = 2**14, 256
# A level's mean label is shrunk as by this many rows with the overall mean.
_LEVEL_PRIOR = 3.0
# The own label is left out of the means of columns with more levels than this.
_FEW_LEVELS = 12
_BLANK = -1e30


def table_matrix(schema: Schema, X: Any) -> np.ndarray:
    """[rows, columns]: numbers, with blanks below them all, and levels by their number from 1."""
    table, matrix = as_table(X), np.empty((len(X), len(schema.columns)), order="F")
    codes = schema.level_codes(table)
    numeric = [i for i in range(matrix.shape[1]) if i not in codes]
    numbers = schema.select(table).iloc[:, numeric].to_numpy(float)
    matrix[:, numeric] = np.where(np.isnan(numbers), _BLANK, np.clip(numbers, _BLANK, -_BLANK))
    for i, values in codes.items():
        matrix[:, i] = values + 1
    return matrix


@dataclass(frozen=True, eq=False)
class Boosting:
    """Boosted trees on a `table_matrix`, in which each level is replaced by its `level_means`."""

    level_means: dict[int, np.ndarray]
    trees: BoostedTrees

    @classmethod
    def fit(
        cls,
        matrix: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        units: np.ndarray,
        levels: dict[int, int],
        job: str,
        seed: int,
    ) -> Self:
        """`levels` counts each category column's codes. Rows with equal `units` are dependent."""
        x, means, part = matrix.copy(), {}, units % 7
        for column, count in levels.items():
            codes = matrix[:, column].astype(int)
            means[column] = _level_means(codes, y, count)
            x[:, column] = means[column][codes]
            for k in np.unique(part) if count > _FEW_LEVELS and np.ptp(part) else ():
                others = _level_means(codes[part != k], y[part != k], count)
                x[part == k, column] = others[codes[part == k]]
        n, p = x.shape
        options = {"num_leaves": 16 if n < 10_000 else MOST_LEAVES, **BOOSTING[job]}
        options["min_data_in_leaf"] = int(np.clip(n // 20, 1, options["min_data_in_leaf"]))
        options["max_bin"] = int(np.clip(_MOST_BINS // p, 15, 255))
        options |= {"feature_fraction": min(1.0, _MOST_COLUMNS / p), "seed": seed % 2**31}
        return cls(means, BoostedTrees.fit(x, y, weights / weights.mean(), **options))

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        x = matrix.copy(order="F") if self.level_means else matrix
        for column, means in self.level_means.items():
            x[:, column] = means[matrix[:, column].astype(int)]
        return self.trees.predict(x)


def _level_means(codes: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    totals = np.bincount(codes, y - y.mean(), count)
    means = y.mean() + totals / (np.bincount(codes, minlength=count) + _LEVEL_PRIOR)
    return means.astype(np.float32).astype(float)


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


def seeded(estimator: Any, seed: int) -> Any:
    """An unfitted copy in which every `random_state` that was None is `seed`."""
    # scikit-learn is slow to import, and predicting with the default learners does not need it.
    from sklearn.base import clone

    copy = clone(estimator)
    unseeded = [
        name
        for name, value in copy.get_params().items()
        if name.split("__")[-1] == "random_state" and value is None
    ]
    return copy.set_params(**dict.fromkeys(unseeded, seed))


def fit_copy(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray) -> Any:
    """A copy of a user's estimator, fitted with weights.

    A heavy row is repeated, and its weight shared among the copies. Weights alone cannot give
    a few rare labels a leaf of their own, since trees count rows, and some learners take none.
    """
    from sklearn import clone, config_context

    if np.ptp(weights) == 0:
        return clone(estimator).fit(X, y)
    # Single precision drops the rounding by which the label's units differ.
    weights = (weights / weights.mean()).astype(np.float32).astype(float)
    copies = np.clip(np.round(weights), 1, _MOST_COPIES).astype(int)
    # Round by round, so that the copies of a row are not neighbours.
    order = np.concatenate([np.flatnonzero(copies > k) for k in range(copies.max())])
    keyword = _weight_keyword(estimator)
    options = {keyword: (weights / copies)[order]} if keyword else {}
    # Under metadata routing a Pipeline would hand the weights only to steps that had asked.
    with config_context(enable_metadata_routing=False):
        return clone(estimator).fit(take(X, order), y[order], **options)


def _weight_keyword(estimator: Any) -> str | None:
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(estimator, "steps", None):
        inner = _weight_keyword(steps[-1][1])
        return inner and f"{steps[-1][0]}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def predictions(model: Any, X: Any) -> np.ndarray:
    """A learner's or a torch module's predictions [n, D], checked. None passes X through."""
    if hasattr(model, "forward"):
        values = _forward(model, X)
    else:
        values = np.asarray(X if model is None else model.predict(X), dtype=float)
    name = "X" if model is None else type(model).__name__
    if values.ndim > 2:
        raise ValueError(f"{name} gives shape {values.shape}, but one row of numbers is needed")
    if (wrong := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
        raise ValueError(
            f"{name} predicted NaN or infinity for {wrong.sum()} of {len(values)} rows: check "
            "those rows' features, or wrap another estimator"
        )
    return values.reshape(len(values), -1)


def _forward(module: Any, X: Any) -> np.ndarray:
    import torch

    inputs, like = torch.tensor(np.asarray(X)), next(module.parameters(), torch.empty(0))
    inputs = inputs.to(like) if inputs.is_floating_point() else inputs.to(like.device)
    with torch.no_grad():
        return torch.cat([module(batch) for batch in inputs.split(256)]).double().cpu().numpy()
