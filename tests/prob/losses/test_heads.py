"""The routes that leave a network as it is: a refitted head and a prefit correction."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import bpd_prob as bp


def features(n, sd, seed, dim=1, whole=False):
    """Each label twice with noise, and a column of noise alone."""
    rng = np.random.default_rng(seed)
    y = rng.gamma(2.0, size=(n, dim))
    y = np.round(4 * y) / 4 if whole else y
    X = np.c_[np.tile(y, 2) + rng.normal(scale=sd, size=(n, 2 * dim)), rng.normal(size=n)]
    return torch.tensor(X, dtype=torch.float32), y[:, 0] if dim == 1 else y


def assert_agrees(module, X, dist, tolerance):
    found = torch.export.export(module, (X,)).module()(X)
    expected = [dist.mean(), dist.median(), *dist.interval(0.8)]
    for values, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(values.detach(), wanted, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*unlike all the training rows")
@pytest.mark.parametrize("dim", [1, 2])
def test_a_head_on_overfitted_features_covers_after_calibration(dim, tmp_path):
    (X, y), training = features(1000 // dim, 0.9, 2, dim), features(600, 0.3, 0, dim)
    head = bp.refit_head(*training, calibration=features(800, 0.9, 1, dim))
    head.save(tmp_path / "head.bpd")
    for model, low, high in [
        (bp.load(tmp_path / "head.bpd"), 0.87, 0.93),
        (bp.refit_head(*training), 0, 0.6),
    ]:
        pit = model.predict_dist(X.numpy(), target="train").pit(y, 0)
        assert low < np.mean(np.abs(pit - 0.5) < 0.45) < high
    assert_agrees(head.to_module(level=0.8), X[:50], head.predict_dist(X[:50].numpy()), 2e-3)


def test_an_uncalibrated_head_is_exported_with_its_draws_pooled():
    head, (X, _) = bp.refit_head(*features(600, 0.5, 0), bounds=(0, 15)), features(50, 0.5, 1)
    assert_agrees(head.to_module(level=0.8), X, head.predict_dist(X.numpy()), 0.01)


@pytest.mark.parametrize(("dim", "whole"), [(1, True), (2, False)])
def test_the_correction_of_a_network_is_exported_with_the_network(dim, whole):
    network = nn.Linear(2 * dim + 1, dim)
    weight = torch.cat([0.4 * torch.eye(dim).repeat(1, 2), torch.zeros(dim, 1)], dim=1)
    network.load_state_dict({"weight": weight, "bias": torch.full((dim,), 0.4)})
    model = bp.DebiasedRegressor(network, cv="prefit", inference="map", random_state=0)
    model.fit(*features(400, 0.7, 0, dim, whole))
    X = features(50, 0.7, 1, dim)[0]
    assert_agrees(model.to_module(level=0.8), X, model.predict_dist(X), 5e-3)


def test_the_correction_of_bare_predictions_takes_predictions():
    X, y = features(400, 0.7, 0)
    model = bp.DebiasedRegressor(cv="prefit", target="train", random_state=0).fit(X[:, 0], y)
    assert_agrees(model.to_module(level=0.8), X[:50, 0], model.predict_dist(X[:50, 0]), 5e-3)


def test_misuse_is_named():
    X, y = features(60, 0.7, 0)
    with pytest.raises(ValueError, match="a pair"):
        bp.refit_head(X, y, calibration=X)
    with pytest.raises(ValueError, match="one finite label"):
        bp.refit_head(X, y, calibration=(X, y[:30]))
    with pytest.raises(ValueError, match="prefit"):
        bp.DebiasedRegressor(Ridge()).fit(X, y).to_module()
