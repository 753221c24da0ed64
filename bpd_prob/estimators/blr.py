"""Moved."""

from bpd_prob.estimators.linear import BLR  # noqa: F401
