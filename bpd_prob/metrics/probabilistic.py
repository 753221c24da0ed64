"""Scores of a whole predictive distribution. `average=False` gives the score of each row, [n]."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.predictive import Predictive
from bpd_prob.metrics.point import as_rows, paired, per_row

# Gauss–Legendre levels crowd towards 0 and 1, where quantiles change fastest. With this many the
# CRPS of a normal predictive is within 1% for every row, and the errors cancel in the mean.
_LEVELS = 24
# Quantiles need be no more accurate than the rule is.
_TOLERANCE = 0.02


def nll(y: ArrayLike, dist: Predictive, *, average: bool = True) -> Any:
    """−log p(y), in nats, with the density averaged over posterior draws before the logarithm."""
    y = _labels(y, dist)
    return _reduce(-dist.log_prob(y), average)


def coverage(y: ArrayLike, dist: Predictive, *, level: float = 0.9, average: bool = True) -> Any:
    """The share of labels inside the central `level` interval, dimension by dimension."""
    y = _labels(y, dist)
    low, high = dist.interval(level)
    y, low = paired(y, low)
    return _reduce(per_row(((low <= y) & (y <= high)).astype(float)), average)


def crps(y: ArrayLike, dist: Predictive, *, average: bool = True) -> Any:
    """The continuous ranked probability score, in the label's units.

        CRPS = ∫ (F(t) − 1[t ≥ y])² dt = 2 ∫₀¹ (1[y < Q(u)] − u) (Q(u) − y) du

    The second form, on the quantiles Q, needs no grid over the labels, so it holds for any units
    and tails. Vector labels get the mean over their dimensions.
    """
    y = _labels(y, dist)
    nodes, weights = np.polynomial.legendre.leggauss(_LEVELS)
    levels = (nodes + 1) / 2
    quantiles = dist.quantile(levels, tolerance=_TOLERANCE)
    y, _ = paired(y, quantiles[0])
    excess = np.moveaxis(quantiles - y, 0, -1)
    return _reduce(per_row((((excess > 0) - levels) * excess) @ weights), average)


def _labels(y: ArrayLike, dist: Predictive) -> np.ndarray:
    if not isinstance(dist, Predictive):
        raise TypeError(
            f"this metric scores a Predictive, not a {type(dist).__name__}: "
            "call it as metric(y, model.predict_dist(X))"
        )
    labels = as_rows(y, "y")
    if len(labels) != len(dist):
        raise ValueError(f"y has {len(labels)} rows but dist has {len(dist)}: give one for each")
    # A RangeIndex only counts rows, and the predictions for an array have nothing else.
    indexes = (y.index, dist.index) if isinstance(y, pd.Series | pd.DataFrame) else ()
    named = [index for index in indexes if not isinstance(index, pd.RangeIndex)]
    if len(named) == 2 and not named[0].equals(named[1]):
        raise ValueError(
            "y and dist have different indexes: align them with y.loc[dist.index], "
            "or pass y.to_numpy() to pair them by position"
        )
    return labels


def _reduce(scores: np.ndarray, average: bool) -> Any:
    return float(scores.mean()) if average else scores
