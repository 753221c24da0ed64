"""Questions to ask of a model, each in one call: comparison, uncertainty, checks, explanation."""

from bpd_prob.analysis.comparison import compare
from bpd_prob.analysis.cross_validation import cross_predict
from bpd_prob.analysis.exceedance import exceedance
from bpd_prob.analysis.explanation import decompose, sample_function
from bpd_prob.analysis.holdout import HeldOut, held_out
from bpd_prob.analysis.influence import influential_samples
from bpd_prob.analysis.leave_one_out import loo
from bpd_prob.analysis.predictive_checks import (
    PredictiveCheck,
    posterior_predictive,
    prior_predictive,
)
from bpd_prob.analysis.reliability import calibration, pit
from bpd_prob.analysis.sensitivity import posterior_distance, prior_sensitivity
from bpd_prob.analysis.simulation import SimulationCalibration, simulation_calibration
from bpd_prob.summary import Findings

__all__ = [
    "Findings",
    "HeldOut",
    "PredictiveCheck",
    "SimulationCalibration",
    "calibration",
    "compare",
    "cross_predict",
    "decompose",
    "exceedance",
    "held_out",
    "influential_samples",
    "loo",
    "pit",
    "posterior_distance",
    "posterior_predictive",
    "prior_predictive",
    "prior_sensitivity",
    "sample_function",
    "simulation_calibration",
]
