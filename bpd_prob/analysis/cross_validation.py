"""Refitting a model in folds that keep dependent examples together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from bpd_prob.analysis.holdout import HeldOut
from bpd_prob.data import counted
from bpd_prob.data.folds import Fold, count_units, make_folds
from bpd_prob.estimators.base import BayesianRegressor, as_seed, require_estimator
from bpd_prob.estimators.examples import Examples


@dataclass(frozen=True, eq=False)
class Splits:
    """The `folds` of a cross-validation, a `name` for them, and the `groups` of dependent rows."""

    folds: list[Fold]
    name: str
    groups: np.ndarray | None

    @classmethod
    def of(cls, examples: Examples, cv: Any, seed: int) -> Self:
        """From a number, a splitter or a list of splits. The last two are taken as they are."""
        n, noun, stated = len(examples.y), examples.noun, examples.groups
        dependent = examples.dependent()
        groups = dependent.groups
        if isinstance(cv, Integral):
            # In their own order, the training examples show each fit what dependence they have.
            folds = [(np.sort(train), test) for train, test in dependent.folds(int(cv), seed)]
            units = counted(count_units(n, groups), noun if groups is None else "group")
            found = f" of repeated {noun}s" * (groups is not stated)
            name = f"{cv}-fold cross-validation over {units}{found}, shuffled (seed {seed})"
            if dependent.serial:
                name = f"{cv}-fold cross-validation over unbroken stretches of {counted(n, noun)}"
                name += ", since neighbours are dependent"
        else:
            folds = make_folds(cv, examples.X, examples.y, stated, seed)
            name = "the given splits" if np.iterable(cv) else " ".join(repr(cv).split())
            leaks = 0 if groups is None else _count_leaks(folds, groups)
            # Even unbroken folds part a few neighbours.
            if leaks > (n / 2 if dependent.serial else 0):
                what = "neighbours" if dependent.serial else "a copy or a group"
                name += f", flattered by {counted(leaks, noun)} with {what} in training"
        times = np.bincount(np.concatenate([test for _, test in folds]), minlength=n)
        if times.max() > 1:
            raise ValueError(
                f"cv holds some {noun}s out more than once, so they have no one prediction: "
                "use a splitter whose test sets do not overlap, such as KFold"
            )
        some = "" if times.all() else f", holding out {times.sum():,} of {n:,}"
        return cls(folds, name + some, groups)

    def held_out(self, examples: Examples, models: Sequence[BayesianRegressor]) -> HeldOut:
        """The predictions of one model for each fold."""
        tests = [test for _, test in self.folds]
        return HeldOut(replace(examples, groups=self.groups), models, tests, self.name)


def cross_predict(
    model: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    label_std: Any = None,
    random_state: Any = 0,
) -> HeldOut:
    """Refit a copy of the model in each fold, from the landmarks on, and predict what it left out.

    `cv` is a number of shuffled folds, a scikit-learn splitter or a list of (train, test) pairs.
    Examples with equal `groups` are held out together, and resampled together for error bars.
    Without `groups`, so are copies, the rows of one entity, and stretches of examples whose
    neighbours are dependent. Each fit is given its part of
    `groups`, `sample_weight` and `label_std`. `random_state` seeds the folds, and the model if it
    has no seed of its own.
    """
    examples = require_estimator(model).examples(X, y, groups, sample_weight, label_std)
    return cross_validate(model, examples, cv, as_seed(random_state))


def cross_validate(model: Any, examples: Examples, cv: Any, seed: int) -> HeldOut:
    """`cross_predict` for examples that are already checked."""
    splits, model = Splits.of(examples, cv, seed), seeded(model, seed)
    models = [fit_copy(model, examples.subset(train)) for train, _ in splits.folds]
    return splits.held_out(examples, models)


def fit_copy(model: Any, examples: Examples) -> BayesianRegressor:
    """A copy of the model, fitted to the examples."""
    return clone(model).fit(
        examples.X,
        examples.seen,
        sample_weight=examples.weights,
        groups=examples.groups,
        label_std=examples.label_std,
    )


def seeded(model: Any, seed: int) -> BayesianRegressor:
    """An unfitted copy, which takes `seed` if it has no random_state of its own."""
    model = clone(require_estimator(model))
    return model.set_params(random_state=seed) if model.random_state is None else model


def _count_leaks(folds: list[Fold], groups: np.ndarray) -> int:
    return sum(int(np.isin(groups[test], groups[train]).sum()) for train, test in folds)
