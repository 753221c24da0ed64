"""Every engine on a GPU, and on a stand-in for one, against the CPU's answer."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from bpd_inference import MAP, NUTS, SVI, Laplace, summarise
from bpd_inference.laplace import marginal
from bpd_inference.nuts import kernel
from bpd_models.backend import torch_device

SHORT_SVI = SVI(draws=50, max_steps=5)
FEW_STEPS = pytest.mark.filterwarnings("ignore:The svi fit has not converged")


def fit_on_both(engine, program, data, device, **options):
    """The fits on the device and on the CPU, having checked that the first ran on the device."""
    on_cpu = set()

    def likelihood(ops, parameters, data):
        on_cpu.add(data["y"].is_cpu)
        return program.likelihood(ops, parameters, data)

    there = engine.fit(
        replace(program, likelihood=likelihood), data, seed=0, device=device, **options
    )
    assert on_cpu == {False}
    return there, engine.fit(program, data, seed=0, device="cpu", **options)


def assert_same_draws(there, here, tolerance=1e-4):
    assert there.draws.keys() == here.draws.keys()
    for name, values in here.draws.items():
        assert type(there.draws[name]) is np.ndarray
        np.testing.assert_allclose(there.draws[name], values, atol=tolerance)
    assert there.diagnostics.converged == here.diagnostics.converged


def test_the_device_does_not_mix_with_the_cpu(cuda):
    remote = torch.tensor([1.0, 2.0], device=torch_device(cuda, work=0))
    assert (2 * remote).cpu().tolist() == [2.0, 4.0]
    with pytest.raises(RuntimeError, match="two devices"):
        remote + torch.ones(2)
    with pytest.raises((TypeError, RuntimeError)):
        remote.numpy()


def test_auto_takes_the_device_only_for_large_work(cuda):
    assert torch_device("auto", work=10) == "cpu" != torch_device("auto", work=1e12)
    assert kernel.jax_device("auto", 10) == jax.devices("cpu")[0] != kernel.jax_device(cuda, 10)
    assert kernel.jax_device("auto", 10**9) == kernel.jax_device(cuda, 10)


@FEW_STEPS
@pytest.mark.parametrize(
    ("engine", "dense_limit"),
    [(MAP(), 100), (Laplace(draws=50), 100), (SHORT_SVI, 0)],
    ids=["map", "laplace", "svi of low rank"],
)
def test_torch_engines_give_the_same_draws(engine, dense_limit, hierarchical, cuda, monkeypatch):
    monkeypatch.setattr(marginal, "DENSE_LIMIT", dense_limit)
    x = 9 * np.linalg.qr(hierarchical.data["x"])[0]
    data = {**hierarchical.data, "x": x, "weight": np.resize([0.0, 1.0, 2.0], 80)}
    assert_same_draws(*fit_on_both(engine, hierarchical.program, data, cuda, init={"noise": 2.0}))


@FEW_STEPS
@pytest.mark.parametrize("engine", [MAP(), SHORT_SVI], ids=["map", "svi"])
def test_a_program_with_a_quadratic_runs_there_when_asked(engine, logit, cuda):
    assert_same_draws(*fit_on_both(engine, logit.program, logit.data, cuda))


@pytest.mark.gpu
def test_a_whole_svi_fit_reaches_the_same_bound(hierarchical):
    there, here = fit_on_both(SVI(), hierarchical.program, hierarchical.data, "cuda")
    assert there.diagnostics.elbo == pytest.approx(here.diagnostics.elbo, abs=0.2)
    assert_same_draws(there, here, tolerance=0.01)


def test_nuts_moves_its_chains_together_and_finds_the_same_posterior(logit, cuda, monkeypatch):
    # So small a budget makes the chains fall out of step within a call.
    monkeypatch.setattr(kernel, "_WORK_PER_CALL", 60 * logit.data["x"].size)
    engine = NUTS(draws=500, warmup=200)
    prepared = kernel.prepare_kernel(
        logit.program, logit.data, logit.program.quadratic(logit.data).mode, cuda, 4, 10, None
    )
    assert prepared.lanes == 4
    assert all(leaf.devices() == {kernel.jax_device(cuda, 0)} for leaf in prepared.leaves)
    there, here = (
        summarise(engine.fit(logit.program, logit.data, seed=0, device=device))
        for device in (cuda, "cpu")
    )
    error = np.sqrt(1 / there["ess"] + 1 / here["ess"])
    np.testing.assert_array_less(np.abs(there["mean"] - here["mean"]) / here["sd"], 4 * error)
    np.testing.assert_allclose(there["sd"], here["sd"], rtol=4 / np.sqrt(700))
