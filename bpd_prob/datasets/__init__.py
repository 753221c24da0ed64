"""Synthetic problems with known answers, and two small real examples. Each gives `(X, y)`."""

from bpd_prob.datasets.bags import (
    gamma_optimal,
    make_entropy_bags,
    make_gamma_bags,
    make_vote_shares,
)
from bpd_prob.datasets.flights import load_aircraft, load_delays
from bpd_prob.datasets.imbalanced import make_imbalanced_linear, make_imbalanced_nonlinear

__all__ = [
    "gamma_optimal",
    "load_aircraft",
    "load_delays",
    "make_entropy_bags",
    "make_gamma_bags",
    "make_imbalanced_linear",
    "make_imbalanced_nonlinear",
    "make_vote_shares",
]
