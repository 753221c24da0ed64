"""NUTS against closed forms and quadrature."""

import os
import re
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpyro.infer.hmc_util import dual_averaging
from scipy.stats import halfnorm, norm

from bpd_inference import NUTS, ConvergenceWarning, jax_runtime, nuts
from bpd_inference.nuts import kernel
from bpd_inference.nuts.chains import _tuner, whitening
from bpd_inference.nuts.transitions import WIDEST_TURN
from bpd_models.backend import Program


@pytest.fixture(scope="module")
def posterior(conjugate):
    return NUTS().fit(conjugate.program, conjugate.data, seed=0)


@pytest.fixture
def compilations(posterior):
    """XLA's compilations from here on. The first fit of a process also tries out its options."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_the_conjugate_posterior_is_recovered(conjugate, posterior):
    weights = posterior.draws["weights"]
    assert weights.shape == (4, 1000, 5)
    assert weights.dtype == np.float64
    root = np.linalg.cholesky(np.linalg.inv(conjugate.covariance))
    white = (weights.reshape(-1, 5) - conjugate.mean) @ root
    np.testing.assert_allclose(white.mean(0), 0, atol=4 / np.sqrt(posterior.diagnostics.ess))
    np.testing.assert_allclose(np.cov(white.T), np.eye(5), atol=4 * np.sqrt(2 / 1500))
    np.testing.assert_allclose(posterior.draws["total"], weights.sum(-1))


def test_a_scale_that_could_be_zero_mixes_well_and_keeps_its_distribution(conjugate):
    def prior(backend, data):
        idle = backend.sample("idle", backend.dist.HalfNormal(1.0))
        return conjugate.program.prior(backend, data) | {"idle": idle}

    program = replace(conjugate.program, prior=prior, scales=("idle",))
    posterior = NUTS().fit(program, conjugate.data, seed=0)
    levels = np.array([0.02, 0.1, 0.5, 0.9, 0.98])
    below = np.mean(posterior.draws["idle"].reshape(-1, 1) < halfnorm.ppf(levels), axis=0)
    error = np.sqrt(levels * (1 - levels) / posterior.diagnostics.ess_tail)
    np.testing.assert_array_less(np.abs(below - levels), 4 * error)
    skewed = NUTS().fit(replace(program, scales=()), conjugate.data, seed=0)
    assert posterior.diagnostics.ess > 1.5 * skewed.diagnostics.ess


def test_a_scale_with_a_thin_tail_down_to_zero_mixes_well_on_every_seed(conjugate):
    """Data that measure a sum of variances leave one of them a little mass all the way to zero."""

    def prior(backend, data):
        part = backend.sample("part", backend.dist.HalfNormal(1.0))
        backend.factor("sum", -0.5 * ((part**2 - 0.12) / 0.04) ** 2)
        return conjugate.program.prior(backend, data) | {"part": part}

    program = replace(conjugate.program, prior=prior, scales=("part",))
    grid, levels = np.linspace(0, 1, 4001), np.array([0.005, 0.05, 0.5, 0.95])
    mass = np.cumsum(halfnorm.pdf(grid) * np.exp(-0.5 * ((grid**2 - 0.12) / 0.04) ** 2))
    quantiles = np.interp(levels, mass / mass[-1], grid)
    for seed in range(4):
        posterior = NUTS().fit(program, conjugate.data, seed=seed)
        assert posterior.diagnostics.ess_tail > 1000
        below = np.mean(posterior.draws["part"].reshape(-1, 1) < quantiles, axis=0)
        error = np.sqrt(levels * (1 - levels) / posterior.diagnostics.ess_tail)
        np.testing.assert_array_less(np.abs(below - levels), 4 * error)


def test_statistics_have_arviz_names_and_correlations_cost_no_steps(posterior):
    stats = posterior.sample_stats
    assert set(stats) == {"lp", "energy", "acceptance_rate", "step_size", "n_steps", "diverging"}
    assert all(values.shape == (4, 1000) for values in stats.values())
    assert stats["n_steps"].mean() < 7
    assert not np.ptp(stats["step_size"], axis=1).any()
    assert posterior.diagnostics.converged
    assert not jax.config.jax_enable_x64


def test_a_fit_compiles_one_program_and_a_second_none(counts, compilations):
    program = replace(counts.program)
    engine = NUTS(dense_mass=False)
    fitted = engine.fit(program, counts.data, seed=0, init={"rate": 2.0})
    assert len(compilations) == 1
    logs = np.log(fitted.draws["rate"])
    error = counts.sd / np.sqrt(fitted.diagnostics.ess)
    assert logs.mean() == pytest.approx(counts.mean, abs=4 * error)
    assert logs.std() == pytest.approx(counts.sd, abs=4 * error)

    other = {**counts.data, "y": counts.data["y"] + 1}
    replace(engine, draws=1500, warmup=300, chains=3).fit(
        program, other, seed=1, init={"rate": 1.0}
    )
    assert len(compilations) == 1


def test_the_seed_decides_the_draws_even_from_two_threads(conjugate, posterior):
    with ThreadPoolExecutor(2) as pool:
        same, other = pool.map(
            lambda seed: NUTS().fit(conjugate.program, conjugate.data, seed=seed), [0, 1]
        )
    np.testing.assert_array_equal(same.draws["weights"], posterior.draws["weights"])
    assert not np.array_equal(other.draws["weights"], posterior.draws["weights"])


def test_divergences_get_smaller_steps_and_are_still_reported(counts):
    """A jump in the density makes transitions diverge at any step size."""

    def prior(backend, data):
        parameters = counts.program.prior(backend, data)
        backend.factor("jump", -1e4 * (parameters["rate"] > 2.5))
        return parameters

    program = replace(counts.program, prior=prior)
    with pytest.warns(ConvergenceWarning, match="diverged.*target_accept=0.99"):
        default = NUTS(draws=500).fit(program, counts.data, seed=0)
    with pytest.warns(ConvergenceWarning, match="diverged.*target_accept=0.96"):
        stated = NUTS(draws=500, target_accept=0.8).fit(program, counts.data, seed=0)
    assert default.diagnostics.divergences == default.sample_stats["diverging"].sum() > 0
    assert default.sample_stats["step_size"].max() < stated.sample_stats["step_size"].min()


def test_a_restart_halves_steps_that_were_at_their_limit(logit):
    """A wall three standard deviations out is met too seldom to lower the acceptance rate."""
    first = NUTS(draws=300).fit(logit.program, logit.data, seed=0)
    assert first.sample_stats["step_size"].max() <= np.sin(WIDEST_TURN)
    wall = first.draws["first"].mean() + 2.8 * first.draws["first"].std()

    def prior(backend, data):
        parameters = logit.program.prior(backend, data)
        backend.factor("wall", -1e4 * (parameters["first"] > wall))
        return parameters

    with pytest.warns(ConvergenceWarning, match="diverged"):
        walled = NUTS().fit(replace(logit.program, prior=prior), logit.data, seed=0)
    assert walled.sample_stats["step_size"].max() <= np.sin(WIDEST_TURN / 2) + 1e-12


def test_a_funnel_leaves_no_chain_stuck(gaussian):
    """The centred eight schools. One step for all chains gave 1,000 divergences on one seed."""

    def prior(backend, data):
        mean = backend.sample("mean", backend.dist.Normal(0.0, 5.0))
        spread = backend.sample("spread", backend.dist.HalfCauchy(5.0))
        effects = backend.dist.Normal(mean, spread).expand([8]).to_event(1)
        return {"effects": backend.sample("effects", effects)}

    def likelihood(ops, parameters, data):
        return gaussian(ops, parameters["effects"], data["error"])

    program = Program(prior, likelihood, scales=("spread",))
    y, error = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = [NUTS().fit(program, {"y": y, "error": error}, seed=seed) for seed in range(7)]
    assert np.median([fit.diagnostics.divergences for fit in fits]) < 5
    assert all(len(np.unique(fit.sample_stats["step_size"])) > 1 for fit in fits)


def test_lp_is_the_models_own_density_in_unconstrained_space(conjugate):
    def prior(backend, data):
        idle = backend.sample("idle", backend.dist.HalfNormal(1.0))
        return conjugate.program.prior(backend, data) | {"idle": idle}

    program, data = replace(conjugate.program, prior=prior, scales=("idle",)), conjugate.data
    posterior = NUTS().fit(program, data, seed=0)
    idle, weights = posterior.draws["idle"], posterior.draws["weights"]
    expected = halfnorm.logpdf(idle) + np.log(idle) + norm.logpdf(weights).sum(-1)
    expected += norm.logpdf(data["y"] - weights @ data["x"].T).sum(-1)
    np.testing.assert_allclose(posterior.sample_stats["lp"], expected)


def test_arrays_that_jax_has_seen_in_single_precision_can_be_fitted(conjugate, posterior):
    data = {name: np.array(value) for name, value in conjugate.data.items()}
    used = jax.jit(lambda weights: data["x"] @ weights - data["y"])
    assert used(np.ones(5)).dtype == np.float32
    again = NUTS().fit(conjugate.program, data, seed=0)
    np.testing.assert_array_equal(again.draws["weights"], posterior.draws["weights"])


def test_entries_that_cannot_vary_do_not_fail_the_diagnostics(counts):
    def prior(backend, data):
        backend.sample("factor", backend.dist.LKJCholesky(2, 3.0))
        return counts.program.prior(backend, data)

    assert (
        NUTS().fit(replace(counts.program, prior=prior), counts.data, seed=0).diagnostics.r_hat
        < 1.01
    )


def test_short_chains_are_reported(conjugate):
    with pytest.warns(ConvergenceWarning, match=r"effective sample size.*NUTS\(draws=40"):
        NUTS(draws=20, warmup=5).fit(conjugate.program, conjugate.data, seed=0)


def test_a_density_that_is_never_finite_is_refused(conjugate):
    with pytest.raises(ValueError, match="not finite at the starting point"):
        NUTS().fit(conjugate.program, {**conjugate.data, "y": np.full(60, np.nan)}, seed=0)


def test_an_interrupt_stops_the_chains(conjugate, monkeypatch, request):
    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    done = []

    def advance(steps):
        done.append(steps)
        if len(done) == 10:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(nuts, "progress", lambda *_: nullcontext(advance))
    with pytest.raises(KeyboardInterrupt):
        NUTS(draws=200_000, warmup=1, chains=1).fit(conjugate.program, conjugate.data, seed=0)
    assert sum(done) < 200_000


def test_a_large_array_is_neither_copied_nor_transposed(logit):
    compiled = kernel.prepare_kernel(logit.program, logit.data, None, "cpu", 4, 10, None).executable
    results = re.findall(r"= f64\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
    size = logit.data["x"].size
    operations = {op for shape, op in results if np.prod([*map(int, shape.split(","))]) == size}
    assert "parameter" in operations
    assert not operations & {"copy", "transpose"}


def test_the_metric_of_a_gaussian_is_exact_from_few_draws(conjugate):
    positions = np.random.default_rng(0).normal(size=(2, 8, 5))
    root = whitening(positions, positions @ np.linalg.inv(conjugate.covariance), dense=True)
    np.testing.assert_allclose(root.T @ root, conjugate.covariance, atol=1e-5)


def test_our_tuner_has_the_layout_of_numpyros_dual_averaging():
    """NumPyro does not document its state, which warm-up builds and reads by position."""
    start, update = dual_averaging()
    ours, theirs = _tuner(-1.0), start(-1.0 + np.log(4))
    for gradient in (0.3, -0.1):
        ours, theirs = update(gradient, ours), update(gradient, theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    # The first entry is the latest log step, and the second its running average.
    latest, average = update(-0.5, ours)[:2]
    assert ours[1] < average < latest


def test_compiler_options_that_xla_lacks_are_told_from_those_it_has():
    assert not jax_runtime._xla_knows("xla_long_gone", True)
    assert jax_runtime._xla_knows("xla_backend_optimization_level", 1)
