"""Moved to `bpd_prob.metrics.balanced`."""

from bpd_prob.metrics.balanced import LabelBins as Regions
from bpd_prob.metrics.balanced import position

__all__ = ["Regions", "position"]
