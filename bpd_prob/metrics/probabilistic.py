"""Scores of a whole predictive distribution. `average=False` gives the score of each row, [n]."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.censoring import Censored, with_blanks
from bpd_models.predictive import Predictive
from bpd_prob.metrics.point import as_rows, paired, per_row

# Gauss–Legendre levels crowd towards 0 and 1, where quantiles change fastest. With this many the
# CRPS of a normal predictive is within 1% for every row, and the errors cancel in the mean.
_LEVELS = 24
# Quantiles need be no more accurate than the rule is.
_TOLERANCE = 0.02
# Labels on up to this many atoms are summed over. More would be slower, and no more accurate.
_MOST_ATOMS = 128


def nll(y: ArrayLike | Censored, dist: Predictive, *, average: bool = True) -> Any:
    """−log p(y) in nats, where p is the probability of an atom or of limits, or else a density."""
    seen = _seen(y, dist)
    return _reduce(-dist.log_prob(seen), average)


def coverage(
    y: ArrayLike | Censored,
    dist: Predictive,
    *,
    level: float = 0.9,
    randomised: bool = False,
    average: bool = True,
) -> Any:
    """The share of labels inside the central `level` interval, dimension by dimension.

    An interval that ends on an atom holds all of it, and so covers more than `level`. With
    `randomised`, a label at an atom counts by the chance that its PIT is in the central range, and
    calibrated predictions score `level` whatever the labels are. Censored labels always count so.
    """
    seen = _seen(y, dist)
    low, high = dist.interval(level)
    values = dist.in_order(seen).stand_ins() if isinstance(seen, Censored) else seen
    values, low = paired(values, low)
    inside = ((low <= values) & (values <= high)).astype(float)
    if randomised or isinstance(seen, Censored):
        below, top = dist.levels(seen)
        overlap = np.minimum(top, (1 + level) / 2) - np.maximum(below, (1 - level) / 2)
        inside = np.divide(np.maximum(overlap, 0.0), top - below, out=inside, where=top > below)
    return _reduce(per_row(inside), average)


def crps(y: ArrayLike, dist: Predictive, *, average: bool = True) -> Any:
    """The continuous ranked probability score, in the label's units.

        CRPS = ∫ (F(t) − 1[t ≥ y])² dt = 2 ∫₀¹ (1[y < Q(u)] − u) (Q(u) − y) du

    The second form, on the quantiles Q, needs no grid over the labels, so it holds for any units
    and tails. For labels with few possible values the first form is summed exactly, and for yes/no
    labels it is the Brier score. Vector labels get the mean over their dimensions.
    """
    y = _labels(y, dist)
    if (points := _possible_labels(dist)) is not None:
        below = dist.cdf_table(points[:-1]) if len(points) > 1 else np.empty((0, *y.shape))
        y, _ = paired(y, dist.mean())
        left, right = (ends.reshape(-1, *[1] * y.ndim) for ends in (points[:-1], points[1:]))
        split = np.clip(y, left, right)
        steps = below**2 * (split - left) + (1 - below) ** 2 * (right - split)
        outside = np.abs(y - np.clip(y, points[0], points[-1]))
        return _reduce(per_row(steps.sum(axis=0) + outside), average)
    nodes, weights = np.polynomial.legendre.leggauss(_LEVELS)
    levels = (nodes + 1) / 2
    quantiles = dist.quantile(levels, tolerance=_TOLERANCE)
    y, _ = paired(y, quantiles[0])
    excess = np.moveaxis(quantiles - y, 0, -1)
    return _reduce(per_row((((excess > 0) - levels) * excess) @ weights), average)


def _possible_labels(dist: Predictive) -> np.ndarray | None:
    """The sorted values that hold all but a millionth of every row's mass, if they are few."""
    if not all(atoms and atoms.is_discrete for atoms in dist.atoms):
        return None
    found = []
    low, high = dist.quantile([1e-6, 1 - 1e-6], tolerance=_TOLERANCE).reshape(2, len(dist), -1)
    for atoms, first, last in zip(dist.atoms, low.min(axis=0), high.max(axis=0), strict=True):
        assert atoms is not None
        if atoms.lattice is None:
            found.append(np.r_[first, last, atoms.points])
        elif (n_steps := round((last - first) / atoms.spacing)) < _MOST_ATOMS:
            found.append(atoms.restored(np.linspace(first, last, n_steps + 1)))
        else:
            return None
    return np.unique(np.concatenate(found))


def _seen(y: Any, dist: Predictive) -> Any:
    y = with_blanks(y)
    return y if isinstance(y, Censored) and isinstance(dist, Predictive) else _labels(y, dist)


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
