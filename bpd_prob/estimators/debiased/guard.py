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
    estimates = stage.estimate(grid.scores)

    def guard(strength: float) -> Guard:
        # Beyond the labels the estimates run on and the medians cannot follow.
        reachable = np.clip(estimates, y.min(), y.max())
        wanted = reachable + strength * (median.values - reachable)
        moved = [np.interp(w, m, grid.scores) for w, m in zip(wanted, median.values, strict=True)]
        return Guard(strength, grid.holding(moved - grid.scores)) if strength < 1 else Guard()

    moved = [guard(strength)(rows) for strength in _STRENGTHS]
    errors = np.array([np.abs(y - median(each)) for each in moved])
    coverage = np.array([weights @ ((lower(each) <= y) & (y <= upper(each))) for each in moved])
    allowed = coverage >= min(_LEAST_COVERAGE, coverage[-1] - 0.01)
    return guard(expected_best(_STRENGTHS[allowed], errors[allowed], weights))
