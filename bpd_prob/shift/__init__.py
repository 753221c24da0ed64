"""Estimating how a new population's labels are distributed, from its inputs alone."""

from bpd_prob.shift.estimate import estimate_shift
from bpd_prob.shift.result import Shift

__all__ = ["Shift", "estimate_shift"]
