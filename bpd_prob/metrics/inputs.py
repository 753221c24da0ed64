"""Moved to `bpd_prob.metrics.point`."""

from bpd_prob.metrics.point import as_rows

__all__ = ["as_rows"]
