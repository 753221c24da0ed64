"""Estimating how a new population's labels are distributed, from its inputs alone."""

from bpd_prob.shift.estimate import Shift, estimate_shift

__all__ = ["Shift", "estimate_shift"]
