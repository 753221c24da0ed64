"""Moved."""

from bpd_prob.estimators.base import BagModel  # noqa: F401
