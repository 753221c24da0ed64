"""Labels that are the mean or the sum of unseen outcomes: the program of `AggregateRegressor`.

The people of area i who have the features φ_c form a cell, which holds the share s_ic of them.

    μ_ic = link⁻¹(b + w·φ_ic)                       the cell's mean outcome over all such areas
    r_ic = μ_ic + a(μ_ic) Σ_q τ_q z_cq e_iq         its mean in this area, with e_iq ~ Normal(0, 1)
    label_i ∝ Σ_c s_ic r_ic + the noise of individual outcomes

z holds a constant and the features themselves, so e holds an area effect and area-by-group effects.
Their size follows a(μ) ∝ V(μ)^λ, where V is the family's variance function. They are integrated
out: the label is normal, beta-binomial or negative binomial, with the mean and variance that they
imply.

Every parameter has an axis for K outputs. These are the labels of a normal vector or, for shares,
the chance of each class but the last among the people who chose none of the classes before it.

The rows are "shares" [n, C], the cells' "features" [n, C, F] and "effects" z [n, C, Q], the
"area_features" [n, A], the vectors "sizes", "trials" and "unit", and "label_variance" [n, K]. The
constants are an `OutcomeFamily`, the `AggregatePriors`, the covariance "within" a cell of the
people's own features, and the "population": the shares, mean features and mean effects of the cells
of all areas together.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from bpd_models.backend import Array, Backend, Data, Likelihood, Ops, Parameters, Program
from bpd_models.likelihoods.normal import DiagonalNormal, Normal
from bpd_models.likelihoods.totals import BetaBinomialTotal, NegativeBinomialTotal

# The logit of λ is normal. λ = ½ gives the variance of beta rates, and λ = 1 that of a link's.
_POWER_MEAN, _POWER_SPREAD = 0.5, 1.0
# Keeps rates off their limits, and the gamma functions' arguments within double precision.
_TINY = 1e-9
_INTERCEPT_STEPS = 2


@dataclass(frozen=True, eq=False)
class OutcomeFamily:
    """How outcomes are distributed, and how their mean becomes a standardised label.

    A label is `total` times the mean outcome, and times the area's total weight too if `summed`.
    `centre` [K] is the pooled outcome, and `spread` [K] the unit in which normal outcomes are
    modelled, and `limits` [2, K] their range. `order` lists the labels' columns in the order of the
    outputs. With `counted`, each label stands for a whole number of events. `shift` and `scale`
    standardise the labels.
    """

    name: str
    summed: bool
    counted: bool
    total: float
    order: tuple[int, ...]
    limits: Array
    centre: Array
    spread: Array
    shift: Array
    scale: Array

    @property
    def is_share(self) -> bool:
        return self.name in ("binomial", "multinomial")

    @property
    def is_chain(self) -> bool:
        """Whether the labels are shares of a whole, of which the last is what the others leave."""
        return len(self.order) > self.centre.shape[0]

    def variance(self, mean: Array) -> Array:
        """The variance function V(μ)."""
        if self.name == "normal":
            return 1 + 0 * mean
        return mean * (1 - mean) if self.is_share else mean

    def mean(self, ops: Ops, score: Array, variance: Array) -> Array:
        """The mean of link⁻¹ over normal scores. For the logit it is the probit approximation."""
        xp = ops.xp
        if self.name == "normal":
            return score
        if self.is_share:
            rate = ops.sigmoid(score / xp.sqrt(1 + variance * math.pi / 8))
            return _TINY + (1 - 2 * _TINY) * rate
        return xp.exp(xp.clip(score + variance / 2, -100.0, 100.0))


@dataclass(frozen=True, eq=False)
class AggregatePriors:
    """Normal priors on the intercepts [K] and the weights [K, P], and priors on the scales [K, S].

    The scales are those of `n_blocks` blocks of weights, then those of the area effects, and last
    the noise. Each has a lognormal term with `log_medians` and `spreads` [S]. Labels determine the
    sum of the area effects' and the noise's variances far better than its parts, so these are
    rescaled to a lognormal sum with `total_spread`. `shares` [S] are their parts of it at the
    medians.

    Weight j has the standard deviation `multipliers[j]` times the scale `weight_scales[j]`, and
    effect q has the scale `effect_scales[q]`. `centring` [K, P] is 1 for a weight that is sampled
    directly, and 0 for one that is sampled as a multiple of its scale. It changes no distribution.
    """

    intercept_mean: Array
    intercept_std: Array
    log_medians: Array
    spreads: Array
    total_spread: Array
    shares: Array
    multipliers: Array
    weight_scales: Array
    effect_scales: Array
    centring: Array
    n_blocks: int
    has_noise: bool

    def log_scales(self, ops: Ops, raw: Array) -> Array:
        """From standard normals [..., S + 1], of which the last sets the sum of the variances."""
        xp, own = ops.xp, raw[..., :-1] * self.spreads
        total = xp.sum(self.shares * xp.exp(2 * own), axis=-1, keepdims=True)
        common = self.total_spread * raw[..., -1:] - xp.log(total) / 2
        return self.log_medians + own + xp.sign(self.shares) * common


class Moments(NamedTuple):
    """Of the mean outcome of each row's people, before any label is known.

    It is `mean` [..., K, n], plus `loadings` [..., K, n, Q] times the area's standard normal
    effects, plus independent noise of variance `noise` [..., K, n].
    """

    mean: Array
    loadings: Array
    noise: Array


def aggregate_prior(backend: Backend, data: Data) -> Parameters:
    """Sample the intercepts, the scales, the weights and, unless outcomes are normal, λ."""
    priors, xp = data["priors"], backend.ops.xp

    def normal(name: str, loc: Array, scale: Array) -> Array:
        return backend.sample(name, backend.dist.Normal(loc, scale).to_event(loc.ndim))

    zeros = xp.zeros_like(priors.intercept_mean)
    level = normal("intercept_raw", priors.intercept_mean, priors.intercept_std)
    sites = xp.concat([zeros[:, None] * priors.spreads, zeros[:, None]], axis=1)
    logs = priors.log_scales(backend.ops, normal("scales_raw", sites, 1.0))
    log_std = logs[:, priors.weight_scales] + xp.log(priors.multipliers)
    raw = normal("weights_raw", xp.zeros_like(log_std), xp.exp(priors.centring * log_std))
    derived = {"weights": raw * xp.exp((1 - priors.centring) * log_std)}
    derived["intercept"] = _intercept(backend.ops, level, derived["weights"], data)
    derived |= named_scales(xp.exp(logs), priors)
    if data["family"].name != "normal":
        power = normal("power_raw", zeros + _POWER_MEAN, _POWER_SPREAD)
        derived["power"] = backend.ops.sigmoid(power)
    return {name: backend.deterministic(name, v) for name, v in derived.items()}


def named_scales(scales: Array, priors: AggregatePriors) -> dict[str, Array]:
    """Scales [..., K, S] as the parameters that hold them."""
    named = {
        "weight_scale": scales[..., : priors.n_blocks],
        "area_scale": scales[..., priors.n_blocks : -1],
    }
    return named | ({"noise": scales[..., -1]} if priors.has_noise else {})


def outcome_moments(ops: Ops, parameters: Parameters, data: Data) -> Moments:
    """The rows may be areas, or parts of areas. Normal outcomes are in their modelling units."""
    xp, family, width = ops.xp, data["family"], data["features"].shape[-1]
    of_cells, of_areas = parameters["weights"][..., :width], parameters["weights"][..., width:]
    level = parameters["intercept"][..., None] + _apply(ops, of_areas, data["area_features"])
    score = level[..., None] + _apply(ops, of_cells, data["features"])
    within = _within_cells(ops, of_cells, data)
    rates = family.mean(ops, score, within[..., None, None])
    shares = _shares_at_risk(ops, data["shares"], rates) if family.is_share else data["shares"]
    scales = xp.concat([parameters["weight_scale"], parameters["area_scale"]], axis=-1)
    scales, sizes = scales[..., data["priors"].effect_scales], family.variance(rates)
    if family.name != "normal":
        sizes = xp.exp(parameters["power"][..., None, None] * xp.log(sizes))
        scales = scales * _effect_factor(ops, parameters, scales, data)
    loadings = xp.einsum("...nc,ncq->...nq", shares * sizes, data["effects"])
    mean = xp.sum(shares * rates, axis=-1)
    noise = parameters["noise"][..., None] ** 2 if "noise" in parameters else 0.0
    return Moments(
        mean,
        loadings * scales[..., None, :],
        noise * family.variance(mean) / data["sizes"],
    )


def aggregate_likelihood(ops: Ops, parameters: Parameters, data: Data) -> Likelihood:
    """The distribution of the areas' standardised labels."""
    xp, family = ops.xp, data["family"]
    moments = outcome_moments(ops, parameters, data)
    mean = xp.moveaxis(moments.mean, -2, -1)
    variance = xp.moveaxis(xp.sum(moments.loadings**2, axis=-1) + moments.noise, -2, -1)
    variance = variance + data["label_variance"]
    trials, unit = data["trials"][:, None], data["unit"][:, None]
    if family.name == "normal":
        loc = (unit * (family.centre + family.spread * mean) - family.shift) / family.scale
        scale = unit * family.spread * xp.sqrt(variance) / family.scale
        if family.scale.ndim:
            return DiagonalNormal(ops, loc, scale)
        return Normal(ops, loc[..., 0], scale[..., 0])
    units = trials, unit, family.shift, family.scale
    if family.is_share:
        dispersion = _TINY + variance / family.variance(mean)
        return BetaBinomialTotal(ops, mean, dispersion, *units, family.order)
    return NegativeBinomialTotal(ops, mean, _TINY + variance / mean**2, *units)


