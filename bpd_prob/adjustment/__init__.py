"""Test-time adjustment: debiasing the predictions of a model that is already trained."""

from bpd_prob.adjustment.interface import adjust, tune_noise

__all__ = ["adjust", "tune_noise"]
