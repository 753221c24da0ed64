"""Questions to ask of a model, each in one call: comparison, uncertainty, checks, explanation."""

from bpd_prob.analysis.comparison import compare
from bpd_prob.analysis.decomposition import decompose
from bpd_prob.analysis.distance import posterior_distance
from bpd_prob.analysis.effects import sample_function
from bpd_prob.analysis.findings import Findings
from bpd_prob.analysis.holdout import HeldOut, cross_predict, held_out
from bpd_prob.analysis.influence import influential_samples
from bpd_prob.analysis.leave_one_out import loo
from bpd_prob.analysis.reliability import calibration, pit
from bpd_prob.analysis.replication import PredictiveCheck, posterior_predictive, prior_predictive
from bpd_prob.analysis.sensitivity import prior_sensitivity
from bpd_prob.analysis.simulation import SimulationCalibration, simulation_calibration

__all__ = [
    "Findings",
    "HeldOut",
    "PredictiveCheck",
    "SimulationCalibration",
    "calibration",
    "compare",
    "cross_predict",
    "decompose",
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
