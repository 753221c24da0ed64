"""Moved."""

from bpd_prob.estimators.embedding_model import CLOSED_FORM  # noqa: F401
