"""A fitted model and its held-out performance, as one self-contained HTML file."""

from bpd_prob.reporting.document import report

__all__ = ["report"]
