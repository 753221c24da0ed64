"""Bayesian linear regression: the program of `BLR` and `RBFNetwork`.

    b ~ Normal,  σ ~ HalfNormal,  ρ ~ LogNormal,  w ~ Normal(0, ρ² + ρ₀²)
    y_i ~ Normal(b + x_i·w, σ²)

Its data are "features" [n, d], already less the centre of "basis"; "priors", a `LinearPriors`;
and "outputs", which is None for labels [n] and D for labels [n, D]. An optional "label_std", in the
shape of the labels, is their known measurement error, and adds to the variance.
"""

from dataclasses import dataclass
from typing import Any

from bpd_models.backend import Array, Backend, Data, Ops, Parameters, Program
from bpd_models.likelihoods.normal import DiagonalNormal, Normal
from bpd_models.programs.compression import compress_normal_rows

# The standard deviation of log ρ: collinear features can need weights a thousand times larger
# than independent ones would.
WEIGHT_SCALE_SPREAD = 2.5


@dataclass(frozen=True)
class LinearPriors:
    """The priors' parameters, each a scalar or [D]. A given `noise` or `weight_scale` is fixed.

    `least_weight_scale` ρ₀ allows for effects that are too small for the data to rule out. Without
    it, weak data would drive ρ towards zero, and every effect's interval with it.
    """

    intercept_mean: Array
    intercept_std: Array
    noise_scale: Array
    weight_scale_median: Array
    noise: Array | None = None
    weight_scale: Array | None = None
    least_weight_scale: Array | None = None

    def weights_std(self, scale: Array) -> Array:
        """The prior sd of each weight, given ρ."""
        least = self.least_weight_scale
        return scale if least is None else (scale**2 + least**2) ** 0.5


def linear_prior(backend: Backend, data: Data) -> Parameters:
    """Sample b, σ, ρ and w, the weights in the coordinates of `Basis`."""
    priors, dist, xp = data["priors"], backend.dist, backend.ops.xp
    event = 0 if data["outputs"] is None else 1

    def site(name: str, distribution: Any, fixed: Array | None = None) -> Array:
        if fixed is not None:
            return backend.deterministic(name, fixed)
        return backend.sample(name, distribution.to_event(event))

    intercept = site("intercept", dist.Normal(priors.intercept_mean, priors.intercept_std))
    noise = site("noise", dist.HalfNormal(priors.noise_scale), priors.noise)
    log_normal = dist.LogNormal(xp.log(priors.weight_scale_median), WEIGHT_SCALE_SPREAD)
    scale = site("weight_scale", log_normal, priors.weight_scale)
    std = priors.weights_std(scale)
    weights = data["basis"].sample_weights(backend, "weights", std, data["outputs"])
    return {"intercept": intercept, "noise": noise, "weight_scale": scale, "weights": weights}


def linear_likelihood(ops: Ops, parameters: Parameters, data: Data) -> Normal:
    """Normal(b + x·w, σ²)."""
    loc = linear_mean(parameters, data)
    return normal_labels(ops, loc, each_row(parameters["noise"], data), data)


def linear_mean(parameters: Parameters, data: Data) -> Array:
    """b + x·w, [..., n] or [..., n, D]."""
    intercept = each_row(parameters["intercept"], data)
    return intercept + apply_matrix(data["features"], parameters["weights"], data)


def apply_matrix(matrix: Array, values: Array, data: Data) -> Array:
    """A matrix [m, k] times values [..., k], or [..., k, D] for vector labels."""
    # A sampler's single draw must not meet matrix.T: XLA would transpose it for every gradient,
    # at ten times the cost of the product.
    several_draws = data["outputs"] is None and values.ndim > 1
    return values @ matrix.T if several_draws else matrix @ values


def each_row(value: Array, data: Data) -> Array:
    """A parameter [...] or [..., D] with an axis added for the rows."""
    return value[..., None] if data["outputs"] is None else value[..., None, :]


def normal_labels(ops: Ops, loc: Array, scale: Array, data: Data) -> Normal:
    """The normal likelihood of scalar or vector labels, as they were measured."""
    if "label_std" in data:
        scale = ops.xp.sqrt(scale**2 + data["label_std"] ** 2)
    family = Normal if data["outputs"] is None else DiagonalNormal
    return family(ops, loc, ops.xp.broadcast_to(scale, loc.shape))


# Scalar labels have no "output" axis, so their dims are a prefix of these.
DIMS = {
    "intercept": ("output",),
    "noise": ("output",),
    "weight_scale": ("output",),
    "weights": ("feature", "output"),
    "weights_raw": ("component", "output"),
}
SCALES = ("noise", "weight_scale")

LINEAR = Program(linear_prior, linear_likelihood, DIMS, SCALES, compress=compress_normal_rows)