def _intercept(ops: Ops, level: Array, weights: Array, data: Data) -> Array:
    """The intercept that gives the training population a mean outcome near link⁻¹(level).

    Labels fix that mean even where they say little about the weights. Were the intercept sampled
    itself, the posterior would lie along a curved ridge.
    """
    xp, family, intercept = ops.xp, data["family"], level
    if family.name == "normal":
        return level
    for _ in range(_INTERCEPT_STEPS if family.is_share else 1):
        mean = (
            _population(ops, {"intercept": intercept, "weights": weights}, data)
            @ data["population"][0]
        )
        intercept = intercept + level - xp.log(mean / (1 - mean) if family.is_share else mean)
    return intercept


def _effect_factor(ops: Ops, parameters: Parameters, scales: Array, data: Data) -> Array:
    """The constant [..., K, 1] in a(μ), given the effects' scales [..., K, Q].

    An area like the training population gets the variance that it would have if everyone had the
    pooled rate and a(μ) = V(μ). The labels' spread then informs the scales, and not the weights.
    """
    xp, family, (shares, _, effects) = ops.xp, data["family"], data["population"]
    variances = family.variance(_population(ops, parameters, data))
    sizes = xp.exp(parameters["power"][..., None] * xp.log(variances))
    plain, actual = (
        xp.sum((scales * (weights @ effects)) ** 2, axis=-1, keepdims=True)
        for weights in (shares, shares * sizes)
    )
    return family.variance(family.centre)[:, None] * xp.sqrt(plain / actual)


