"""MAP and Laplace against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

from bpd_inference import MAP, ConvergenceWarning, Laplace
from bpd_inference.laplace import hessian, marginal
from bpd_models.backend import Program


def _log_scales(posterior):
    return np.log([posterior.draws[name][0] for name in ("weight_scale", "noise")])


@pytest.fixture(scope="module")
def exact(hierarchical):
    """The mode and covariance of the log scales, from the exact marginal likelihood."""

    def loss(logs):
        return -hierarchical.log_marginal(logs)

    mode = optimize.minimize(loss, [-1.0, 0.0]).x
    second = optimize.approx_fprime(mode, lambda at: optimize.approx_fprime(at, loss, 1e-4), 1e-4)
    return mode, np.linalg.inv(second)


def test_map_is_the_conjugate_mean(conjugate):
    posterior = MAP().fit(conjugate.program, conjugate.data, seed=0)
    assert posterior.draws["weights"].shape == (1, 1, 5)
    assert posterior.draws["weights"].dtype == np.float64
    np.testing.assert_allclose(posterior.draws["weights"][0, 0], conjugate.mean, atol=1e-8)
    assert posterior.diagnostics.log_evidence == pytest.approx(conjugate.log_evidence, abs=1e-5)


def test_laplace_is_exact_for_a_gaussian(conjugate):
    posterior = Laplace(draws=20_000).fit(conjugate.program, conjugate.data, seed=0)
    weights = posterior.draws["weights"][0]
    np.testing.assert_allclose(posterior.thinned(6)["weights"].mean(0), conjugate.mean, atol=1e-8)
    white = (weights - conjugate.mean) @ np.linalg.cholesky(np.linalg.inv(conjugate.covariance))
    np.testing.assert_allclose(np.cov(white.T), np.eye(5), atol=4 * np.sqrt(2 / 10_000))
    np.testing.assert_allclose(posterior.draws["total"][0], weights.sum(1))


@pytest.mark.parametrize("threshold", [0, 1000], ids=["after a diagonal search", "directly"])
@pytest.mark.parametrize("start", [None, {"weight_scale": 1e-3, "noise": 30.0}])
def test_scales_maximise_the_marginal_likelihood(
    hierarchical, exact, start, threshold, monkeypatch
):
    monkeypatch.setattr(marginal, "_DIAGONAL_FIRST_ABOVE", threshold)
    mode, covariance = exact
    posterior = MAP().fit(hierarchical.program, hierarchical.data, seed=0, init=start)
    errors = (_log_scales(posterior)[:, 0] - mode) / np.sqrt(np.diag(covariance))
    assert np.abs(errors).max() < 0.1
    assert posterior.diagnostics.log_evidence == pytest.approx(
        hierarchical.log_marginal(mode), abs=0.02
    )
    assert posterior.diagnostics.iterations <= 15


def test_a_sample_of_rows_serves_for_the_third_derivatives(hierarchical, exact, monkeypatch):
    monkeypatch.setattr(hessian, "_THIRD_ORDER_ROWS", 20)
    mode, covariance = exact
    found = _log_scales(MAP().fit(hierarchical.program, hierarchical.data, seed=0))[:, 0]
    assert np.abs((found - mode) / np.sqrt(np.diag(covariance))).max() < 0.2


def test_draws_carry_the_scales_uncertainty_and_its_effect(hierarchical, exact):
    posterior = Laplace(draws=8000).fit(hierarchical.program, hierarchical.data, seed=0)
    logs = _log_scales(posterior)
    np.testing.assert_allclose(logs.std(axis=1), np.sqrt(np.diag(exact[1])), rtol=0.15)
    # A wider prior shrinks the weights less.
    weights = posterior.draws["weights"][0]
    assert np.corrcoef(logs[0], weights @ weights.mean(0))[0, 1] > 0.15


def test_a_barely_determined_scale_keeps_its_skew(hierarchical):
    """With useless features the weights' scale has its half-normal prior, not a log-normal."""
    data = {**hierarchical.data, "x": 1e-6 * hierarchical.data["x"]}
    scale = Laplace(draws=4000).fit(hierarchical.program, data, seed=0).draws["weight_scale"]
    levels = [0.25, 0.5, 0.75, 0.99]
    np.testing.assert_allclose(np.quantile(scale, levels), stats.halfnorm.ppf(levels), rtol=0.2)


def test_a_positive_site_is_gaussian_in_its_logarithm(counts):
    logs = np.log(Laplace(draws=8000).fit(counts.program, counts.data, seed=0).draws["rate"])
    assert logs.mean() == pytest.approx(counts.mode, abs=0.005)
    assert logs.std() == pytest.approx((1 + 3.5 * np.exp(counts.mode)) ** -0.5, rel=0.04)


def test_a_far_start_survives_overflowing_steps(counts):
    data = {**counts.data, "y": 1e4 * counts.data["y"]}
    rate = MAP().fit(counts.program, data, seed=0, init={"rate": 1e-6}).draws["rate"]
    assert rate.item() == pytest.approx(4e4 / 3.5, rel=1e-3)


def test_a_start_on_a_saddle_is_left(gaussian):
    program = Program(
        lambda backend, data: {"root": backend.sample("root", backend.dist.Normal(0.0, 10.0))},
        lambda ops, p, data: gaussian(ops, p["root"][..., None] ** 2, data["noise"]),
    )
    posterior = MAP().fit(program, {"y": np.full(9, 4.0), "noise": np.ones(1)}, seed=0)
    assert abs(posterior.draws["root"].item()) == pytest.approx(2, rel=0.01)


def test_many_unknowns_get_a_diagonal_and_a_note(hierarchical, monkeypatch):
    x = np.linalg.qr(hierarchical.data["x"])[0] * np.linspace(3, 30, 20)
    data = {**hierarchical.data, "x": x}
    dense = Laplace().fit(hierarchical.program, data, seed=0)
    monkeypatch.setattr(marginal, "DENSE_LIMIT", 10)
    diagonal = Laplace().fit(hierarchical.program, data, seed=0)
    assert "diagonal" in diagonal.diagnostics.describe()["notes"]
    assert not dense.diagnostics.notes
    np.testing.assert_allclose(diagonal.draws["weights"], dense.draws["weights"], atol=1e-4)


def test_running_out_of_iterations_is_reported(hierarchical):
    with pytest.warns(ConvergenceWarning, match="raise max_iterations"):
        posterior = MAP(max_iterations=1).fit(hierarchical.program, hierarchical.data, seed=0)
    assert not posterior.diagnostics.converged


def test_a_program_of_scales_alone(counts):
    posterior = Laplace().fit(replace(counts.program, scales=("rate",)), counts.data, seed=0)
    assert np.log(posterior.draws["rate"]).mean() == pytest.approx(counts.mean, abs=0.04)
