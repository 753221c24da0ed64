"""Finding examples that depend on their neighbours, as those in order of time or by site do."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bpd_models.ridge import Ridge
from bpd_models.score_design import hats
from bpd_prob.estimators.pilot import linear_features, smooth_features

# A correlation between neighbours counts if it is this large, and this many standard errors.
_LEAST, _ERRORS = 0.1, 4.0
# A long table is judged by this many stretches of this many rows.
_STRETCHES, _LENGTH = 40, 100
# Labels that move one way in this share of their steps were sorted.
_SORTED = 0.9
_KNOTS = 16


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
    ranks = pd.DataFrame(y[at]).rank(pct=True).to_numpy()
    steps = np.sign(np.diff(ranks, axis=0))
    is_sorted = np.abs(steps.sum(axis=0)) > (2 * _SORTED - 1) * np.abs(steps).sum(axis=0)
    if not _clear(ranks, _LEAST / 2) or is_sorted.any() or (table := features()) is None:
        return 0.0
    x = linear_features(table.iloc[at], len(at))[1]
    given = np.column_stack(
        [hat for each in ranks.T for hat in hats(each, np.linspace(0, 1, _KNOTS))]
    )
    if not _clear(x - given @ np.linalg.lstsq(given, x)[0], _LEAST):
        return 0.0
    # A feature that the rows are sorted by is fitted closely, or its misfit would look serial.
    ordered = x[
        :, np.all(np.diff(x, axis=0) >= 0, axis=0) | np.all(np.diff(x, axis=0) <= 0, axis=0)
    ]
    knots = np.quantile(ordered, np.linspace(0, 1, _KNOTS), axis=0).T
    fine = [hat for pair in zip(ordered.T, knots, strict=True) for hat in hats(*pair)]
    x = np.column_stack([x, smooth_features(x), *fine])
    residuals = [Ridge.fit(x, each).held_out_residuals(x, each)[0] for each in ranks.T]
    return _clear(np.transpose(residuals), _LEAST)


def _clear(columns: np.ndarray, least: float) -> float:
    """The greatest correlation of a column [n, k] with its next row, if that is beyond doubt."""
    centred = columns - columns.mean(axis=0)
    found = np.max(np.sum(centred[1:] * centred[:-1], axis=0) / (np.sum(centred**2, axis=0) + 1e-9))
    return float(found) if found > max(least, _ERRORS / np.sqrt(len(columns))) else 0.0
