"""Where the training inputs lay, so that predictions far from all of them can be flagged."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_prob.data import Bags, Chunk, Schema, is_numeric

# The share of inputs from the training distribution that may be flagged.
_FALSE_ALARMS = 0.002
# Just outside is not far: a limit lies at least this many times as far out as the data reach.
_MARGIN = 1.5
_MOST_ROWS, _MOST_JOINT_COLUMNS, _RIDGE = 4000, 64, 1e-3
_BLOCK_ROWS = 2**14


@dataclass(frozen=True, eq=False)
class FeatureRange:
    """How far each column reaches `below` and `above` its `centre`, and all of them jointly.

    The joint reach is a `radius` after `whitening`, which catches an unusual combination of usual
    values. It is left out where there are too few rows or too many columns to learn it.

    >>> features = FeatureRange.fit(np.random.default_rng(0).normal(size=(500, 1)))
    >>> features.outside(np.array([[3.0], [np.nan], [20.0]])).tolist()
    [False, False, True]
    """

    centre: np.ndarray
    below: np.ndarray
    above: np.ndarray
    whitening: np.ndarray | None = None
    radius: float = np.inf

    @classmethod
    def fit(cls, points: np.ndarray) -> Self:
        """From points [n, p], with NaN for blanks."""
        n, p = points.shape
        ordered = np.sort(points, axis=0)
        centre = np.nan_to_num(ordered[np.sum(~np.isnan(points), axis=0) // 2, np.arange(p)])
        offsets, share = _offsets(points, centre), _FALSE_ALARMS / (2 * p + 1)
        # Differences in the last few digits are rounding.
        below, above = (_reach(side * offsets, share) + 1e-9 * np.abs(centre) for side in (-1, 1))
        if not 1 < p <= min(_MOST_JOINT_COLUMNS, n // 10):
            return cls(centre, below, above)
        scaled = _scaled(offsets, below, above)
        # Distances are measured on the half that did not shape them, whatever the rows' order.
        scaled = scaled[np.argsort(scaled @ np.cos(np.arange(p)))]
        moments = scaled[::2].T @ scaled[::2] / len(scaled[::2])
        spread = np.mean(scaled**2, axis=0)
        lower = np.linalg.cholesky(moments + np.diag(_RIDGE * spread + 1e-12))
        whitening = (np.linalg.inv(lower) * (spread > 0)).T
        distances = np.linalg.norm(scaled[1::2] @ whitening, axis=1, keepdims=True)
        return cls(centre, below, above, whitening, float(_reach(distances, _FALSE_ALARMS / 2)[0]))

    def outside(self, points: np.ndarray, trust: np.ndarray | float = 1.0) -> np.ndarray:
        """bool [n]. Each point's offset from the centre is first multiplied by `trust` [n, 1]."""
        offsets = trust * _offsets(points, self.centre)
        beyond = np.any((offsets > self.above) | (-offsets > self.below), axis=1)
        if self.whitening is None:
            return beyond
        whitened = _scaled(offsets, self.below, self.above) @ self.whitening
        return beyond | (np.linalg.norm(whitened, axis=1) > self.radius)


@dataclass(frozen=True, eq=False)
class TableRange:
    """The range of a table's encoded rows."""

    schema: Schema
    features: FeatureRange

    @classmethod
    def fit(cls, schema: Schema, table: pd.DataFrame) -> Self:
        return cls(schema, FeatureRange.fit(schema.encode(table.iloc[_some(len(table))])))

    @classmethod
    def of_numbers(cls, X: Any) -> Self | None:
        """Only a user's own learner knows what its input means, unless it is a table of numbers."""
        if not isinstance(X, pd.DataFrame | np.ndarray) or X.ndim != 2 or not X.size:
            return None
        table = pd.DataFrame(X, copy=False)
        if not (table.columns.is_unique and all(map(is_numeric, table.dtypes))):
            return None
        table = table.astype(float)
        return None if np.isinf(table.to_numpy()).any() else cls.fit(Schema.fit(table), table)

    def far(self, X: Any) -> np.ndarray:
        table = pd.DataFrame(X, copy=False)
        starts = range(0, len(table), _BLOCK_ROWS)
        blocks = (self.schema.encode(table.iloc[at : at + _BLOCK_ROWS]) for at in starts)
        return np.concatenate([self.features.outside(block) for block in blocks])


