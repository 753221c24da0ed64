"""Bayesian-PD as PyTorch losses, called as `loss(pred, target)`. Importing this loads torch."""

from bpd_prob.losses.bmc import BMCLoss
from bpd_prob.losses.bni import BNILoss
from bpd_prob.losses.checks import LossWarning
from bpd_prob.losses.gai import GAILoss
from bpd_prob.losses.reweighted import ReweightedLoss
from bpd_prob.losses.softmax import BalancedSoftmaxLoss

__all__ = ["BMCLoss", "BNILoss", "BalancedSoftmaxLoss", "GAILoss", "LossWarning", "ReweightedLoss"]
