"""SVI against closed forms and quadrature."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from scipy import optimize

from bpd_inference import SVI, ConvergenceWarning
from bpd_inference.laplace import marginal


def test_a_gaussian_posterior_is_matched_and_the_elbo_is_exact(conjugate):
    posterior = SVI(draws=8000).fit(conjugate.program, conjugate.data, seed=0)
    weights = posterior.draws["weights"][0]
    np.testing.assert_allclose(weights.mean(0), conjugate.mean, atol=1e-6)
    np.testing.assert_allclose(weights.std(0), np.sqrt(np.diag(conjugate.covariance)), rtol=0.05)
    assert posterior.diagnostics.elbo == pytest.approx(conjugate.log_evidence, abs=1e-4)


def test_a_skewed_posterior_gets_the_best_gaussian_not_the_mode(counts):
    def loss(guide):
        mean, sd = guide
        return (mean**2 + sd**2) / 2 - 4 * mean + 3.5 * np.exp(mean + sd**2 / 2) - np.log(sd)

    mean, sd = optimize.minimize(loss, [0, 0.5], bounds=[(-2, 2), (0.1, 2)]).x
    logs = np.log(SVI(draws=8000).fit(counts.program, counts.data, seed=0).draws["rate"])
    assert abs(logs.mean() - mean) < abs(counts.mode - mean) / 2
    assert logs.std() == pytest.approx(sd, rel=0.07)


def test_many_unknowns_get_a_low_rank_guide(conjugate, monkeypatch):
    monkeypatch.setattr(marginal, "DENSE_LIMIT", 2)
    posterior = SVI().fit(conjugate.program, conjugate.data, seed=0)
    assert "low rank" in posterior.diagnostics.describe()["notes"]
    weights = posterior.draws["weights"][0]
    np.testing.assert_allclose(weights.mean(0), conjugate.mean, atol=1e-3)
    np.testing.assert_allclose(weights.std(0), np.sqrt(np.diag(conjugate.covariance)), rtol=0.25)


def test_running_out_of_steps_is_reported(counts):
    with pytest.warns(ConvergenceWarning, match="raise max_steps"):
        SVI(max_steps=5).fit(counts.program, counts.data, seed=0)


@pytest.mark.filterwarnings("ignore::bpd_inference.ConvergenceWarning")
@pytest.mark.parametrize("dense_limit", [0, 100], ids=["low rank", "full rank"])
def test_the_global_store_and_generator_are_untouched_even_during_a_fit(
    conjugate, dense_limit, monkeypatch
):
    """Another thread could look at any time, so putting them back afterwards would not do."""
    monkeypatch.setattr(marginal, "DENSE_LIMIT", dense_limit)
    store, seen = pyro.get_param_store(), []

    def likelihood(*arguments):
        seen.append((list(store.keys()), torch.equal(torch.get_rng_state(), state)))
        return conjugate.program.likelihood(*arguments)

    with store.scope():
        pyro.param("loc", torch.full((5,), 7.0))
        state = torch.get_rng_state()
        program = replace(conjugate.program, likelihood=likelihood)
        posterior = SVI(max_steps=10).fit(program, conjugate.data, seed=0)
        assert store["loc"].tolist() == [7.0] * 5
    assert len(seen) > 20
    assert all(each == (["loc"], True) for each in seen)
    np.testing.assert_allclose(posterior.draws["weights"][0].mean(0), conjugate.mean, atol=0.01)


def test_draws_at_which_the_density_fails_are_reported(counts):
    def likelihood(ops, parameters, data):
        rate = torch.where(parameters["rate"] < 1.4, parameters["rate"], torch.nan)
        return counts.program.likelihood(ops, {"rate": rate}, data)

    with pytest.warns(ConvergenceWarning, match="not finite at many"):
        SVI(max_steps=50).fit(replace(counts.program, likelihood=likelihood), counts.data, seed=0)
