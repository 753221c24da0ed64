"""Linear and kernel regression under the shifted likelihood."""

from bpd_prob.estimators.bayesian_pd.estimator import BayesianPD, refit_head

__all__ = ["BayesianPD", "refit_head"]
