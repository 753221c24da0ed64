"""Label priors and the shifted likelihood, as distributions for a Pyro model of your own."""

from bpd_models.distributions.pyro import LabelPrior, Shifted

__all__ = ["LabelPrior", "Shifted"]
