"""The first stage: the wrapped learners, which turn a row into a score and a doubt."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_prob.estimators.score.choice import choose_blend, judging_weights, rising_line
from bpd_prob.estimators.score.cross_fitting import Folds, agreement
from bpd_prob.estimators.score.evidence import has_signal
from bpd_prob.estimators.score.learners import Task, mean_prediction, take
from bpd_prob.reweighting import label_weights

DOUBTS = np.linspace(-2.0, 2.0, 9)
"""The values that a doubt can take. With few of them, predictions are a few curves in the score."""

# Weights that keep this share of the effective sample size are too even to be worth a second fit.
_EVEN = 0.9
_DOUBT_ROWS = 100, 8000


@dataclass(frozen=True, eq=False)
class Doubt:
    """Models of the square root of a residual's size, and the mean and sd of their output."""

    models: tuple[Any, ...]
    centre: float
    spread: float

    def levels(self, sizes: np.ndarray) -> np.ndarray:
        """The nearest of `DOUBTS` to each standardised output."""
        return DOUBTS[np.digitize((sizes - self.centre) / self.spread, DOUBTS[1:] - 0.25)]


@dataclass(frozen=True, eq=False)
class Stage:
    """A row's estimate is `plain`'s prediction, moved by `blend` toward the reweighted learner's.

    That is the mean over the `reweighted` committees of each one's mean. A row's score is
    intercept + slope · estimate, the best linear guess at the standardised label.
    `r_squared` is the score's, out of sample. Without signal the slope is zero.
    """

    labels: LabelSummary
    plain: Any
    reweighted: tuple[tuple[Any, ...], ...] = ()
    blend: float = 0.0
    intercept: float = 0.0
    slope: float = 0.0
    r_squared: float = 0.0
    doubt: Doubt | None = None

    def rows(self, X: Any) -> dict[str, np.ndarray]:
        """`score` and `doubt` [n] of new inputs."""
        estimate = mean_prediction((self.plain,), X)
        if self.reweighted:
            other = np.mean([mean_prediction(models, X) for models in self.reweighted], axis=0)
            estimate += self.blend * (other - estimate)
        score = self.intercept + self.slope * self.labels.standardise(estimate)
        if self.doubt is None:
            return {"score": score, "doubt": np.zeros(len(score))}
        return {"score": score, "doubt": self.doubt.levels(mean_prediction(self.doubt.models, X))}

    def estimate(self, score: np.ndarray) -> np.ndarray:
        """The standardised estimates that scores came from."""
        return (score - self.intercept) / self.slope


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The rows at positions `at`, out of sample: the program's `rows`, the standardised estimates
    of the `learners` by name, and the `positions` on which labels are balanced."""

    at: np.ndarray
    rows: dict[str, np.ndarray]
    learners: dict[str, np.ndarray]
    positions: np.ndarray


def frozen_stage(
    model: Any, X: Any, y: np.ndarray, at: np.ndarray, labels: LabelSummary, positions: np.ndarray
) -> tuple[Stage, HeldOut]:
    """For a model that was fitted to other rows. `positions` is y or log y, clipped."""
    z, plain = labels.standardise(labels.clip(y))[at], mean_prediction((model,), X)[at]
    plain = _tamed(plain, labels)
    stage = _calibrated(Stage(labels, model), z, plain)
    rows = {"y": z, "score": stage.intercept + stage.slope * plain, "doubt": np.zeros(len(z))}
    return stage, HeldOut(at, rows, {"wrapped learner": plain}, positions[at])


def cross_fitted_stage(
    estimator: Any, X: Any, y: np.ndarray, folds: Folds, labels: LabelSummary, positions: np.ndarray
) -> tuple[Stage, HeldOut]:
    """Fit the estimator as it is, to reweighted labels, and to the size of its own errors."""
    at, task = folds.scored, Task(estimator, X, labels.clip(y))
    z, estimate = labels.standardise(task.y)[at], _tamed(folds.cross_fit(task)[0], labels)
    stage, learners = Stage(labels, task.fit(folds.order)), {"wrapped learner": estimate}
    # An isolated label may be a typo, and must not be given the weight of a rare one.
    weights = np.where(task.y == y, label_weights(positions), 1.0)
    if weights.mean() ** 2 < _EVEN * np.mean(weights**2):
        task = replace(task, weights=weights.astype(np.float32).astype(float))
        other, models = folds.cross_fit(task)
        learners["reweighted learner"] = other = _tamed(other, labels)
        if blend := choose_blend(z, estimate, other, judging_weights(positions[at])):
            # A reweighted fit leans on few rows. The folds steady it, but each lacks some of them.
            whole = (task.fit(folds.order),)
            committees = (whole, models) if folds.interchangeable else (whole,)
            stage = replace(stage, reweighted=committees, blend=blend)
            estimate = estimate + blend * (other - estimate)
    stage = _calibrated(stage, z, estimate)
    score, doubts = stage.intercept + stage.slope * estimate, np.zeros(len(z))
    if not stage.slope:
        stage = replace(stage, reweighted=(), blend=0.0)
    elif len(z) >= _DOUBT_ROWS[0]:
        doubt, doubts = _fit_doubt(Task(estimator, take(X, at), np.sqrt(np.abs(z - score) + 1e-9)))
        stage = replace(stage, doubt=doubt)
    return stage, HeldOut(at, {"y": z, "score": score, "doubt": doubts}, learners, positions[at])


def _tamed(estimate: np.ndarray, labels: LabelSummary) -> np.ndarray:
    """Standardised, and near the label range: one wild extrapolation must not set the slope."""
    span = labels.high - labels.low
    return labels.standardise(np.clip(estimate, labels.low - 2 * span, labels.high + 2 * span))


def _calibrated(stage: Stage, z: np.ndarray, estimate: np.ndarray) -> Stage:
    r_squared = agreement(z, estimate)
    if not has_signal(r_squared, len(z)):
        return replace(stage, r_squared=r_squared)
    intercept, slope = rising_line(z, estimate)
    return replace(stage, intercept=intercept, slope=slope, r_squared=r_squared)


def _fit_doubt(task: Task) -> tuple[Doubt | None, np.ndarray]:
    """Cross-fitted on halves, which follow the folds, so that groups and periods stay together."""
    rows = np.arange(len(task.y))
    first, second = np.array_split(rows, 2)
    step = -(-len(rows) // _DOUBT_ROWS[1])
    sizes, models = Folds([(second[::step], first), (first[::step], second)], rows).cross_fit(task)
    if not has_signal(agreement(task.y, sizes), len(rows)):
        return None, np.zeros(len(rows))
    doubt = Doubt(models, sizes.mean(), sizes.std())
    return doubt, doubt.levels(sizes)