@dataclass(frozen=True, eq=False)
class BagRange:
    """The range of the bags' feature means and standard deviations, and of their covariates.

    A bag smaller than the usual `small_size` is noisier, by 1/√N, and is forgiven that much.
    """

    schema: Schema
    features: FeatureRange
    small_size: float
    covariates: TableRange | None

    @classmethod
    def fit(cls, bags: Bags) -> Self:
        schema, table = bags.schema(), bags.covariates
        return cls(
            schema,
            FeatureRange.fit(_moments(schema, bags)[_some(len(bags))]),
            float(np.quantile(bags.effective_sizes, 0.1)),
            TableRange.fit(Schema.fit(table), table) if table.shape[1] else None,
        )

    def far(self, bags: Bags) -> np.ndarray:
        trust = np.sqrt(np.minimum(bags.effective_sizes / self.small_size, 1.0))
        far = self.features.outside(_moments(self.schema, bags), trust[:, None])
        return far | self.covariates.far(bags.covariates) if self.covariates else far


def _some(n: int) -> np.ndarray | slice:
    return slice(None) if n <= _MOST_ROWS else np.random.default_rng(0).choice(n, _MOST_ROWS, False)


def _offsets(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(points), 0.0, points - centre)


def _scaled(offsets: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """In units of the range's width. Clipping keeps one typo from shaping the joint limit."""
    span = below + above
    return np.clip(offsets, -below, above) / np.where(span > 0, span, 1.0)


def _reach(offsets: np.ndarray, share: float) -> np.ndarray:
    """The offset [p] that only `share` of the rows [n, p] would exceed, and at least a margin.

    Weissman's estimate continues the tail from the k-th largest offset as a power law, so heavy
    tails get distant limits. Its exponent comes from a median, which a typo does not move.
    """
    n, columns = len(offsets), np.arange(offsets.shape[1])
    top = np.maximum(np.sort(offsets, axis=0)[::-1][: int(np.sqrt(n)) + 2], 0.0)
    count = np.sum(top > 0, axis=0)
    k = np.maximum(count - 1, 0)
    base = top[k, columns]
    ratio = np.divide(top[k // 2, columns], base, out=np.ones(len(base)), where=base > 0)
    exponent = np.minimum(np.log2(ratio), 2.0)
    # Among many offsets the very largest may be a typo, and does not set the margin.
    largest = top[np.where(count > 10, 1, 0), columns]
    return np.maximum(base * ((k + 1) / (n * share)) ** exponent, _MARGIN * largest)


def _moments(schema: Schema, bags: Bags) -> np.ndarray:
    """Each encoded feature's mean and then its standard deviation, [bags, 2p], blanks aside."""
    weight, total, squares = np.split(bags.reduce(partial(_power_sums, schema)), 3, axis=1)
    weight = np.where(weight > 0, weight, np.nan)
    mean = total / weight
    # The floor keeps the root of a rounding error from looking like a spread.
    return np.hstack([mean, np.sqrt(np.maximum(squares / weight - mean**2, 1e-13 * mean**2))])


def _power_sums(schema: Schema, chunk: Chunk) -> np.ndarray:
    x = schema.encode(chunk.frame)
    blank = np.isnan(x)
    if blank.any():
        x, weight = np.where(blank, 0.0, x), chunk.sum(~blank)
    else:
        weight = np.repeat(chunk.sum(np.ones((len(x), 1))), x.shape[1], axis=1)
    return np.hstack([weight, chunk.sum(x), chunk.sum(x * x)])
