import numpy as np
import pytest

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss
from bpd_prob.priors import Binned, GaussianMixture


@pytest.fixture(params=["gai", "bni", "bmc", "bni-laplace", "bmc-laplace"])
def make_loss(request):
    """Builds each loss for labels that are about shift + scale × Gamma(2)."""
    method, _, family = request.param.partition("-")

    def make(shift=0.0, scale=1.0, **options):
        if method == "gai":
            prior = GaussianMixture([0.6, 0.4], [1.2, 3.2], [0.4, 2.0])
            return GAILoss(prior.standardised(-shift / scale, 1 / scale), **options)
        options["family"] = family or "gaussian"
        if method == "bmc":
            return BMCLoss(**options)
        prior = Binned([-5, 0, 1, 2, 3, 5, 20], np.log([1e-3, 0.26, 0.33, 0.21, 0.08, 3e-3]))
        return BNILoss(prior.standardised(-shift / scale, 1 / scale), **options)

    return make
