"""Moved."""

from bpd_prob.estimators.score.bag_regressor import BagRegressor  # noqa: F401
