"""Choosing among remedies by their out-of-sample balanced error."""

import numpy as np

from bpd_prob.metrics import balancing_weights

_BINS, _ROWS_PER_BIN, _MIN_COUNT = 20, 25, 5
_REPLICATES = 2000
_STEP = 0.05
_BLENDS = np.linspace(0, 1, 5)


def judging_weights(positions: np.ndarray, min_count: int = _MIN_COUNT) -> np.ndarray:
    """Weights [n] of the balanced error. Bins with too few labels to judge by weigh nothing."""
    bins = int(np.clip(len(positions) // _ROWS_PER_BIN, 2, _BINS))
    if np.ptp(positions) == 0:
        return np.full(len(positions), 1 / len(positions))
    return balancing_weights(
        positions,
        bins=bins,
        min_count=min(min_count, len(positions) // bins),
        bounds=(positions.min(), positions.max()),
    )


def expected_best(settings: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> float:
    """The mean of `settings` [k], each weighted by the chance that its error is the least.

    `errors` is [k, n]. A few rare labels make up much of a balanced error, so the winner alone
    would often be an accident. The chances are from the normal limit of the bootstrap.
    """
    means = errors @ weights
    spread = (errors - means[:, None]) * weights
    values, vectors = np.linalg.eigh(spread @ spread.T)
    root = vectors * np.sqrt(np.maximum(values, 0.0)) @ vectors.T
    noise = np.random.default_rng(0).standard_normal((_REPLICATES, len(settings)))
    winners = np.argmin(means + noise @ root, axis=1)
    return round(_STEP * round(settings[winners].mean() / _STEP), 2)


def choose_blend(
    y: np.ndarray, plain: np.ndarray, reweighted: np.ndarray, weights: np.ndarray
) -> float:
    """The reweighted learner's share of the score.

    Each blend is judged as it is, and after half and all of a linear correction. That stands in
    for the score model, which would otherwise have to be fitted to every blend.
    """
    errors = []
    for share in _BLENDS:
        score = plain + share * (reweighted - plain)
        intercept, slope = rising_line(y, score, weights)
        correction = intercept + slope * score - score
        errors += [np.abs(y - score - strength * correction) for strength in (0.0, 0.5, 1.0)]
    return expected_best(np.repeat(_BLENDS, 3), np.array(errors), weights)


def rising_line(
    y: np.ndarray, score: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, float]:
    """Intercept and slope of the least-squares line, with the slope held at zero or above."""
    (variance, covariance), _ = np.cov(score, y, aweights=weights, bias=True)
    slope = max(covariance, 0.0) / max(variance, 1e-12)
    return np.average(y - slope * score, weights=weights), slope


def covering_weights(positions: np.ndarray) -> np.ndarray:
    """Weights [n] for coverage under a flat target, to which the sparsest bins belong too.

    No row weighs more than one in a bin that is full enough to judge by, or a single miss would
    widen every interval. The least and greatest label lie outside any central one, so get none.
    """
    weights = judging_weights(positions, min_count=1)
    weights = np.minimum(weights, weights[judging_weights(positions) > 0].max())
    inner = weights * ((positions.min() < positions) & (positions < positions.max()))
    weights = inner if inner.any() else weights
    return weights / weights.sum()
