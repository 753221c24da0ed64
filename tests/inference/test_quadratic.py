"""Programs that give their own mode and precision, against the engines' general paths."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from bpd_inference import MAP, NUTS, SVI, Laplace, summarise

SITES = ["first", "rest"]


@pytest.fixture(scope="module")
def general(logit):
    """The Laplace approximation that torch finds without the quadratic."""
    return Laplace(draws=20_000).fit(replace(logit.program, quadratic=None), logit.data, seed=0)


def assert_close(posterior, reference, tolerance):
    found, expected = summarise(posterior, SITES), summarise(reference, SITES)
    assert np.abs((found["mean"] - expected["mean"]) / expected["sd"]).max() < tolerance
    if "sd" in found:
        np.testing.assert_allclose(found["sd"], expected["sd"], rtol=tolerance)


def test_map_is_the_mode(logit, general):
    posterior = MAP().fit(logit.program, logit.data, seed=0)
    assert {name: v.shape for name, v in posterior.draws.items()} == {
        "first": (1, 1),
        "rest": (1, 1, 2),
    }
    assert_close(posterior, general, 0.02)
    assert posterior.diagnostics.log_evidence == pytest.approx(
        general.diagnostics.log_evidence, abs=0.01
    )
    assert posterior.diagnostics.iterations == 10


def test_laplace_draws_antithetic_pairs_with_the_same_covariance(logit, general):
    posterior = Laplace(draws=20_001).fit(logit.program, logit.data, seed=1)
    assert_close(posterior, general, 0.04)
    found, expected = (
        np.corrcoef(p.draws["first"], p.draws["rest"][0].T) for p in (posterior, general)
    )
    np.testing.assert_allclose(found, expected, atol=0.05)
    mode = logit.program.quadratic(logit.data).mode
    np.testing.assert_allclose(posterior.thinned(2)["rest"].mean(0), mode["rest"])


def test_svi_starts_from_the_quadratic(logit, general):
    posterior = SVI(draws=8000).fit(logit.program, logit.data, seed=0)
    assert_close(posterior, general, 0.15)
    assert posterior.diagnostics.elbo == pytest.approx(general.diagnostics.log_evidence, abs=0.05)


def test_nuts_needs_almost_no_warm_up(logit, general):
    """Twelve iterations leave no window for a mass matrix, and the scales differ a thousandfold."""
    posterior = NUTS(warmup=12).fit(logit.program, logit.data, seed=0)
    assert_close(posterior, general, 0.15)
    assert posterior.sample_stats["n_steps"].mean() < 16


def test_nuts_takes_three_steps_a_draw_on_a_nearly_normal_posterior(logit):
    posterior = NUTS().fit(logit.program, logit.data, seed=0)
    assert np.median(posterior.sample_stats["n_steps"]) <= 3
    assert posterior.sample_stats["acceptance_rate"].mean() > 0.97
    assert posterior.diagnostics.ess > 3000


def test_nuts_is_exact_where_the_quadratic_is_a_poor_guide(logit):
    """Five choices that the features nearly separate, against quadrature on a grid."""
    x = np.random.default_rng(0).normal(0, 4, (5, 2, 3))
    y = np.eye(2)[x.sum(axis=2).argmax(axis=1)]
    axis = np.linspace(-5, 5, 61)
    grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    chosen = special.log_softmax(x @ grid.T, axis=1)[y == 1].sum(axis=0)
    mass = special.softmax(chosen - np.sum(grid**2, axis=1) / 2)
    mean = mass @ grid
    sd = np.sqrt(mass @ (grid - mean) ** 2)

    def mean_and_sd(engine):
        posterior = engine.fit(logit.program, {"x": x, "y": y}, seed=0)
        draws = np.dstack([posterior.draws[name] for name in SITES]).reshape(-1, 3)
        return draws.mean(axis=0), draws.std(axis=0), posterior.diagnostics

    assert np.abs((mean_and_sd(Laplace())[0] - mean) / sd).max() > 0.3
    found, spread, diagnostics = mean_and_sd(NUTS(draws=4000))
    np.testing.assert_array_less(np.abs(found - mean), 4 * sd / np.sqrt(diagnostics.ess))
    np.testing.assert_allclose(spread, sd, rtol=4 / np.sqrt(2 * diagnostics.ess_tail))


def test_map_and_laplace_import_neither_torch_nor_jax():
    code = """
import sys, numpy as np
from bpd_inference import MAP, Laplace
from bpd_models.backend import Program
program = Program(None, None, quadratic=lambda data: ({"a": np.ones(2)}, np.eye(2)))
for engine in MAP(), Laplace():
    assert np.isclose(engine.fit(program, {}, seed=0).draws["a"].mean(), 1)
assert not {"torch", "jax", "xarray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wrong_quadratic_is_refused(logit):
    def fit(engine, mode, **options):
        program = replace(logit.program, quadratic=lambda data: (mode, np.eye(1)))
        return engine.fit(program, logit.data, seed=0, **options)

    with pytest.raises(ValueError, match="not finite"):
        fit(MAP(), {"first": np.nan})
    with pytest.raises(ValueError, match=r"samples \['first', 'rest'\], but its quadratic has"):
        fit(SVI(), {"first": 0.0})
    with pytest.raises(ValueError, match="init names"):
        fit(MAP(), {"first": 0.0}, init={"second": 1.0})
    with pytest.raises(ValueError, match="lists no scales"):
        replace(logit.program, scales=("first",))
