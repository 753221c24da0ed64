"""Figures on matplotlib. Each draws on `ax=`, or in a new figure, and returns the axes.

No global style is changed. For trace, rank and forest plots, give `model.to_arviz()` to ArviZ.
"""

from bpd_prob.plot.checks import (
    calibration,
    coverage,
    error_by_small_share,
    predicted_against_true,
    predictive_check,
)
from bpd_prob.plot.explanation import decomposition, map_over_posterior, sample_function, shrinkage
from bpd_prob.plot.imbalance import debiasing, gain_by_label, marginals
from bpd_prob.plot.subgroups import subgroups, tomography
from bpd_prob.plot.survival import survival

__all__ = [
    "calibration",
    "coverage",
    "debiasing",
    "decomposition",
    "error_by_small_share",
    "gain_by_label",
    "map_over_posterior",
    "marginals",
    "predicted_against_true",
    "predictive_check",
    "sample_function",
    "shrinkage",
    "subgroups",
    "survival",
    "tomography",
]
