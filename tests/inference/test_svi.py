"""SVI against closed forms and quadrature."""

import numpy as np
import pytest
from scipy import optimize

from bpd_inference import SVI, ConvergenceWarning
from bpd_inference.on_torch import evidence


def test_a_gaussian_posterior_is_matched_and_the_elbo_is_its_evidence(conjugate):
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
    monkeypatch.setattr(evidence, "DENSE_LIMIT", 2)
    posterior = SVI().fit(conjugate.program, conjugate.data, seed=0)
    assert "low rank" in posterior.diagnostics.describe()["notes"]
    weights = posterior.draws["weights"][0]
    np.testing.assert_allclose(weights.mean(0), conjugate.mean, atol=1e-3)
    np.testing.assert_allclose(weights.std(0), np.sqrt(np.diag(conjugate.covariance)), rtol=0.25)


def test_running_out_of_steps_is_reported(counts):
    with pytest.warns(ConvergenceWarning, match="raise max_steps"):
        SVI(max_steps=5).fit(counts.program, counts.data, seed=0)
