"""The score model of format 1, on standardised labels.

    p(y | score)  ∝  f((g(y) − loc) / scale) · prior(y)
    loc = (1 + σ²) · h(offset + gain · score + weights · features)

f is Huber's density. g and h are increasing, with slopes that change at three knots, and the term
σ² h levels off at a few σ. For a bag of N samples, of which a typical bag has N₀, the variance is
σ² (1 − ρ + ρ N₀/N) exp(doubt_effect · doubt), where ρ is the "sampling_share". The row "doubt" is
a centred prediction of the score's error. The names of rows and parameters are those in the files.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array, Backend, Data, Ops, Parameters, Program
from bpd_models.likelihoods.joint import Joint, Shares
from bpd_prob.archive.format1.likelihood import HuberFamily, WarpedLikelihood

PRIORS = {
    "units": "standard deviations of the label",
    "noise": "LogNormal(log σ₀, 0.3 + 1.2 / (1 + σ₀²)), σ₀ being the first stage's estimate",
    "offset": "Normal(0, 1)",
    "gain": "Normal(1, 0.7), bent smoothly to stay positive",
    "bends": "Normal(0, 0.7)",
    "score_bends": "Normal(0, 0.5)",
    "doubt_effect": "Normal(0, 0.5)",
}
BAG_PRIORS = PRIORS | {
    "sampling_share": "Beta(1, 1)",
    "weights": "Normal(0, scale chosen by the marginal likelihood)",
}
ORIGIN = {"score model": "that of bpd-prob 0.1, which saved it; fit again for the current one"}

_REACH = 2.5
# A Fibonacci lattice of 13 points with stride 8, and the draws that are averaged over it.
_LATTICE, _STRIDE, _SPLIT_DRAWS = 13, 8, 4


def _table_prior(backend: Backend, data: Data) -> dict[str, Array]:
    xp, dist, sample = backend.ops.xp, backend.dist, backend.sample
    guess = data["noise_guess"]
    zero, zeros = xp.zeros_like(guess), xp.zeros_like(data["evidence"].knots)
    noise = sample("noise", dist.LogNormal(xp.log(guess), 0.3 + 1.2 / (1 + guess**2)))
    change = sample("gain_raw", dist.Normal(zero, 0.7))
    return {
        "noise": noise,
        "offset": sample("offset", dist.Normal(zero, 1.0)),
        "gain": backend.deterministic("gain", backend.ops.softplus(6 * (1 + change)) / 6),
        "bends": sample("bends", dist.Normal(zeros, 0.7).to_event(1)),
        "score_bends": sample("score_bends", dist.Normal(zeros, 0.5).to_event(1)),
        "doubt_effect": sample("doubt_effect", dist.Normal(zero, 0.5)),
    }


def _bag_prior(backend: Backend, data: Data) -> Parameters:
    one = backend.ops.xp.ones_like(data["noise_guess"])
    return _table_prior(backend, data) | {
        "sampling_share": backend.sample("sampling_share", backend.dist.Beta(one, one)),
        "weights": data["basis"].sample_weights(backend, "weights", data["weight_scale"]),
    }


def table_likelihood(
    ops: Ops, parameters: Parameters, data: Data, inflation: Array = 1.0, measured: Array = 0.0
) -> WarpedLikelihood:
    """`inflation` multiplies each row's σ², and `measured` is added to its score."""
    noise, offset, gain, doubt_effect = (
        parameters[name][..., None] for name in ("noise", "offset", "gain", "doubt_effect")
    )
    evidence, bends = data["evidence"], parameters["bends"]
    variance = noise**2 * inflation * ops.xp.exp(doubt_effect * data["doubt"])
    score = offset + measured + gain * data["score"] * (1 + variance) / (1 + noise**2)
    shrunk = evidence.warp(ops, score, bends + parameters["score_bends"])
    undone = noise**2 * shrunk
    excess = undone**2 / (_REACH**2 * (noise**2 + variance))
    loc = shrunk + undone / ops.xp.sqrt(ops.xp.sqrt(1 + excess**2))
    scale = ops.xp.sqrt((variance + data["least_variance"]) / HuberFamily(evidence.k).variance)
    return WarpedLikelihood(ops, loc, scale, bends, evidence)


