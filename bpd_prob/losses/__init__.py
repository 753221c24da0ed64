"""Bayesian-PD as PyTorch losses, called as `loss(pred, target)`. Importing this loads torch."""

import torch

from bpd_models import priors
from bpd_prob.losses.bmc import BMCLoss
from bpd_prob.losses.bni import BNILoss
from bpd_prob.losses.checks import LossWarning
from bpd_prob.losses.gai import GAILoss
from bpd_prob.losses.histogram import HistogramLoss
from bpd_prob.losses.reweighted import ReweightedLoss
from bpd_prob.losses.softmax import BalancedSoftmaxLoss

__all__ = [
    "BMCLoss",
    "BNILoss",
    "BalancedSoftmaxLoss",
    "GAILoss",
    "HistogramLoss",
    "LossWarning",
    "ReweightedLoss",
]

# A prior among a checkpoint's hyperparameters is only lists of numbers, so it is safe to load.
torch.serialization.add_safe_globals(
    [
        *(priors.Atoms, priors.Binned, priors.Categorical, priors.Empirical),
        *(priors.GaussianMixture, priors.Independent, priors.Uniform),
    ]
)
