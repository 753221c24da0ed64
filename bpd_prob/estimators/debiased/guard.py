"""The guard against harm: how much of the balanced correction to apply.

With m(s) the balanced predictive's median at score s, and e(s) the learners' own estimate, the
guard moves the score to the s′ at which

    m(s′) = e(s) + strength · (m(s) − e(s))

At strength 1 nothing moves, and at 0 the median is the uncorrected estimate. Either way the
predictive is one of the score model's own, so it keeps its bounds, skew and width.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.likelihoods.score import ScoreLikelihood
from bpd_prob.estimators.debiased.choice import expected_best
from bpd_prob.estimators.debiased.stage import Stage

Rows = dict[str, np.ndarray]

_STRENGTHS = np.linspace(0, 1, 6)
_LEVEL = 0.9
# The coverage that a weaker correction has to keep, unless the full one has less itself.
_LEAST_COVERAGE = 0.88
# The mass that a move may push past the labels, and how far past counts, as a share of their range.
_SPILL, _RIM = 0.001, 0.02
_OUTER = np.geomspace(0.02, 3.0, 12)


@dataclass(frozen=True, eq=False)
class Curves:
    """`values` [levels, k] of a function at `scores` [k], for each of the doubts in `levels`."""

    levels: np.ndarray
    scores: np.ndarray
    values: np.ndarray

    @classmethod
    def grid(cls, rows: Rows) -> Self:
        """Zeros, on a grid that is fine where the rows' scores are and reaches well past them."""
        score, levels = rows["score"], np.unique(rows["doubt"])
        low, high = score.min(), score.max()
        span = max(high - low, 1.0)
        inner = np.r_[np.linspace(low, high, 64), np.quantile(score, np.linspace(0.02, 0.98, 32))]
        scores = np.unique(np.r_[low - span * _OUTER, inner, high + span * _OUTER])
        return cls(levels, scores, np.zeros((len(levels), len(scores))))

    @property
    def rows(self) -> Rows:
        doubt, score = np.meshgrid(self.levels, self.scores, indexing="ij")
        return {"score": score.ravel(), "doubt": doubt.ravel()}

    def holding(self, values: np.ndarray) -> Self:
        return replace(self, values=np.reshape(values, self.values.shape))

    def __call__(self, rows: Rows) -> np.ndarray:
        nearest = np.digitize(rows["doubt"], (self.levels[1:] + self.levels[:-1]) / 2)
        result = np.empty(len(nearest))
        for level, values in enumerate(self.values):
            at = nearest == level
            result[at] = np.interp(rows["score"][at], self.scores, values)
        return result


@dataclass(frozen=True, eq=False)
class Guard:
    """`moves` holds s′ − s, or is None where the whole correction applies."""

    strength: float = 1.0
    moves: Curves | None = None

    def __call__(self, rows: Rows) -> Rows:
        return rows if self.moves is None else rows | {"score": rows["score"] + self.moves(rows)}


def fit_guard(
    balanced: Callable[[Rows], ScoreLikelihood], stage: Stage, rows: Rows, weights: np.ndarray
) -> Guard:
    """The strength with the least balanced error on held-out `rows`, among the calibrated ones."""
    grid, y = Curves.grid(rows), rows["y"]
    likelihood, tail = balanced(grid.rows), (1 - _LEVEL) / 2
    lower, median, upper = (
        grid.holding(likelihood.quantile(np.full(grid.values.size, q)))
        for q in (tail, 0.5, 1 - tail)
    )
    ends = stage.labels.standardise(np.array([stage.labels.low, stage.labels.high]))
    # Beyond the labels the estimates run on and the medians cannot follow.
    estimates = np.clip(stage.estimate(grid.scores), *ends)
    limits = _limits(likelihood, grid, ends)

    def guard(strength: float) -> Guard:
        wanted = estimates + strength * (median.values - estimates)
        moved = [np.interp(w, m, grid.scores) for w, m in zip(wanted, median.values, strict=True)]
        moves = grid.holding(np.clip(moved, *limits) - grid.scores)
        return Guard(strength, moves) if strength < 1 else Guard()

    moved = [guard(strength)(rows) for strength in _STRENGTHS]
    errors = np.array([np.abs(y - median(each)) for each in moved])
    coverage = np.array([weights @ ((lower(each) <= y) & (y <= upper(each))) for each in moved])
    allowed = coverage >= min(_LEAST_COVERAGE, coverage[-1] - 0.01)
    return guard(expected_best(_STRENGTHS[allowed], errors[allowed], weights))


def _limits(
    likelihood: ScoreLikelihood, grid: Curves, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest s′ [levels, k].

    A median reaches the very end of the range only when the target's wide component has taken
    over, which would wreck the mean and the interval. So no score moves out that far.
    """
    low, high = ends + _RIM * np.ptp(ends) * np.array([-1, 1])
    inside = likelihood.cdf(np.full(grid.values.size, high)) - likelihood.cdf(
        np.full(grid.values.size, low)
    )
    spill = 1 - inside.reshape(grid.values.shape)
    safe = np.where(
        spill <= _SPILL + 2 * spill.min(axis=1, keepdims=True).clip(0), grid.scores, np.nan
    )
    least, greatest = np.nanmin(safe, axis=1, keepdims=True), np.nanmax(safe, axis=1, keepdims=True)
    return np.minimum(least, grid.scores), np.maximum(greatest, grid.scores)
