"""Label priors and the shifted likelihood, as distributions for a NumPyro model of your own."""

from bpd_models.distributions.numpyro import LabelPrior, Shifted

__all__ = ["LabelPrior", "Shifted"]
