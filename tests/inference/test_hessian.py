"""The structured derivatives against torch's dense ones."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pytest
import torch

from bpd_inference.laplace.density import TorchDensity
from bpd_inference.laplace.hessian import RowExpansion
from bpd_models.backend import Program, torch_ops


@dataclass(frozen=True)
class Mixture:
    """Row fields that are free, constant or broadcast, and a long shared field."""

    ops: Any
    loc: Any
    scale: Any
    size: Any
    centres: Any
    row_fields: ClassVar = ("loc", "scale", "size")

    def log_prob(self, y):
        xp = self.ops.xp
        z = ((y - self.loc) * self.size / self.scale)[..., None] - self.centres
        terms = self.ops.logsumexp(-0.5 * z**2, -1) - xp.log(self.scale)
        return terms if y.ndim == 1 else xp.sum(terms, axis=-1)


@dataclass(frozen=True)
class Product:
    parts: tuple[Mixture, ...]
    row_fields: ClassVar = ()

    def log_prob(self, y):
        return sum(part.log_prob(y) for part in self.parts)


def _prior(backend, data):
    dist, outputs = backend.dist, data["y"].shape[1:]
    spread = backend.sample("spread", dist.HalfNormal(1.0))
    noise = backend.sample("noise", dist.LogNormal(0.0, 1.0).expand(outputs).to_event(len(outputs)))
    with backend.plate("knot", 2):
        warp = backend.sample("warp", dist.Normal(0.0, 1.0))
    raw = backend.sample("raw", dist.Normal(0.0, 1.0).expand([3, *outputs]).to_event())
    shares = backend.sample("shares", dist.Dirichlet(torch.ones(3, dtype=torch.float64)))
    backend.factor("pull", -(warp**4).sum())
    return {"weights": raw * spread, "noise": noise, "warp": warp, "shares": shares}


def _likelihood(ops, parameters, data):
    loc, scale = data["x"] @ parameters["weights"], parameters["noise"]
    if data["case"] == "heteroscedastic":
        scale = scale * (1 + loc**2)
    if data["case"] == "no free rows":
        loc = data["y"] / 2
    grid = torch.linspace(-1, 1, 7, dtype=torch.float64)
    centres = parameters["warp"][0] * grid + parameters["warp"][1] ** 2 * grid**3
    mixture = Mixture(ops, loc, scale, data["size"], centres * parameters["shares"][0])
    return Product((mixture, replace(mixture, loc=-loc))) if data["case"] == "nested" else mixture


@pytest.mark.parametrize(
    "case", ["broadcast", "heteroscedastic", "vector", "no free rows", "nested"]
)
def test_derivatives_equal_the_dense_ones(case, monkeypatch):
    monkeypatch.setattr("bpd_inference.laplace.density._CPU_BLOCK", 7)
    monkeypatch.setattr("bpd_inference.laplace.hessian._BATCH", 1)
    rng = np.random.default_rng(0)
    y = rng.normal(size=(17, 5) if case == "vector" else 17)
    data = {"x": rng.normal(size=(17, 3)), "y": y, "size": 1 + rng.random(y.shape), "case": case}
    density = TorchDensity(
        Program(_prior, _likelihood, scales=("spread", "noise")), data, "cpu", None
    )

    def dense(point):
        parameters, sites, jacobians = density._run(density.layout.split(point))
        likelihood = _likelihood(torch_ops(), parameters, density._data)
        log_prior = sum(sites.log_densities().values())
        return -log_prior - sum(jacobians) - likelihood.log_prob(density._data["y"]).sum()

    size = len(density.start)
    point = torch.tensor(0.5 * rng.normal(size=size), requires_grad=True)
    directions = torch.tensor(rng.normal(size=(11, size)))
    hessian = torch.autograd.functional.hessian(dense, point, create_graph=True)
    (third,) = torch.autograd.grad((directions @ hessian * directions).sum() / 2, point)
    (gradient,) = torch.autograd.grad(dense(point), point)

    found = RowExpansion(density, point)
    assert found.value == pytest.approx(dense(point).item())
    assert density.value_and_gradient(point)[0] == pytest.approx(found.value)
    torch.testing.assert_close(found.gradient, gradient)
    torch.testing.assert_close(density.value_and_gradient(point)[1], gradient)
    torch.testing.assert_close(found.hessian_times(directions), directions @ hessian.detach())
    torch.testing.assert_close(found.trace_gradient(directions), third)


def test_only_sites_that_bypass_the_rows_are_shared(hierarchical):
    density = TorchDensity(hierarchical.program, hierarchical.data, "cpu", None)
    assert density.shared.tolist() == [21]
