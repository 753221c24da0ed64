"""The metrics as scikit-learn scorers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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
    pred = _predict_dist(estimator, X) if metric in _DISTRIBUTION else estimator.predict(X)
    # scikit-learn pairs X and y by position.
    value = metric(np.asarray(y), pred, **options)
    return value if metric is delta1 else -value


def _predict_dist(estimator: Any, X: Any) -> Any:
    # A Pipeline forwards only the methods that scikit-learn itself defines.
    if hasattr(estimator, "steps"):
        features = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _predict_dist(estimator[-1], features)
    return estimator.predict_dist(X)