def _bag_likelihood(ops: Ops, parameters: Parameters, data: Data) -> WarpedLikelihood:
    inflation = 1 + parameters["sampling_share"][..., None] * (data["inverse_size"] - 1)
    measured = parameters["weights"] @ data["features"].T
    return table_likelihood(ops, parameters, data, inflation, measured)


_DIMS = {"bends": ("knot",), "score_bends": ("knot",)}
TABLE_PROGRAM = Program(_table_prior, table_likelihood, _DIMS)
BAG_PROGRAM = Program(
    _bag_prior, _bag_likelihood, _DIMS | {"weights": ("direction",), "weights_raw": ("direction",)}
)


def bag_variance_parts(draws: Parameters, data: Data) -> Array:
    """A bag's predictive variance [3, n], split into label noise, weights and bag sampling.

    Label noise is what an endless bag would leave. Given the label, that bag's location lies
    between g(y) and the observed one, and is averaged over by a lattice rule.
    """
    mean, variance = _bag_likelihood(NUMPY, draws, data).moments()
    draws = {name: values[:_SPLIT_DRAWS] for name, values in draws.items()}
    seen = _bag_likelihood(NUMPY, draws, data)
    scale = _bag_likelihood(NUMPY, draws, {**data, "inverse_size": 0 * data["inverse_size"]}).scale
    kept, left = (scale / seen.scale) ** 2, np.zeros_like(seen.loc)
    spread = scale * np.sqrt(HuberFamily(seen.evidence.k).variance * (1 - kept))
    for point in range(_LATTICE):
        u, v = (point + 0.5) / _LATTICE, (_STRIDE * point % _LATTICE + 0.5) / _LATTICE
        truth = seen.evidence.warp(NUMPY, seen.summary.quantile(np.array(u)), seen.bends)
        loc = truth + kept * (seen.loc - truth) + spread * special.ndtri(v)
        left += replace(seen, loc=loc, scale=scale).moments()[1] / _LATTICE
    within = variance.mean(axis=0)
    noise = within * np.minimum(left.sum(axis=0) / variance[:_SPLIT_DRAWS].sum(axis=0), 1.0)
    return np.stack([noise, mean.var(axis=0), within - noise])


def suffixed(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One mapping for vector labels, in which the d-th label's names end in `_d`."""
    return {f"{name}_{d}": value for d, part in enumerate(parts) for name, value in part.items()}


def unsuffixed(merged: Mapping[str, Any], d: int) -> dict[str, Any]:
    """The d-th part of what `suffixed` made."""
    ending = f"_{d}"
    return {k.removesuffix(ending): value for k, value in merged.items() if k.endswith(ending)}


@cache
def vector_program(count: int) -> Program:
    """A copy of the bag program for each label. The data may hold a correlation and a simplex."""

    def prior(backend: Backend, data: Data) -> Parameters:
        return suffixed(
            _bag_prior(_numbered(backend, d), unsuffixed(data, d)) for d in range(count)
        )

    def likelihood(ops: Ops, parameters: Parameters, data: Data) -> Any:
        parts = (
            _bag_likelihood(ops, unsuffixed(parameters, d), unsuffixed(data, d))
            for d in range(count)
        )
        joint = Joint(ops, tuple(parts), data.get("correlation"))
        return Shares(ops, joint, data["simplex"]) if "simplex" in data else joint

    dims = suffixed(
        {name: tuple(f"{axis}_{d}" for axis in axes) for name, axes in BAG_PROGRAM.dims.items()}
        for d in range(count)
    )
    return Program(prior, likelihood, dims)


def _numbered(backend: Backend, d: int) -> Backend:
    def rename(primitive: Any) -> Any:
        return lambda name, value: primitive(f"{name}_{d}", value)

    return replace(
        backend, sample=rename(backend.sample), deterministic=rename(backend.deterministic)
    )
