"""Moved."""

from bpd_prob.estimators.linear import RBFNetwork  # noqa: F401
