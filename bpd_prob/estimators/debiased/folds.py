"""Cross-fitting: which rows are held out when, and the out-of-sample scores that result."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, check_cv

from bpd_prob.data import hash_rows, scramble
from bpd_prob.estimators.debiased.learners import Task, mean_prediction, take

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
        if groups is not None and len(groups) != len(y):
            raise ValueError(f"groups has {len(groups)} entries, but there are {len(y)} rows")
        if cv is not None and not isinstance(cv, Integral):
            return cls(_tested_once(check_cv(cv).split(X, y, groups), len(y)), np.arange(len(y)))
        if cv is not None and cv < 2:
            raise ValueError(f"cv is {cv}, but cross-fitting needs at least 2 folds")
        order, count = shuffled(X, y, seed), _FOLDS if cv is None else int(cv)
        if groups is None:
            count = min(count, len(y))
            fold = np.arange(len(y)) % count
        else:
            fold = _group_folds(groups, count, seed)[order]
        sizes = np.bincount(fold)
        needed = len(sizes) if cv else int(np.sum(np.cumsum(sizes) - sizes < _ENOUGH_ROWS))
        splits = [(order[fold != k], order[fold == k]) for k in range(needed)]
        return cls(splits, order, needed == len(sizes))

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


def shuffled(X: Any, y: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows. For tables it depends on their values, not their positions."""
    if isinstance(X, pd.DataFrame | pd.Series) or (isinstance(X, np.ndarray) and X.ndim <= 2):
        table = pd.DataFrame(X, copy=False)
        # Cells such as lists have no hash, but their text has.
        loose = [name for name, dtype in table.dtypes.items() if dtype == np.dtype(object)]
        keys = hash_rows(table.astype(dict.fromkeys(loose, "str")))
    else:
        keys = np.arange(len(y), dtype=np.uint64)
    keys = scramble(keys + np.uint64(seed % 2**64))
    order = np.lexsort((y, keys))
    # Equal rows are scattered too: in a run sorted by label, a prefix would not be a fair sample.
    repeat = np.arange(len(y)) - np.searchsorted(keys[order], keys[order])
    return order[np.argsort(scramble(keys[order] + repeat.astype(np.uint64)), kind="stable")]


def _group_folds(groups: Any, count: int, seed: int) -> np.ndarray:
    codes, distinct = pd.factorize(pd.Series(groups), sort=True, use_na_sentinel=False)
    if len(distinct) < 2:
        raise ValueError("groups holds one group, but cross-fitting needs at least 2")
    splitter = GroupKFold(min(count, len(distinct)), shuffle=True, random_state=seed)
    fold = np.empty(len(codes), dtype=int)
    for k, (_, test) in enumerate(splitter.split(codes, groups=codes)):
        fold[test] = k
    return fold


def _tested_once(splits: Any, n: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """A row keeps its first score only: a mean of several would understate one model's error."""
    rows, seen, kept = np.arange(n), np.zeros(n, dtype=bool), []
    for train, test in splits:
        train, test = rows[train], rows[test]
        if np.isin(test, train).any():
            raise ValueError("cv tests rows that it also trains on: pass disjoint splits")
        if len(test := test[~seen[test]]):
            kept.append((train, test))
            seen[test] = True
    if seen.sum() < FEWEST_ROWS:
        raise ValueError(f"cv tests {seen.sum()} rows, but at least {FEWEST_ROWS} are needed")
    return kept
