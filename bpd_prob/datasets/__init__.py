"""Synthetic problems with known answers, and two small real examples. Each gives `(X, y)`."""

from bpd_prob.datasets.gamma import gamma_optimal, make_gamma_bags

__all__ = ["gamma_optimal", "make_gamma_bags"]
