"""Bayesian regression for bags of samples and for imbalanced labels.

Names are imported on first use, so that importing the package loads neither torch nor JAX.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_HOMES = {
    "Bags": "bpd_prob.data",
    "DataNotice": "bpd_prob.data",
    "read_bags": "bpd_prob.io",
    "read_table": "bpd_prob.io",
    "RBFNetwork": "bpd_prob.estimators.linear",
    "BLR": "bpd_prob.estimators.linear",
    "Shrinkage": "bpd_prob.estimators.shrinkage",
    "BDR": "bpd_prob.estimators.shrinkage",
    "BagRegressor": "bpd_prob.estimators.score.bag_regressor",
    "AggregateRegressor": "bpd_prob.estimators.aggregate.estimator",
    "BayesianPD": "bpd_prob.estimators.bayesian_pd.estimator",
    "DebiasedRegressor": "bpd_prob.estimators.score.debiased",
    "ModelRegressor": "bpd_prob.estimators.own_model.estimator",
    "BagEmbedding": "bpd_prob.estimators.bag_embedding",
    "refit_head": "bpd_prob.estimators.bayesian_pd.estimator",
    "adjust": "bpd_prob.adjustment",
    "adjust_logits": "bpd_prob.logits",
    "estimate_shift": "bpd_prob.shift",
    "compare": "bpd_prob.analysis.comparison",
    "report": "bpd_prob.reporting",
    "load": "bpd_prob.archive",
    "ModelFileError": "bpd_prob.archive",
    "Censored": "bpd_models.censoring",
    "Predictive": "bpd_models.predictive",
    "MAP": "bpd_inference",
    "Laplace": "bpd_inference",
    "SVI": "bpd_inference",
    "NUTS": "bpd_inference",
    "ConvergenceWarning": "bpd_inference",
}
_MODULES = (
    "adjustment",
    "analysis",
    "datasets",
    "jax_losses",
    "kernels",
    "losses",
    "metrics",
    "numpyro",
    "plot",
    "priors",
    "pyro",
    "reweighting",
)

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
