"""Linear evidence under the shifted likelihood: the program of `BayesianPD`.

    p(y_i | x_i)  ∝  Normal(y_i; b + x_i·w, σ²) · p_train(y_i),      (b, w) = (1 + σ²) (b′, w′)

Labels are standardised. If they are normal, b′ + x·w′ is the ordinary regression of y on x, which
the data determine whatever σ is. So the priors are put on b′ and w′, and the engines do not have to
follow the curved ridge along which w and σ grow together.

Its data are those of the linear program, and:
- "label_prior": a continuous prior, or a `Grid` for binned vector labels;
- "noise_units": None, or [D] if σ is one number that every dimension multiplies by its unit;
- "own_share" and "knots": see `ShiftedForFitting`. Either may be None.
"""

from typing import Any

from bpd_models.backend import NUMPY, Array, Backend, Data, Likelihood, Ops, Parameters, Program
from bpd_models.likelihoods.boxes import Boxes, Grid
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.likelihoods.shifted_shortcuts import ShiftedForFitting
from bpd_models.programs.linear import DIMS, WEIGHT_SCALE_SPREAD, each_row, linear_mean

# Labels that the features give exactly would otherwise drive σ down into rounding error.
LEAST_NOISE = 1e-6


def shifted_prior(backend: Backend, data: Data) -> Parameters:
    """EncodedSample b′, σ, ρ and w′ ~ Normal(0, ρ²), and derive the evidence's b and w."""
    priors, dist, xp = data["priors"], backend.dist, backend.ops.xp

    def site(name: str, distribution: Any) -> Array:
        return backend.sample(name, distribution.to_event(len(distribution.batch_shape)))

    if priors.noise is not None:
        noise = backend.deterministic("noise", priors.noise)
    elif (units := data["noise_units"]) is None:
        noise = site("noise", dist.HalfNormal(priors.noise_scale))
    else:
        shared = site("shared_noise", dist.HalfNormal(xp.mean(priors.noise_scale / units)))
        noise = backend.deterministic("noise", shared * units)
    if priors.weight_scale is not None:
        scale = backend.deterministic("weight_scale", priors.weight_scale)
    else:
        median = xp.log(priors.weight_scale_median)
        scale = site("weight_scale", dist.LogNormal(median, WEIGHT_SCALE_SPREAD))
    intercept = site("train_intercept", dist.Normal(priors.intercept_mean, priors.intercept_std))
    weights = data["basis"].sample_weights(backend, "train_weights", scale, data["outputs"])
    gain = 1 + noise**2
    return {
        "intercept": backend.deterministic("intercept", gain * intercept),
        "weights": backend.deterministic("weights", gain * weights),
        "noise": noise,
        "weight_scale": scale,
    }


def evidence(parameters: Parameters, data: Data) -> tuple[Array, Array]:
    """The evidence's location [..., n] or [..., n, D], and its scale, shared by the rows."""
    noise = (parameters["noise"] ** 2 + LEAST_NOISE**2) ** 0.5
    return linear_mean(parameters, data), each_row(noise, data)


def shifted_likelihood(ops: Ops, parameters: Parameters, data: Data) -> Likelihood:
    """Evidence × the training prior.

    NumPy serves simulation and model comparison, which need the exactly normalised density and
    no gradients, so it takes none of the shortcuts.
    """
    (loc, scale), prior = evidence(parameters, data), data["label_prior"]
    if isinstance(prior, Grid):
        return Boxes(ops, loc, scale, prior)
    if ops is NUMPY:
        return Shifted(ops, loc, scale, prior)
    return ShiftedForFitting(ops, loc, scale, prior, data["own_share"], data["knots"])


SHIFTED = Program(
    shifted_prior,
    shifted_likelihood,
    dims={
        **{name: DIMS[name] for name in ("intercept", "weights", "noise", "weight_scale")},
        **{f"train_{name}": DIMS[name] for name in ("intercept", "weights", "weights_raw")},
    },
    scales=("noise", "shared_noise", "weight_scale"),
)
