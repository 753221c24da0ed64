"""Dividing examples into folds, for cross-fitting and for cross-validation alike."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bpd_prob.data import Bags, counted, hash_rows, scramble

Fold = tuple[np.ndarray, np.ndarray]
"""The positions of the training examples, and of the held-out ones."""


def make_folds(cv: Any, X: Any, y: np.ndarray, groups: np.ndarray | None, seed: int) -> list[Fold]:
    """The folds of a `cv=` argument: a number of shuffled folds, a splitter or a list of splits.

    With a number, examples with equal `groups` are held out together.
    """
    from sklearn.model_selection import GroupKFold, check_cv

    if not isinstance(cv, Integral):
        rows = np.arange(len(y))
        pairs = check_cv(cv).split(rows[:, None] if isinstance(X, Bags) else X, y, groups)
        folds = [(rows[train], rows[test]) for train, test in pairs]
        if any(np.isin(test, train).any() for train, test in folds):
            raise ValueError("cv tests examples that it also trains on: pass disjoint splits")
        return folds
    count, units = int(cv), count_units(len(y), groups)
    if not 2 <= count <= units:
        noun = "example" if groups is None else "group"
        raise ValueError(f"cv={cv} folds cannot be made of {counted(units, noun)}: the least is 2")
    order, fold = shuffled(X, y, seed), np.arange(len(y)) % count
    if groups is not None:
        splitter = GroupKFold(count, shuffle=True, random_state=seed)
        for k, (_, test) in enumerate(splitter.split(groups, groups=groups)):
            fold[test] = k
        fold = fold[order]
    return [(order[fold != k], order[fold == k]) for k in range(count)]


def count_units(n: int, groups: np.ndarray | None) -> int:
    """How many of n examples can be held out apart from one another."""
    return n if groups is None else len(np.unique(groups))


def shuffled(X: Any, y: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the examples. For tables it depends on values, and not on positions."""
    table = as_frame(X)
    keys = np.arange(len(y), dtype=np.uint64) if table is None else hash_rows(table)
    keys = scramble(keys + np.uint64(seed % 2**64))
    order = np.lexsort((*np.atleast_2d(y.T), keys))
    # Equal rows are scattered too: in a run sorted by label, a prefix would not be a fair sample.
    repeat = np.arange(len(y)) - np.searchsorted(keys[order], keys[order])
    return order[np.argsort(scramble(keys[order] + repeat.astype(np.uint64)), kind="stable")]


def as_frame(X: Any) -> pd.DataFrame | None:
    """Inputs that are a table or a column, as a table whose cells can be hashed."""
    if sparse.issparse(X):
        # A few random projections tell its rows apart.
        X = X @ np.random.default_rng(0).normal(size=(X.shape[1], 4))
    texts = isinstance(X, list) and isinstance(X[0], str)
    if not (texts or (isinstance(X, pd.DataFrame | pd.Series | np.ndarray) and X.ndim <= 2)):
        return None
    table = pd.DataFrame(X, copy=False).reset_index(drop=True)
    # Cells such as lists have no hash, but their text has.
    loose = [name for name, dtype in table.dtypes.items() if dtype == np.dtype(object)]
    return table.astype(dict.fromkeys(loose, "str")) if loose else table


def group_codes(groups: np.ndarray | None) -> np.ndarray | None:
    """A number for each example's group."""
    if groups is None:
        return None
    return pd.factorize(pd.Series(groups), sort=True, use_na_sentinel=False)[0]


def take(X: Any, at: np.ndarray) -> Any:
    """The examples at some positions: of bags, a table, an array, a sparse matrix or a list."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[at]
    return [X[i] for i in at] if isinstance(X, list | tuple) else X[at.tolist()]
