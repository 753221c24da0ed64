"""The score model of the two recommended estimators, on standardised labels.

A first stage gives each example an out-of-sample `score`, an estimate of its label under the
training prior. Such an estimate has been shrunk toward the mean by about 1 / (1 + σ²), so the
evidence's location undoes that:

    loc = (1 + σ²) · h(offset + gain · score),    h = g with further bends

Written so, the parameters stay well conditioned from exact scores (σ → 0) to useless ones
(σ → ∞, where the evidence is flat and the prediction is the label prior). The term σ² h levels off
at a few σ, or one freak value of a weak score would be magnified into a label far from all others.

For a bag of N samples, with N₀ a typical size and ρ the share of the variance due to sampling,

    σ_i² = σ² (1 − ρ + ρ N₀/N) · exp(doubt_effect · doubt_i)

and the argument of h gains weights on the bag's embedding. An embedding is an unshrunk
measurement, so small bags are pulled toward the prior by their larger σ_i alone.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array, Backend, Data, Ops, Parameters, Program
from bpd_models.likelihoods.score import ScoreLikelihood

PRIORS = {
    "noise": "LogNormal(log σ₀, 0.3 + 1.2 / (1 + σ₀²)), σ₀ being the first stage's estimate",
    "offset": "Normal(0, 1)",
    "gain": "Normal(1, 0.7), bent smoothly to stay positive",
    "bends": "Normal(0, 0.7)",
    "score_bends": "Normal(0, 0.5)",
    "doubt_effect": "Normal(0, 0.5)",
    "sampling_share": "Beta(1, 1)",
    "weights": "Normal(0, scale chosen by the evidence)",
}
"""The priors below in words, for summaries."""

_REACH = 2.5
# A Fibonacci lattice: 13 points with stride 8.
_LATTICE = 13
_SPLIT_DRAWS = 4


def _score_prior(backend: Backend, data: Data) -> dict[str, Array]:
    xp, dist, sample = backend.ops.xp, backend.dist, backend.sample
    guess = data["noise_guess"]
    zero, zeros = xp.zeros_like(guess), xp.zeros_like(data["evidence"].warp.knots)
    # A large σ barely shows in the likelihood, so there the score's own spread must pin it down.
    noise = sample("noise", dist.LogNormal(xp.log(guess), 0.3 + 1.2 / (1 + guess**2)))
    # Not log-normal: the likelihood is near normal in the gain itself, and so Laplace is accurate.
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
    return _score_prior(backend, data) | {
        "sampling_share": backend.sample("sampling_share", backend.dist.Beta(one, one)),
        "weights": data["basis"].sample_weights(backend, "weights", data["weight_scale"]),
    }


def _evidence(
    ops: Ops, parameters: Parameters, data: Data, inflation: Array, measured: Array
) -> ScoreLikelihood:
    """`inflation` multiplies each row's σ², and `measured` is added to its score unshrunk."""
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
    scale = ops.xp.sqrt((variance + data["least_variance"]) / evidence.family.variance)
    return ScoreLikelihood(ops, loc, scale, bends, evidence)


def _score_likelihood(ops: Ops, parameters: Parameters, data: Data) -> ScoreLikelihood:
    return _evidence(ops, parameters, data, inflation=1.0, measured=0.0)


def _bag_likelihood(ops: Ops, parameters: Parameters, data: Data) -> ScoreLikelihood:
    inflation = 1 + parameters["sampling_share"][..., None] * (data["inverse_size"] - 1)
    # In this order XLA does not transpose the features for every gradient.
    weights = ops.xp.moveaxis(parameters["weights"], -1, 0)
    measured = ops.xp.moveaxis(data["features"] @ weights, 0, -1)
    return _evidence(ops, parameters, data, inflation, measured)


def variance_parts(draws: Parameters, data: Data) -> Array:
    """A bag's predictive variance [3, n], split into label noise, weights and bag sampling.

    Label noise is what an endless bag would leave. Given the label, that bag's location lies
    between g(y) and the observed one, by the two noises' shares of the variance; it is averaged
    over by a lattice rule that treats both noises as normal.
    """
    mean, variance = _bag_likelihood(NUMPY, draws, data).moments()
    # The split between the two noises hardly varies with the draw.
    draws = {name: values[:_SPLIT_DRAWS] for name, values in draws.items()}
    seen = _bag_likelihood(NUMPY, draws, data)
    scale = _bag_likelihood(NUMPY, draws, {**data, "inverse_size": 0 * data["inverse_size"]}).scale
    kept, left = (scale / seen.scale) ** 2, np.zeros_like(seen.loc)
    spread = scale * np.sqrt(seen.evidence.family.variance * (1 - kept))
    for point in range(_LATTICE):
        u, v = (point + 0.5) / _LATTICE, (8 * point % _LATTICE + 0.5) / _LATTICE
        truth = seen.evidence.warp(NUMPY, seen.quantile(np.full(left.shape, u)), seen.bends)
        loc = truth + kept * (seen.loc - truth) + spread * special.ndtri(v)
        left += replace(seen, loc=loc, scale=scale).moments()[1] / _LATTICE
    within = variance.mean(axis=0)
    noise = within * np.minimum(left.sum(axis=0) / variance[:_SPLIT_DRAWS].sum(axis=0), 1.0)
    return np.stack([noise, mean.var(axis=0), within - noise])


_DIMS = {"bends": ("knot",), "score_bends": ("knot",)}

SCORE = Program(_score_prior, _score_likelihood, _DIMS)
"""Rows: `score` and `doubt` [n], the latter a centred covariate of the log variance, or zeros.
Constants: `evidence`, `noise_guess`, and `least_variance`, which is added to every σ_i²."""

BAG_SCORE = Program(
    _bag_prior, _bag_likelihood, _DIMS | {"weights": ("direction",), "weights_raw": ("direction",)}
)
"""Also rows `inverse_size` = N₀/N [n] and centred `features` [n, r], and constants `basis` and
`weight_scale`."""
