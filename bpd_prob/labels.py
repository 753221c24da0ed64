"""Moved to `bpd_models.labels`."""

from bpd_models.labels import LabelSummary, show

__all__ = ["LabelSummary", "show"]
