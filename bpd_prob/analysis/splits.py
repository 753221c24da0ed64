"""Labelled examples, and their division into folds."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from bpd_prob.data import Bags, align_labels, counted, table_labels
from bpd_prob.estimators.base import BayesianRegressor

Fold = tuple[np.ndarray, np.ndarray]
"""The positions of the training examples, and of the held-out ones."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Inputs, with their ids, labels and `groups` in one order. `names` are the labels'."""

    X: Any
    y: np.ndarray
    index: pd.Index
    groups: np.ndarray | None
    names: tuple[str, ...]

    @classmethod
    def of(cls, model: BayesianRegressor, X: Any, y: Any, groups: Any = None) -> Self:
        """Check and align the data as `model` would."""
        X, index = require_estimator(model)._accept(X)
        if isinstance(X, Bags):
            labels = align_labels(y, X)
        else:
            labels = table_labels(
                y, X if isinstance(X, pd.DataFrame) else pd.DataFrame(index=index)
            )
        names = tuple(map(str, y.columns)) if isinstance(y, pd.DataFrame) else ()
        return cls(X, labels, index, None if groups is None else _codes(groups, index), names)

    @property
    def noun(self) -> str:
        return "bag" if isinstance(self.X, Bags) else "row"

    def inputs(self, at: np.ndarray) -> Any:
        return self.X[at] if isinstance(self.X, Bags) else _safe_indexing(self.X, at)

    def fit(self, model: BayesianRegressor, at: np.ndarray | None = None) -> BayesianRegressor:
        """A copy of the model fitted to the examples `at`, or to all of them."""
        X, rows = (self.X, slice(None)) if at is None else (self.inputs(at), at)
        if self.groups is not None and has_fit_parameter(model, "groups"):
            return clone(model).fit(X, self.y[rows], groups=self.groups[rows])
        return clone(model).fit(X, self.y[rows])

    def folds(self, cv: Any, seed: int) -> tuple[list[Fold], str]:
        """The folds of a number, a splitter or a list of splits, and a name for them."""
        n, groups = len(self.y), self.groups
        if isinstance(cv, Integral):
            units, noun = (n, self.noun) if groups is None else (groups.max() + 1, "group")
            if not 2 <= int(cv) <= units:
                raise ValueError(f"cv={cv} folds cannot be made of {counted(units, noun)}")
            splitter = (KFold if groups is None else GroupKFold)(
                cv, shuffle=True, random_state=seed
            )
            name = f"{cv}-fold cross-validation over {counted(units, noun)}, shuffled (seed {seed})"
        else:
            splitter = check_cv(cv)
            name = " ".join(repr(cv).split()) if splitter is cv else "the given splits"
        everything = np.arange(n)
        pairs = splitter.split(everything[:, None], self.y, groups)
        folds = [(everything[train], everything[test]) for train, test in pairs]
        times = np.bincount(np.concatenate([test for _, test in folds]), minlength=n)
        if times.max() > 1:
            raise ValueError(
                f"cv holds some {self.noun}s out more than once, so they have no one prediction: "
                "use a splitter whose test sets do not overlap, such as KFold"
            )
        return folds, name if times.all() else f"{name}, holding out {times.sum():,} of {n:,}"


def require_estimator(model: Any) -> BayesianRegressor:
    if not isinstance(model, BayesianRegressor):
        raise TypeError(
            f"expected an estimator of bpd-prob, such as BagRegressor(), but got {model!r}; "
            "wrap a scikit-learn regressor in DebiasedRegressor"
        )
    return model


def seeded(model: Any, seed: int) -> BayesianRegressor:
    """An unfitted copy, which takes `seed` if it has no random_state of its own."""
    model = clone(require_estimator(model))
    return model.set_params(random_state=seed) if model.random_state is None else model


def _codes(groups: Any, index: pd.Index) -> np.ndarray:
    """A number for each group. A Series that is indexed by the ids is matched by id."""
    named = isinstance(groups, pd.Series) and not isinstance(groups.index, pd.RangeIndex)
    if named and groups.index.is_unique and index.isin(groups.index).all():
        groups = groups.loc[index]
    if np.shape(groups) != (len(index),):
        raise ValueError(f"groups has shape {np.shape(groups)}, but needs {len(index)} entries")
    return pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]
