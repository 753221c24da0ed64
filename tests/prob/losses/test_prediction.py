"""`predict_dist` against evidence × target on a grid."""

import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from bpd_models.likelihoods.families import GAUSSIAN
from bpd_prob.losses import BMCLoss, GAILoss
from bpd_prob.priors import Binned, GaussianMixture

PRED = torch.tensor([[-1.0], [0.5], [4.0]], requires_grad=True)
STEPS = Binned([-2, 1, 6], np.log([3.0, 1.0]))


@pytest.mark.parametrize(
    ("options", "density"),
    [
        ({}, np.ones_like),
        ({"bounds": (0, None)}, lambda y: y > 0),
        ({"bounds": (0, 3)}, lambda y: (y > 0) & (y < 3)),
        ({"target": STEPS}, lambda y: np.exp(STEPS.log_prob(y))),
    ],
)
@pytest.mark.parametrize("noise", [None, torch.tensor([[0.5], [1.0], [1.5]])])
def test_evidence_times_target(make_loss, options, density, noise):
    loss, y = make_loss(noise=0.8), np.arange(-20, 25, 0.002) + 0.001
    sd = 0.8 if noise is None else noise.numpy()
    family, scale = (stats.norm, sd) if loss.family == GAUSSIAN else (stats.laplace, sd / 2**0.5)
    weights = family.pdf(y, PRED.detach().numpy(), scale) * density(y)
    weights /= weights.sum(axis=1, keepdims=True)
    dist = loss.predict_dist(PRED, noise=noise, **options)
    np.testing.assert_allclose(dist.mean(), weights @ y, atol=1e-3)
    np.testing.assert_allclose(dist.cdf(2.0), weights @ (y < 2), atol=1e-3)


@pytest.mark.parametrize("dim", [1, 2])
def test_the_training_target_is_the_loss_with_the_prior_put_back(dim):
    prior = GaussianMixture([0.5, 0.5], [[0.0] * dim, [2.0] * dim], [np.eye(dim)] * 2)
    y = prior.sample(5, 0)
    loss, pred = GAILoss(prior, reduction="none"), torch.tensor(0.7 * y)
    expected = prior.log_prob(y) - loss(pred, torch.tensor(y)).detach().numpy()
    np.testing.assert_allclose(loss.predict_dist(pred, target="train").log_prob(y), expected)


def test_bmc_predicts_under_the_labels_that_it_remembers():
    loss = BMCLoss(noise=1.0)
    with pytest.raises(ValueError, match="pass a prior"):
        loss.predict_dist(PRED, target="train")
    y = torch.tensor(stats.norm.ppf((np.arange(256) + 0.5) / 256))
    loss(y, y)
    assert loss.predict_dist([1.0], target="train").mean() == pytest.approx(0.5, abs=0.05)


def test_predictions_can_be_pickled(make_loss):
    dist = make_loss(noise=0.8).predict_dist(PRED, target=STEPS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dist)).mean(), dist.mean())
