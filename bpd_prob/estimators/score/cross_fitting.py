"""Cross-fitting: which rows are held out when, and the out-of-sample scores that result."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from bpd_prob.data.folds import count_units, make_folds, shuffled
from bpd_prob.estimators.score.learners import Task, mean_prediction, take

FEWEST_ROWS = 5
_FOLDS = 5
# By default folds stop once they have scored this many rows, which is plenty for the second stage.
_ENOUGH_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Folds:
    """(train, test) `splits` in which no row is tested twice, and the `order` of a fit to all rows.

    `interchangeable` says that the splits are random and test every row, so that the mean of
    their models can stand in for a model of all rows.
    """

    splits: list[tuple[np.ndarray, np.ndarray]]
    order: np.ndarray
    interchangeable: bool = False

    @classmethod
    def make(cls, cv: Any, X: Any, y: np.ndarray, groups: Any, seed: int) -> Self:
        """For a `cv=` argument: None, a number of folds, a splitter or a list of splits."""
        if cv is not None and not isinstance(cv, Integral):
            return cls(_tested_once(make_folds(cv, X, y, groups, seed), len(y)), np.arange(len(y)))
        count = min(_FOLDS if cv is None else int(cv), count_units(len(y), groups))
        splits = make_folds(count, X, y, groups, seed)
        sizes = np.array([len(test) for _, test in splits])
        needed = count if cv else int(np.sum(np.cumsum(sizes) - sizes < _ENOUGH_ROWS))
        return cls(splits[:needed], shuffled(X, y, seed), needed == count)

    @property
    def scored(self) -> np.ndarray:
        """The rows that get an out-of-sample score, fold by fold."""
        return np.concatenate([test for _, test in self.splits])

    def cross_fit(self, task: Task) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The scores of the `scored` rows, and each fold's model.

        Holding out high labels lowers a model's intercept, which leaks them with the sign
        reversed. So the share of each fold's mean that the features leave unexplained is put back.
        """
        models = tuple(task.fit(train) for train, _ in self.splits)
        weights = np.ones(len(task.y)) if task.weights is None else task.weights
        overall, scores, drifts = np.average(task.y, weights=weights), [], []
        for model, (train, test) in zip(models, self.splits, strict=True):
            scores.append(mean_prediction((model,), take(task.X, test)))
            drift = np.average(task.y[train], weights=weights[train]) - overall
            drifts.append(np.full(len(test), drift))
        score = np.concatenate(scores)
        unexplained = 1 - agreement(task.y[self.scored], score)
        return score - unexplained * np.concatenate(drifts), models


def agreement(y: np.ndarray, score: np.ndarray) -> float:
    """R² of the best rising line through the scores: 0 if they fall, or vary only by rounding."""
    if np.ptp(y) == 0 or score.std() <= 1e-6 * y.std():
        return 0.0
    return float(max(np.corrcoef(y, score)[0, 1], 0.0) ** 2)


def _tested_once(splits: Any, n: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """A row keeps its first score only: a mean of several would understate one model's error."""
    seen, kept = np.zeros(n, dtype=bool), []
    for train, test in splits:
        if len(test := test[~seen[test]]):
            kept.append((train, test))
            seen[test] = True
    if seen.sum() < FEWEST_ROWS:
        raise ValueError(f"cv tests {seen.sum()} rows, but at least {FEWEST_ROWS} are needed")
    return kept
