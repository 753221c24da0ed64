"""Distributions of labels: what the training labels follow, or what predictions should assume."""

from bpd_models.priors.batches import to_numpy
from bpd_models.priors.binned import Binned
from bpd_models.priors.categorical import Categorical
from bpd_models.priors.empirical import Empirical
from bpd_models.priors.independent import Independent
from bpd_models.priors.interface import LabelPrior
from bpd_models.priors.mixture import GaussianMixture
from bpd_models.priors.uniform import Uniform

__all__ = [
    "Binned",
    "Categorical",
    "Empirical",
    "GaussianMixture",
    "Independent",
    "LabelPrior",
    "Uniform",
    "to_numpy",
]
