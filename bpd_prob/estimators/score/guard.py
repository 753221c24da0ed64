"""The guard against harm: how much of the balanced correction to apply.

With m(s) the balanced predictive's median at score s, and e(s) the learners' own estimate, the
guard moves the score to the s′ at which

    m(s′) = e(s) + strength · (m(s) − e(s))

At strength 1 nothing moves, and at 0 the median is the uncorrected estimate. A weaker correction
leaves rare labels outside their intervals, so the evidence is widened, with the median held, until
they cover again. The predictive stays one of the score model's own, with its bounds and skew.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.likelihoods.score import ScoreLikelihood
from bpd_prob.estimators.score.choice import expected_best
from bpd_prob.estimators.score.stage import Stage

Rows = dict[str, np.ndarray]

_STRENGTHS = np.linspace(0, 1, 6)
_WIDENINGS = (1.0, 1.05, 1.1, 1.15, 1.2)
# Of 90% intervals. It is a little less, so that noise in the held-out coverage widens little.
_LEAST_COVERAGE = 0.87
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
    """`moves` holds s′ − s, or is None where no score moves."""

    strength: float = 1.0
    widening: float = 1.0
    moves: Curves | None = None

    def __call__(self, rows: Rows) -> Rows:
        return rows if self.moves is None else rows | {"score": rows["score"] + self.moves(rows)}

    def widen(self, likelihood: ScoreLikelihood) -> ScoreLikelihood:
        return replace(likelihood, scale=self.widening * likelihood.scale)


def fit_guard(
    balanced: Callable[[Rows], ScoreLikelihood],
    stage: Stage,
    rows: Rows,
    weights: np.ndarray,
    flat: np.ndarray,
) -> Guard:
    """The strength with the least held-out error under `weights`, and then the least widening
    that makes intervals cover under `flat`, the weights that leave out no label."""
    grid, y = Curves.grid(rows), rows["y"]
    ends = stage.labels.standardise(np.array([stage.labels.low, stage.labels.high]))
    # Beyond the labels the estimates run on and the medians cannot follow.
    estimates, bayes = np.clip(stage.estimate(grid.scores), *ends), balanced(grid.rows)
    corrected = _quantile(bayes, grid, 0.5)

    def anchored(guard: Guard, likelihood: ScoreLikelihood, median: Curves) -> Guard:
        if guard.strength == guard.widening == 1:
            return guard
        wanted = estimates + guard.strength * (corrected.values - estimates)
        moved = [np.interp(w, m, grid.scores) for w, m in zip(wanted, median.values, strict=True)]
        moves = np.clip(moved, *_limits(likelihood, grid, ends)) - grid.scores
        return replace(guard, moves=grid.holding(moves))

    tried = [anchored(Guard(strength), bayes, corrected)(rows) for strength in _STRENGTHS]
    errors = np.array([np.abs(y - corrected(each)) for each in tried])
    strength = expected_best(_STRENGTHS, errors, weights)
    for widening in _WIDENINGS:
        guard = Guard(strength, widening)
        likelihood = guard.widen(bayes)
        lower, median, upper = (_quantile(likelihood, grid, q) for q in (0.05, 0.5, 0.95))
        guard = anchored(guard, likelihood, median)
        moved = guard(rows)
        if flat @ ((lower(moved) <= y) & (y <= upper(moved))) >= _LEAST_COVERAGE:
            break
    return guard


def _quantile(likelihood: ScoreLikelihood, grid: Curves, q: float) -> Curves:
    return grid.holding(likelihood.quantile(np.full(grid.values.size, q)))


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
