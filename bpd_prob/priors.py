"""Label priors: the distribution of the training labels, or the one that predictions assume."""

from bpd_models.priors import (
    Binned,
    Categorical,
    Empirical,
    GaussianMixture,
    Independent,
    LabelPrior,
    Uniform,
)

__all__ = [
    "Binned",
    "Categorical",
    "Empirical",
    "GaussianMixture",
    "Independent",
    "LabelPrior",
    "Uniform",
]
