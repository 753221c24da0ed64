"""Bounded statistics of a row or a bag, whose means show whether its columns have moved."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bpd_prob.data import Bags, Chunk, Schema
from bpd_prob.data.schema import POOLED
from bpd_prob.estimators.pilot import plain_schema
from bpd_prob.estimators.training_range import BagRange, TableRange

Inputs = Any
"""Whatever an estimator's `inputs` gives. For a user's own learner that can be anything."""

FEWEST = 10
"""No summary is of fewer examples than this, so none gives an example away."""

_MOST_FEATURES = 1024
_SAMPLES = 2000
_BAG_SIZE = "(bag size)"


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """For each of a schema's encoded `features`: where it lies, how far out, and if it is blank.

    With z = (x − centre) / scale and u = z / √(1 + z²), they are u / 2, u² and an indicator. Each
    has a range of one, so that its mean is nearly normal however heavy the feature's tails are.
    """

    schema: Schema
    features: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, schema: Schema, frame: pd.DataFrame) -> Self:
        # The pooled levels are left out, because new rows hold unseen levels in their place.
        features = np.flatnonzero([not name.endswith(f"={POOLED}") for name in schema.names])
        features = features[_evenly(len(features))]
        x = schema.encode(frame)[:, features].clip(-1e100, 1e100)
        x = np.where(np.isnan(x).all(axis=0), 0.0, x)
        # Clipping keeps outliers from setting the scale, unless they are all that varies.
        low, high = np.nanquantile(x, [0.02, 0.98], axis=0)
        x = np.where(low < high, x.clip(low, high), x)
        centre, scale = np.nanmean(x, axis=0), 2 * np.nanstd(x, axis=0)
        return cls(schema, features, centre, np.where(scale > 0, scale, 1.0))

    @property
    def names(self) -> list[str]:
        """The column that each statistic comes from."""
        names = [f"x{name}" if isinstance(name, int) else str(name) for name in self.schema.columns]
        return [names[i] for i in self.schema.sources[self.features]] * 3

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        """[rows, 3 × features]. A blank is NaN if its column had none in training."""
        x = self.schema.encode(frame)[:, self.features]
        z = ((x.clip(-1e100, 1e100) - self.centre) / self.scale).clip(-1e9, 1e9).astype(np.float32)
        complete = set(self.schema.complete)
        had_blanks = np.array([name not in complete for name in self.schema.columns], dtype=bool)
        blank = np.isnan(z) & had_blanks[self.schema.sources[self.features]]
        u = np.where(blank, 0, z / np.sqrt(1 + z * z))
        return np.hstack([u / 2, u * u * ~self.schema.is_indicator[self.features], blank])


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """The statistics of a table's `columns`, or of a bag's covariates and its `samples`.

    A bag has the mean of its samples' statistics, whose expectation does not depend on its size.
    The size is a covariate if `reads_size`. An array that the model has no schema for is read at
    the `positions` of its flattened rows.
    """

    columns: ColumnStatistics | None
    samples: ColumnStatistics | None = None
    reads_size: bool = False
    positions: np.ndarray | None = None

    @classmethod
    def fit(cls, X: Inputs, known: BagRange | TableRange | None) -> Self:
        """Raises ValueError or TypeError for inputs without columns, such as texts."""
        if isinstance(known, TableRange):
            return cls(ColumnStatistics.fit(known.schema, pd.DataFrame(X)))
        if isinstance(known, BagRange):
            reads_size = known.size_model is not None
            samples = ColumnStatistics.fit(known.schema, X.subsample(_SAMPLES, 0).frame)
            return cls(_own_columns(_covariates(X, reads_size)), samples, reads_size)
        positions = None
        if sparse.issparse(X):
            filled = np.ravel((X != 0).sum(axis=0))
            positions = np.sort(np.argsort(-filled, kind="stable")[:_MOST_FEATURES])
        elif not isinstance(X, pd.DataFrame | pd.Series):
            positions = _evenly(np.size(X[0]))
        return cls(_own_columns(_table(X, positions)), positions=positions)

    @property
    def names(self) -> list[str]:
        """The column that each statistic comes from."""
        return [name for part in (self.samples, self.columns) if part for name in part.names]

    def __call__(self, X: Inputs) -> np.ndarray:
        """[examples, statistics], with NaN where a statistic is not known."""
        if self.samples is None:
            table = _table(X, self.positions)
            return self.columns(table) if self.columns else np.empty((len(table), 0))
        totals, weights = np.hsplit(X.reduce(partial(_sums, self.samples)), 2)
        means = totals / np.where(weights > 0, weights, np.nan)
        if self.columns is None:
            return means
        return np.hstack([means, self.columns(_covariates(X, self.reads_size))])


def _own_columns(table: pd.DataFrame) -> ColumnStatistics | None:
    schema = plain_schema(table, FEWEST)
    return None if schema is None else ColumnStatistics.fit(schema, table)


def _table(X: Inputs, positions: np.ndarray | None) -> pd.DataFrame:
    if positions is None:
        return pd.DataFrame(X.toarray() if sparse.issparse(X) else X)
    if sparse.issparse(X):
        values = X.tocsr()[:, positions].toarray()
    else:
        values = np.array([np.ravel(row)[positions] for row in X], dtype=float)
    return pd.DataFrame(values.astype(float), columns=[f"x{i}" for i in positions])


def _covariates(bags: Bags, with_size: bool) -> pd.DataFrame:
    table = bags.covariates.rename(columns=str)
    return table.assign(**{_BAG_SIZE: np.log(bags.sizes)}) if with_size else table


def _sums(statistics: ColumnStatistics, chunk: Chunk) -> np.ndarray:
    """Each bag's sums of the statistics, and then the weights of the samples in those sums."""
    values = statistics(chunk.frame)
    unknown = np.isnan(values)
    if unknown.any():
        return np.hstack([chunk.sum(np.where(unknown, 0, values)), chunk.sum(~unknown)])
    weight = chunk.sum(np.ones((len(values), 1)))
    return np.hstack([chunk.sum(values), np.repeat(weight, values.shape[1], axis=1)])


def _evenly(n: int) -> np.ndarray:
    return np.linspace(0, n - 1, min(n, _MOST_FEATURES)).round().astype(int)
