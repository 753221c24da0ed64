"""Distributions of labels: what the training labels follow, or what predictions should assume."""

from bpd_models.priors.atoms import Atoms
from bpd_models.priors.binned import Binned
from bpd_models.priors.empirical import Categorical, Empirical
from bpd_models.priors.interface import LabelPrior
from bpd_models.priors.mixture import GaussianMixture
from bpd_models.priors.tally import is_tensor, to_numpy
from bpd_models.priors.uniform import Independent, Uniform

__all__ = [
    "Atoms",
    "Binned",
    "Categorical",
    "Empirical",
    "GaussianMixture",
    "Independent",
    "LabelPrior",
    "Uniform",
    "is_tensor",
    "to_numpy",
]
