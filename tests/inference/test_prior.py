"""Draws from a prior, and its density."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from bpd_inference import Laplace, log_prior, sample_prior
from bpd_models.backend import Program


def test_prior_draws_are_seeded_and_follow_the_prior(conjugate):
    draws = sample_prior(conjugate.program, conjugate.data, 1000, seed=0)
    assert draws["weights"].shape == (1000, 5)
    assert draws["total"].var() == pytest.approx(5, rel=4 * np.sqrt(2 / 1000))
    again = sample_prior(conjugate.program, conjugate.data, 3, seed=0)
    np.testing.assert_array_equal(again["weights"], draws["weights"][:3])


@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("Normal", 2),
        ("LogNormal", 2),
        ("HalfCauchy", 1),
        ("Exponential", 1),
        ("Gamma", 2),
        ("Beta", 2),
        ("StudentT", 1),
        ("Laplace", 2),
        ("Gumbel", 2),
        ("Dirichlet", 1),
        ("Poisson", 1),
    ],
)
def test_no_family_reads_or_moves_the_global_generator(family, count):
    """This fails if torch begins to draw through a function that `OwnGenerator` does not know."""
    state = torch.get_rng_state()

    def prior(backend, data):
        value = backend.sample("a", getattr(backend.dist, family)(*[data["twos"]] * count))
        assert torch.equal(torch.get_rng_state(), state)
        return {"a": value}

    first, same, other = (
        sample_prior(Program(prior, None), {"twos": np.full(3, 2.0)}, 4, seed)["a"]
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, same)
    assert not np.array_equal(first, other)


def test_the_log_prior_has_each_site_and_factor(hierarchical):
    def prior(backend, data):
        parameters = hierarchical.program.prior(backend, data)
        backend.deterministic("variance", parameters["noise"] ** 2)
        backend.factor("penalty", -parameters["noise"])
        return parameters

    program, data = replace(hierarchical.program, prior=prior), hierarchical.data
    draws = Laplace(draws=6).fit(program, data, seed=0).draws
    scale = draws["weight_scale"]
    expected = {
        "weight_scale": stats.halfnorm.logpdf(scale),
        "noise": stats.halfnorm.logpdf(draws["noise"], scale=2),
        "weights": stats.norm.logpdf(draws["weights"], scale=scale[..., None]).sum(-1),
        "penalty": -draws["noise"],
    }
    found = log_prior(program, data, draws)
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6)
    with pytest.raises(ValueError, match="samples 'noise', which the draws do not hold"):
        log_prior(program, data, {"weight_scale": scale})