def _population(ops: Ops, parameters: Parameters, data: Data) -> Array:
    """The mean outcome [..., K, C] in each cell of the training population."""
    weights, features = parameters["weights"], data["population"][1]
    scores = _apply(ops, weights[..., : features.shape[-1]], features)
    within = _within_cells(ops, weights, data)[..., None]
    return data["family"].mean(ops, parameters["intercept"][..., None] + scores, within)


def _within_cells(ops: Ops, weights: Array, data: Data) -> Array:
    """The variance [..., K] of the score among the people of one cell."""
    own = weights[..., : data["within"].shape[0]]
    return ops.xp.sum((own @ data["within"]) * own, axis=-1)


def _apply(ops: Ops, weights: Array, features: Array) -> Array:
    """Weights [..., K, F] times features [n, ..., F]."""
    return ops.xp.tensordot(weights, features, axes=((weights.ndim - 1,), (features.ndim - 1,)))


def _shares_at_risk(ops: Ops, shares: Array, rates: Array) -> Array:
    """Each cell's share [..., K, n, C] of the people who chose none of the earlier classes."""
    if rates.shape[-3] == 1:
        return shares
    left = [shares + 0 * rates[..., 0, :, :]]
    for k in range(rates.shape[-3] - 1):
        left.append(left[-1] * (1 - rates[..., k, :, :]))
    at_risk = ops.xp.stack(left, axis=-3)
    return at_risk / ops.xp.sum(at_risk, axis=-1, keepdims=True)


DIMS = {
    "intercept": ("output",),
    "intercept_raw": ("output",),
    "weights": ("output", "feature"),
    "weights_raw": ("output", "feature"),
    "scales_raw": ("output", "scale"),
    "weight_scale": ("output", "block"),
    "area_scale": ("output", "effect"),
    "noise": ("output",),
    "power": ("output",),
    "power_raw": ("output",),
}

AGGREGATE = Program(aggregate_prior, aggregate_likelihood, DIMS, ("scales_raw",))
