"""Debiasing any scikit-learn regressor."""

from bpd_prob.estimators.debiased.estimator import DebiasedRegressor

__all__ = ["DebiasedRegressor"]
