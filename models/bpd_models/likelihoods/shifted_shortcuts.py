"""Moved to `bpd_models.likelihoods.shifted`."""

from bpd_models.likelihoods.shifted import ShiftedForFitting, knots_for, knots_suffice

__all__ = ["ShiftedForFitting", "knots_for", "knots_suffice"]
