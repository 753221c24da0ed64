"""What every engine promises alike."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pytest
import torch

from bpd_inference import MAP, NUTS, SVI, Laplace, resolve_engine
from bpd_inference.engine import progress

PYRO_ENGINES = pytest.mark.parametrize("name", ["map", "laplace", "svi"])
ALL_ENGINES = pytest.mark.parametrize("name", ["map", "laplace", "svi", "nuts"])


def test_engines_resolve_by_name_or_stand_for_themselves():
    assert [resolve_engine(name) for name in ("MAP", "laplace")] == [MAP(), Laplace()]
    assert resolve_engine(engine := NUTS(draws=7)) is engine
    for wrong in ("mcmc", NUTS, None):
        with pytest.raises(ValueError, match="must be one of 'map', 'laplace', 'svi', 'nuts'"):
            resolve_engine(wrong)


@pytest.mark.parametrize(
    ("engine", "option", "value"),
    [
        (NUTS, "chains", 0),
        (NUTS, "target_accept", 1),
        (Laplace, "draws", 2.5),
        (SVI, "learning_rate", 0),
    ],
)
def test_bad_options_are_named(engine, option, value):
    with pytest.raises(ValueError, match=option):
        engine(**{option: value})


@ALL_ENGINES
def test_an_unknown_site_in_init_is_named(name, counts):
    with pytest.raises(ValueError, match=r"init names \['rat'\].*only \['rate'\]"):
        resolve_engine(name).fit(counts.program, counts.data, seed=0, init={"rat": 1.0})


@ALL_ENGINES
@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda:99", "CUDA"), ("tpu", "must be"), ("cuda:x", "must be"), (0, "must be")],
)
def test_a_device_that_is_not_there_is_refused(name, device, message, counts):
    with pytest.raises(ValueError, match=message):
        resolve_engine(name).check_device(device)
    with pytest.raises(ValueError, match=message):
        resolve_engine(name).fit(counts.program, counts.data, seed=0, device=device)


@PYRO_ENGINES
def test_a_density_that_is_never_finite_is_refused(name, conjugate):
    data = {**conjugate.data, "y": np.full(60, np.nan)}
    with pytest.raises(ValueError, match="not finite at the starting point"):
        resolve_engine(name).fit(conjugate.program, data, seed=0)


@ALL_ENGINES
def test_weights_multiply_the_log_likelihood_and_zero_drops_a_row(name, conjugate):
    x, y = conjugate.data["x"], conjugate.data["y"]
    weight = np.resize([0, 0.5, 4], len(y))
    covariance = np.linalg.inv(x.T * weight @ x + np.eye(5))
    mean, sd = covariance @ (x.T * weight) @ y, np.sqrt(np.diag(covariance))
    data = {**conjugate.data, "y": np.where(weight > 0, y, np.inf), "weight": weight}
    draws = resolve_engine(name).fit(conjugate.program, data, seed=0).draws["weights"]
    np.testing.assert_allclose((draws.mean((0, 1)) - mean) / sd, 0, atol=0.08)
    if name != "map":
        np.testing.assert_allclose(draws.std((0, 1)), sd, rtol=4 / np.sqrt(1000))


@PYRO_ENGINES
def test_fits_touch_no_shared_state_and_run_in_two_threads(name, counts):
    def fit(seed):
        with torch.inference_mode():
            return resolve_engine(name).fit(counts.program, counts.data, seed=seed).draws["rate"]

    state = torch.get_rng_state()
    with pyro.poutine.trace() as outer:
        alone = fit(0)
    with ThreadPoolExecutor(2) as pool:
        same, other = pool.map(fit, [0, 1])
    np.testing.assert_array_equal(same, alone)
    assert np.array_equal(other, alone) == (name == "map")
    assert not outer.trace.nodes
    assert not pyro.get_param_store().keys()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32


def test_nuts_needs_no_torch_and_the_package_neither_stack():
    code = (
        "import sys, bpd_inference; assert not {'torch', 'jax', 'xarray'} & set(sys.modules);"
        "import bpd_inference.nuts.chains; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Sampling", 2) as advance:
        advance(1)
    assert ("Sampling" in stream.getvalue()) == terminal


def test_one_bar_shows_at_a_time_and_an_error_frees_the_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(KeyboardInterrupt), progress("Outer"), progress("Inner"):
        raise KeyboardInterrupt
    with progress("Later"):
        pass
    shown = [label in stream.getvalue() for label in ("Outer", "Inner", "Later")]
    assert shown == [True, False, True]
