"""Small programs whose posteriors are known."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import pytest
from scipy import special, stats

from bpd_models.backend import Program, Quadratic


@dataclass(frozen=True)
class Gaussian:
    ops: Any
    loc: Any
    scale: Any
    row_fields: ClassVar = ("loc", "scale")

    def log_prob(self, y):
        xp = self.ops.xp
        terms = -0.5 * ((y - self.loc) / self.scale) ** 2 - xp.log(self.scale * (2 * np.pi) ** 0.5)
        return terms if y.ndim == 1 else xp.sum(terms, axis=-1)


@dataclass(frozen=True)
class Poisson:
    ops: Any
    log_rate: Any
    row_fields: ClassVar = ("log_rate",)

    def log_prob(self, y):
        return y * self.log_rate - self.ops.xp.exp(self.log_rate) - self.ops.lgamma(y + 1)


def _weights(backend, data, scale):
    prior = backend.dist.Normal(0.0, scale).expand([data["x"].shape[1]]).to_event(1)
    return backend.sample("weights", prior)


def _conjugate_prior(backend, data):
    weights = _weights(backend, data, 1.0)
    total = backend.deterministic("total", backend.ops.xp.sum(weights))
    return {"weights": weights, "total": total, "noise": data["noise"]}


def _hierarchical_prior(backend, data):
    weight_scale = backend.sample("weight_scale", backend.dist.HalfNormal(1.0))
    noise = backend.sample("noise", backend.dist.HalfNormal(2.0))
    return {"weights": _weights(backend, data, weight_scale), "noise": noise}


def _linear(ops, parameters, data):
    return Gaussian(ops, parameters["weights"] @ data["x"].T, parameters["noise"][..., None])


def _counts_prior(backend, data):
    return {"rate": backend.sample("rate", backend.dist.LogNormal(0.0, 1.0))}


def _counts(ops, parameters, data):
    return Poisson(ops, ops.xp.log(parameters["rate"][..., None] * data["exposure"]))


@dataclass(frozen=True)
class Choice:
    ops: Any
    logits: Any
    row_fields: ClassVar = ("logits",)

    def log_prob(self, y):
        return self.ops.xp.sum(self.logits * y, axis=-1) - self.ops.logsumexp(self.logits, -1)


def _choice_prior(backend, data):
    normal = backend.dist.Normal(0.0, 1.0)
    return {
        "first": backend.sample("first", normal),
        "rest": backend.sample("rest", normal.expand([data["x"].shape[-1] - 1]).to_event(1)),
    }


def _choice(ops, parameters, data):
    theta = ops.xp.concat([parameters["first"][None], parameters["rest"]])
    return Choice(ops, data["x"] @ theta)


def _choice_quadratic(data):
    """By Newton's method, with the sites in another order than the prior's."""
    x, y = np.roll(data["x"], -1, axis=-1), data["y"]
    theta = np.zeros(x.shape[-1])
    for _ in range(10):
        log_p = special.log_softmax(x @ theta, axis=-1)
        centred = x - np.einsum("nc,nck->nk", np.exp(log_p), x)[:, None]
        precision = np.tensordot(centred.T * np.exp(log_p.T), centred, ([2, 1], [0, 1]))
        precision += np.eye(len(theta))
        theta = theta + np.linalg.solve(precision, np.einsum("nc,nck->k", y, centred) - theta)
    log_joint = np.sum(y * log_p) + stats.norm.logpdf(theta).sum()
    return Quadratic({"rest": theta[:-1], "first": theta[-1]}, precision, log_joint, 10)


@pytest.fixture(scope="session")
def logit():
    """A conditional logit on features of very different scales, which gives its own quadratic."""
    rng = np.random.default_rng(0)
    units = np.array([1.0, 1e3, 30.0])
    x = (rng.normal(size=(300, 4, 3)) + rng.normal(size=(300, 4, 1))) * units
    chosen = (x @ (0.3 / units) + rng.gumbel(size=(300, 4))).argmax(axis=1)
    program = Program(_choice_prior, _choice, quadratic=_choice_quadratic)
    return SimpleNamespace(program=program, data={"x": x, "y": np.eye(4)[chosen]})


def _regression(n, d, weight_scale, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    y = x @ rng.normal(0, weight_scale, d) + rng.normal(size=n)
    return {"x": x, "y": y}


@pytest.fixture(scope="session")
def gaussian():
    return Gaussian


@pytest.fixture(scope="session")
def conjugate():
    """Linear regression on correlated features with known noise."""
    data = {**_regression(60, 5, 1.0, 0), "noise": np.float64(1.0)}
    x, y = data["x"], data["y"]
    covariance = np.linalg.inv(x.T @ x + np.eye(5))
    return SimpleNamespace(
        program=Program(_conjugate_prior, _linear, dims={"weights": ("feature",)}),
        data=data,
        mean=covariance @ x.T @ y,
        covariance=covariance,
        log_evidence=stats.multivariate_normal(cov=x @ x.T + np.eye(60)).logpdf(y),
    )


@pytest.fixture(scope="session")
def hierarchical():
    """Centred weights, whose joint density grows without bound as their scale goes to zero."""
    data = _regression(80, 20, 0.2, 1)
    values, vectors = np.linalg.eigh(data["x"] @ data["x"].T)
    rotated = vectors.T @ data["y"]

    def log_marginal(logs):
        """The exact log density of the labels and of (log weight_scale, log noise)."""
        weight_scale, noise = np.exp(logs)
        fit = stats.norm.logpdf(rotated, scale=np.sqrt(weight_scale**2 * values + noise**2)).sum()
        prior = stats.halfnorm.logpdf([weight_scale, noise], scale=[1, 2]).sum()
        return fit + prior + np.sum(logs)

    program = Program(_hierarchical_prior, _linear, scales=("weight_scale", "noise"))
    return SimpleNamespace(program=program, data=data, log_marginal=log_marginal)


@pytest.fixture(scope="session")
def counts():
    """A Poisson rate from few counts, with the moments of its logarithm by quadrature."""
    data = {"exposure": np.array([1.0, 2.0, 0.5]), "y": np.array([1.0, 3.0, 0.0])}
    grid = np.linspace(-6, 4, 4001)
    log_density = stats.norm.logpdf(grid) + 4 * grid - 3.5 * np.exp(grid)
    mass = np.exp(log_density) / np.exp(log_density).sum()
    mean = mass @ grid
    return SimpleNamespace(
        program=Program(_counts_prior, _counts),
        data=data,
        mode=grid[mass.argmax()],
        mean=mean,
        sd=np.sqrt(mass @ (grid - mean) ** 2),
    )
