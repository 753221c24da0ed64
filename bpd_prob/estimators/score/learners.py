"""The wrapped regressor: the default one, and how any one is seeded, weighted and asked."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bpd_prob.data import as_table
from bpd_prob.data.folds import take

_MOST_COPIES = 20
_MOST_BINS = 2**14


class Boosting(RegressorMixin, BaseEstimator):
    """Histogram gradient boosting on the columns of a `Schema`, in any units of the label."""

    def __init__(self, schema: Any, random_state: int | None = None) -> None:
        self.schema = schema
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        self.shift_, self.scale_ = y.mean(), y.std() or 1.0
        features = self.schema.encode(X)
        self.filled_ = ~np.isnan(features).all(axis=0)
        self.trees_ = HistGradientBoostingRegressor(
            learning_rate=0.07,
            max_iter=150 if len(y) > 50 else 40,
            min_samples_leaf=int(np.clip(len(y) // 20, 2, 20)),
            # Every node scans every bin of every feature, however few its rows.
            max_bins=int(np.clip(_MOST_BINS // features.shape[1], 15, 255)),
            early_stopping=False,
            random_state=self.random_state,
        )
        # Single precision drops the rounding by which units differ, which would settle tied splits.
        z = ((y - self.shift_) / self.scale_).astype(np.float32)
        features = self._usable(features)
        if sample_weight is not None:
            # scikit-learn's weighted binning makes a pass for each bin, and can take longer than
            # the trees. It skips that for a column with no more values than bins.
            features = np.apply_along_axis(_snapped, 0, features, self.trees_.max_bins)
        self.trees_.fit(features, z, sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        features = self._usable(self.schema.encode(as_table(X)))
        return self.shift_ + self.scale_ * self.trees_.predict(features)

    def _usable(self, features: np.ndarray) -> np.ndarray:
        """The trees cannot bin a column that is blank throughout."""
        return features if self.filled_.all() else np.where(self.filled_, features, 0.0)


def _snapped(column: np.ndarray, count: int) -> np.ndarray:
    """Each value as the nearest of `count` quantiles, unless there are that few already.

    >>> _snapped(np.array([0.0, 1.0, np.nan, 8.0, 10.0]), 2)
    array([ 1.,  1., nan, 10., 10.])
    """
    ordered = np.sort(column[~np.isnan(column)])
    if np.count_nonzero(np.diff(ordered)) < count:
        return column
    points = np.unique(ordered[(2 * np.arange(count) + 1) * len(ordered) // (2 * count)])
    nearest = points[np.searchsorted((points[1:] + points[:-1]) / 2, column)]
    return np.where(np.isnan(column), np.nan, nearest)


def seeded(estimator: Any, seed: int) -> Any:
    """An unfitted copy in which every `random_state` that was None is `seed`."""
    copy = clone(estimator)
    unseeded = [
        name
        for name, value in copy.get_params().items()
        if name.split("__")[-1] == "random_state" and value is None
    ]
    return copy.set_params(**dict.fromkeys(unseeded, seed))


@dataclass(frozen=True, eq=False)
class Task:
    """An unfitted `estimator` and what it is to learn: labels `y`, maybe with `weights`."""

    estimator: Any
    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None

    def fit(self, rows: np.ndarray) -> Any:
        """A copy fitted to some rows.

        A heavy row is repeated, and its weight shared among the copies. Weights alone cannot give
        a few rare labels a leaf of their own, since trees count rows, and some learners take none.
        """
        options = {}
        if self.weights is not None:
            weights = self.weights[rows]
            copies = np.clip(np.round(weights), 1, _MOST_COPIES).astype(int)
            # Round by round, so that the copies of a row are not neighbours.
            order = np.concatenate([np.flatnonzero(copies > k) for k in range(copies.max())])
            rows = rows[order]
            if keyword := _weight_keyword(self.estimator):
                options[keyword] = (weights / copies)[order]
        model = clone(self.estimator)
        model.fit(take(self.X, rows), self.y[rows], **options)
        return model


def mean_prediction(models: tuple[Any, ...], X: Any) -> np.ndarray:
    """The models' mean prediction [n], checked."""
    mean = np.mean([np.asarray(model.predict(X), dtype=float) for model in models], axis=0)
    name = type(models[0]).__name__
    if mean.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} predicts shape {mean.shape}, but one number a row is needed")
    if not np.isfinite(mean).all():
        raise ValueError(
            f"{name} predicted NaN or infinity for {np.sum(~np.isfinite(mean))} of {len(mean)} "
            "rows: check those rows' features, or wrap another estimator"
        )
    return mean.ravel()


def _weight_keyword(estimator: Any) -> str | None:
    if isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, last = estimator.steps[-1]
        inner = _weight_keyword(last)
        return inner and f"{name}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
