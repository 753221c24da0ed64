"""Finding examples that depend on their neighbours, as those in order of time or by site do."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pandas as pd

from bpd_models.ridge import Ridge
from bpd_models.score_design import hats
from bpd_prob.estimators.pilot import linear_features, smooth_features

# A correlation between neighbours counts if it is this large, and this many standard errors.
# Labels, features and residuals must all show one, so shuffled rows hardly ever pass.
_LEAST, _ERRORS = 0.1, 2.5
_NEAREST = 3
# A column that hardly changes between neighbours, such as the month, must not be all that counts.
_LEAST_STEP = 0.2
# A long table is judged by this many stretches of this many rows.
_STRETCHES, _LENGTH = 40, 100
# Labels that move one way in this share of their steps were sorted.
_SORTED = 0.9
_KNOTS, _ROWS_PER_KNOT, _FOLDS, _FEWEST_HELD = 16, 20, 8, 10


def serial_correlation(y: np.ndarray, features: Callable[[], pd.DataFrame | None]) -> float:
    """That of neighbours' held-out residuals, or 0 unless the order says something of its own.

    It does not if the examples were merely sorted, by a label or by a feature. Nor does it help a
    learner unless neighbours' features are alike too. Shuffled labels [n] or [n, D] are told at
    once, and then the `features` are never asked for.
    """
    n = len(y)
    at = np.arange(n)
    if n > _STRETCHES * _LENGTH:
        at = (np.linspace(0, n - _LENGTH, _STRETCHES).astype(int)[:, None] + at[:_LENGTH]).ravel()
    ranks = _ranks(y[at])
    steps = np.diff(ranks, axis=0)
    if not _clear(ranks, _LEAST / 2) or _is_sorted(steps, 0) or (table := features()) is None:
        return 0.0
    x = linear_features(table.iloc[at], len(at))[1]
    # A table of counts repeats its rows, and may sort the labels of equal features.
    is_tied = ~np.diff(x, axis=0).any(axis=1)
    if _is_sorted(steps[is_tied], _ERRORS):
        return 0.0
    differs = np.r_[True, ~is_tied | steps.any(axis=1)]
    x, ranks = x[differs], ranks[differs]
    count = int(np.clip(len(x) // _ROWS_PER_KNOT, 2, _KNOTS))
    given = np.column_stack([hat for each in ranks.T for hat in _hats(each, count)])
    if not _clear(x - given @ np.linalg.lstsq(given, x)[0], _LEAST):
        return 0.0
    # A feature that the rows are sorted by is fitted closely, or its misfit would look serial.
    moves = np.diff(x, axis=0)
    ordered = x[:, np.all(moves >= 0, axis=0) != np.all(moves <= 0, axis=0)]
    nearest = _nearest_rows(x * column_weights(x))
    x = np.column_stack([x, smooth_features(x), *(h for c in ordered.T for h in _hats(c, _KNOTS))])
    # Otherwise neighbours are held out together, or they would fit each other's errors.
    groups = None if ordered.size else np.arange(len(x)) // max(len(x) // _FOLDS, _FEWEST_HELD)
    residuals = [Ridge.fit(x, y).held_out_residuals(x, y, groups=groups)[0] for y in ranks.T]
    # Unless the rows with the nearest features share an error, no learner can recall it.
    shared = max(each @ each[nearest].mean(axis=1) / (each @ each + 1e-12) for each in residuals)
    return _clear(np.transpose(residuals), _LEAST) if shared > _LEAST else 0.0


def stretches(y: np.ndarray) -> np.ndarray:
    """A number [n] for each of about √n stretches of the labels [n] or [n, D].

    Each ends at the greatest step in a window, so that few sites are cut in two.
    """
    steps = np.abs(np.diff(_ranks(y), axis=0)).sum(axis=1)
    count = math.isqrt(len(y))
    windows = pairwise((2 * np.arange(count) + 1) * len(y) // (2 * count))
    ends = [low + np.argmax(steps[low:high]) for low, high in windows]
    return np.searchsorted(ends, np.arange(len(y)))


def column_weights(x: np.ndarray) -> np.ndarray:
    """For distances: a column [p] counts by what neighbours share of it, over how they differ."""
    steps = np.diff(x, axis=0)
    within = np.sum(steps**2, axis=0) / max(2 * len(steps), 1)
    shared = np.maximum(1 - within / (x.var(axis=0) + 1e-12), 1e-3)
    return np.sqrt(shared / (within + _LEAST_STEP**2))


def _ranks(y: np.ndarray) -> np.ndarray:
    return pd.DataFrame(y).rank(pct=True).to_numpy()


def _nearest_rows(x: np.ndarray) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=_NEAREST).fit(x).kneighbors(return_distance=False)


def _hats(column: np.ndarray, count: int) -> list[np.ndarray]:
    return hats(column, np.quantile(column, np.linspace(0, 1, count)))


def _is_sorted(steps: np.ndarray, errors: float) -> bool:
    """Whether the steps [n, k] in a column nearly all go one way, by so many standard `errors`."""
    net, count = np.abs(np.sign(steps).sum(axis=0)), np.count_nonzero(steps, axis=0)
    return bool(np.any(net > np.maximum((2 * _SORTED - 1) * count, errors * np.sqrt(count))))


def _clear(columns: np.ndarray, least: float) -> float:
    """The greatest correlation of a column [n, k] with its next row, if that is beyond doubt."""
    centred = columns - columns.mean(axis=0)
    found = np.max(np.sum(centred[1:] * centred[:-1], axis=0) / (np.sum(centred**2, axis=0) + 1e-9))
    return float(found) if found > max(least, _ERRORS / np.sqrt(len(columns))) else 0.0
