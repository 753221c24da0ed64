"""The metrics as scikit-learn scorers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.censoring import Censored
from bpd_prob.data import coded_labels
from bpd_prob.metrics.balanced import balanced_mae, balanced_mse, balanced_rmse, tail_mae
from bpd_prob.metrics.point import delta1, mae, mse, rmse
from bpd_prob.metrics.probabilistic import crps, nll

_POINT: tuple[Callable[..., float], ...] = (
    mae,
    mse,
    rmse,
    balanced_mae,
    balanced_mse,
    balanced_rmse,
    tail_mae,
    delta1,
)
_DISTRIBUTION: tuple[Callable[..., float], ...] = (nll, crps)


def scorer(name: str, **options: Any) -> Callable[[Any, Any, ArrayLike], float]:
    """The metric called `name`, for `scoring=`. Errors are negated, as greater must be better.

    `options` go to the metric. "nll" and "crps" call the estimator's `predict_dist`.

    >>> from sklearn.dummy import DummyRegressor
    >>> X, y = [[0], [1]], [0, 4]
    >>> scorer("balanced_mae", bins=2)(DummyRegressor().fit(X, y), X, y)
    -2.0
    """
    metrics = {metric.__name__: metric for metric in _POINT + _DISTRIBUTION}
    if name not in metrics:
        raise ValueError(f"there is no scorer {name!r}: choose from {', '.join(metrics)}")
    return partial(_score, metrics[name], options)


def _score(
    metric: Callable[..., float], options: dict[str, Any], estimator: Any, X: Any, y: ArrayLike
) -> float:
    final, features = _final_step(estimator, X, transform=metric in _DISTRIBUTION)
    pred = final.predict_dist(features) if metric in _DISTRIBUTION else estimator.predict(X)
    # A fold may hold only one of a yes/no label's two words.
    levels = getattr(getattr(final, "labels_", None), "levels", ())
    # scikit-learn pairs X and y by position.
    labels = y.by_position() if isinstance(y, Censored) else np.asarray(coded_labels(y, levels))
    value = metric(labels, pred, **options)
    return value if metric is delta1 else -value


def _final_step(estimator: Any, X: Any, transform: bool) -> tuple[Any, Any]:
    """The model inside any searches and pipelines, which forward only scikit-learn's methods."""
    if hasattr(estimator, "best_estimator_"):
        return _final_step(estimator.best_estimator_, X, transform)
    if hasattr(estimator, "steps"):
        features = estimator[:-1].transform(X) if transform and len(estimator) > 1 else X
        return _final_step(estimator[-1], features, transform)
    return estimator, X
