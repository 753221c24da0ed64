"""Bootstrap error bars for any metric, and for the difference between two models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.predictive import Predictive
from bpd_prob.metrics import balanced, point
from bpd_prob.metrics.point import as_rows, paired

# Metrics that are a power of a mean of the rows' errors, and whether that mean is balanced.
_MEANS: dict[Any, tuple[Callable[..., np.ndarray], float, bool]] = {
    point.mae: (point.absolute_errors, 1.0, False),
    point.mse: (point.squared_errors, 1.0, False),
    point.rmse: (point.squared_errors, 0.5, False),
    balanced.balanced_mae: (point.absolute_errors, 1.0, True),
    balanced.balanced_mse: (point.squared_errors, 1.0, True),
    balanced.balanced_rmse: (point.squared_errors, 0.5, True),
}


@dataclass(frozen=True)
class Estimate:
    """A metric's value, its standard error and a percentile interval."""

    value: float
    std_error: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} ± {self.std_error:.2g}"


def bootstrap(
    metric: Callable[..., float],
    y: ArrayLike,
    pred: ArrayLike | Predictive,
    *,
    baseline: ArrayLike | Predictive | None = None,
    groups: ArrayLike | None = None,
    level: float = 0.9,
    n_resamples: int = 1000,
    random_state: int | np.random.Generator | None = 0,
) -> Estimate:
    """`metric(y, pred)` with error bars from resampling the rows.

    With `baseline`, the paired difference `metric(y, pred) − metric(y, baseline)`: both are scored
    on the same resamples. With `groups` [n], whole groups are resampled, as dependent rows (the
    pixels of an image) need. Set a metric's options with `functools.partial`.

    >>> from bpd_prob.metrics import mae
    >>> print(bootstrap(mae, [1, 2, 3], [2, 3, 4], baseline=[4, 5, 6]))
    -2 ± 0
    """
    if not 0 < level < 1 or n_resamples < 2:
        raise ValueError(
            f"level must be in (0, 1) and n_resamples at least 2, not {level} and {n_resamples}"
        )
    n = len(as_rows(y, "y"))
    ours = _resampled(metric, y, pred)
    theirs = (lambda copies: 0.0) if baseline is None else _resampled(metric, y, baseline)
    codes = _group_codes(groups, n)
    n_groups, once = codes.max() + 1, np.ones(n, dtype=int)
    rng = np.random.default_rng(random_state)
    values = np.empty(n_resamples)
    for i in range(n_resamples):
        copies = np.bincount(rng.integers(n_groups, size=n_groups), minlength=n_groups)[codes]
        values[i] = ours(copies) - theirs(copies)
    low, high = np.quantile(values, [(1 - level) / 2, (1 + level) / 2]).tolist()
    return Estimate(ours(once) - theirs(once), float(values.std(ddof=1)), low, high)


def _resampled(metric: Any, y: ArrayLike, pred: Any) -> Callable[[np.ndarray], float]:
    """The metric as a function of how often each row is drawn.

    A metric that is a mean of the rows' scores computes them once, and keeps its label bins.
    """
    if isinstance(pred, Predictive):
        scores = metric(y, pred, average=False)
        return lambda copies: float(np.average(scores, weights=copies))
    labels, predictions = paired(y, pred)
    plain, options = (
        (metric.func, dict(metric.keywords)) if isinstance(metric, partial) else (metric, {})
    )
    if plain not in _MEANS:
        return lambda copies: float(metric(labels.repeat(copies, 0), predictions.repeat(copies, 0)))
    of_rows, power, is_balanced = _MEANS[plain]
    errors, min_count = of_rows(labels, predictions), options.pop("min_count", 1)
    if not is_balanced:
        return lambda copies: float(np.average(errors, weights=copies) ** power)
    cell = balanced.label_bins(labels, **options)
    return lambda copies: float((errors @ balanced.bin_weights(cell, copies, min_count)) ** power)


def _group_codes(groups: ArrayLike | None, n: int) -> np.ndarray:
    if groups is None:
        return np.arange(n)
    groups = np.asarray(groups)
    if groups.shape != (n,):
        raise ValueError(f"groups has shape {groups.shape}, but y has {n} rows: give one for each")
    return pd.factorize(groups, use_na_sentinel=False)[0]
