"""Moved."""

from bpd_prob.estimators.score.tradeoff import ADVICE  # noqa: F401
