"""Devices for the tests: a real GPU where there is one, and a stand-in everywhere."""

import os

import pytest

# JAX's stand-in for a GPU is a second CPU device, which has to exist before JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """The argument `device="cuda"`, once for a real GPU and once for a stand-in.

    The stand-in serves code that resolves the argument with `torch_device` or `jax_device`.
    """
    if request.param == "real":
        yield "cuda"
        return
    monkeypatch.syspath_prepend(request.config.rootpath / "tests" / "inference")
    import jax
    from stand_in import second_torch_device

    monkeypatch.setattr("bpd_inference.jax_runtime.gpus", lambda: jax.devices("cpu")[1:])
    monkeypatch.setattr("bpd_models.backend.arrays._torch_gpus", lambda: ("meta", 1))
    with second_torch_device():
        yield "cuda"
