"""Plain, balanced and probabilistic scores, called as `metric(y, pred)` or `metric(y, dist)`."""

from bpd_prob.metrics.balanced import (
    balanced_mae,
    balanced_mse,
    balanced_rmse,
    balancing_weights,
    errors_by_shot,
    shot_groups,
    tail_mae,
)
from bpd_prob.metrics.point import (
    absolute_errors,
    delta1,
    error_slope,
    mae,
    mse,
    rmse,
    squared_errors,
)
from bpd_prob.metrics.probabilistic import coverage, crps, nll
from bpd_prob.metrics.resampling import Estimate, bootstrap
from bpd_prob.metrics.scorers import scorer

__all__ = [
    "Estimate",
    "absolute_errors",
    "balanced_mae",
    "balanced_mse",
    "balanced_rmse",
    "balancing_weights",
    "bootstrap",
    "coverage",
    "crps",
    "delta1",
    "error_slope",
    "errors_by_shot",
    "mae",
    "mse",
    "nll",
    "rmse",
    "scorer",
    "shot_groups",
    "squared_errors",
    "tail_mae",
]
