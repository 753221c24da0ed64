from dataclasses import replace

import numpy as np
import pytest

import bpd_prob as bp
from bpd_models.backend import Program
from bpd_models.likelihoods.normal import Normal
from bpd_models.programs.linear import linear_likelihood
from bpd_models.programs.shifted import evidence
from bpd_prob import analysis


@pytest.fixture(scope="module")
def bdr(make_bags):
    options = {"length_scale": 2.0, "eta": 1.0, "within_scale": 1.0, "inference": "map"}
    return bp.BDR(n_landmarks=3, random_state=0, **options).fit(*make_bags(30, 1))


@pytest.fixture(scope="module")
def bayesian_pd():
    rng = np.random.default_rng(0)
    y = rng.gamma(3, size=40) - 3
    model = bp.BayesianPD(n_components=2, intercept_prior=(0, 1), weight_scale=1, inference="map")
    return model.fit(y[:, None] + rng.normal(size=(40, 1)), y)


def without_the_label_prior(ops, parameters, data):
    return Normal(ops, *evidence(parameters, data))


@pytest.mark.parametrize("name", ["bdr", "bayesian_pd"])
def test_nuts_passes(request, name):
    found = analysis.simulation_calibration(request.getfixturevalue(name), simulations=50)
    assert found.passed, found
    assert len(found.ranks) == 50
    assert {"noise", "weights[0]", "log likelihood"} <= set(found.ranks)


@pytest.mark.parametrize(
    ("name", "wrong"), [("bdr", linear_likelihood), ("bayesian_pd", without_the_label_prior)]
)
def test_nuts_fails_when_the_labels_come_from_another_likelihood(request, name, wrong):
    model = request.getfixturevalue(name)
    found = analysis.simulation_calibration(model, simulations=50, simulator=wrong)
    assert not found.passed, found
    assert "Failed" in repr(found)


def test_impossible_simulated_labels_are_named():
    y = np.random.default_rng(0).random(30)
    model = bp.BayesianPD(n_components=1, bounds=(0, 1), inference="map").fit(y[:, None] ** 2, y)

    def far_away(ops, parameters, data):
        return Normal(ops, np.full((1, 30), 50.0), np.ones((1, 30)))

    with pytest.raises(ValueError, match="holds impossible"):
        analysis.simulation_calibration(model, simulator=far_away)


def test_any_program_can_be_checked():
    def prior(backend, data):
        return {"mean": backend.sample("mean", backend.dist.Normal(data["zero"], 1.0))}

    def likelihood(ops, parameters, data):
        loc = parameters["mean"][..., None] + data["offsets"]
        return Normal(ops, loc, ops.xp.ones_like(loc))

    def noisier(ops, parameters, data):
        return replace(likelihood(ops, parameters, data), scale=4.0)

    given = Program(prior, likelihood), {"zero": np.zeros(()), "offsets": np.zeros(5)}
    options = {"inference": "laplace", "simulations": 40}
    assert analysis.simulation_calibration(*given, **options).passed
    assert not analysis.simulation_calibration(*given, simulator=noisier, **options).passed
    with pytest.raises(ValueError, match="together with its data"):
        analysis.simulation_calibration(given[0])
