"""Moved."""

from bpd_prob.estimators.score.debiased import DebiasedRegressor  # noqa: F401
