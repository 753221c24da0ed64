"""Linear evidence under the shifted likelihood: the program of `BayesianPD`.

    p(y_i | x_i)  ∝  Normal(y_i; b + x_i·w, σ²) · p_train(y_i),      (b, w) = (1 + σ²) (b′, w′)

Labels are standardised. If they are normal, b′ + x·w′ is the ordinary regression of y on x, which
the data determine whatever σ is. So the priors are put on b′ and w′, and the engines do not have to
follow the curved ridge along which w and σ grow together.

Its data are those of the linear program, and:
- "label_prior": a continuous prior, or a `Grid` for binned vector labels;
- "noise_units": None, or [D] if σ is one number that every dimension multiplies by its unit;
- "own_share" and "knots": see `ShiftedForFitting`. Either may be None;
- "limits" [n, D, 2], if any labels are censored: see `Observation`. The prior is then binned.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from bpd_models.backend import NUMPY, Array, Backend, Data, Likelihood, Ops, Parameters, Program
from bpd_models.likelihoods.boxes import Boxes, Grid
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.observation import Observation
from bpd_models.likelihoods.shifted import Shifted, ShiftedForFitting
from bpd_models.marginals import Marginal
from bpd_models.priors import Binned, LabelPrior
from bpd_models.programs.linear import DIMS, WEIGHT_SCALE_SPREAD, each_row, linear_mean

# Labels that the features give exactly would otherwise drive σ down into rounding error.
LEAST_NOISE = 1e-6
# An exact label among measured ones gets this error, at which rounding loses no cell's mass.
_LEAST_ERROR = 1e-4


def shifted_prior(backend: Backend, data: Data) -> Parameters:
    """Sample b′, σ, ρ and w′ as in the linear program, and derive the evidence's b and w."""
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
    std = priors.weights_std(scale)
    weights = data["basis"].sample_weights(backend, "train_weights", std, data["outputs"])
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


@dataclass(frozen=True)
class Measured:
    """A label from `Shifted`, seen with a known normal `error` s in the shape of the labels.

    With Z(loc, σ) the normaliser, the integral over the true label is

        p(y)  =  Normal(y; loc, σ² + s²) · Z(loc + g (y − loc), √g s) / Z(loc, σ)

    where g = σ² / (σ² + s²).
    """

    ops: Ops
    loc: Array
    scale: Array
    prior: LabelPrior
    error: Array

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale", "error")

    def log_prob(self, y: Array) -> Array:
        ops, loc, error = self.ops, self.loc, self.ops.xp.clip(self.error, min=_LEAST_ERROR)
        variance = self.scale**2 + error**2
        share = self.scale**2 / variance
        terms = Normal(ops, loc, variance**0.5).log_prob(y)
        given = self.prior.log_normaliser(ops, loc + share * (y - loc), share**0.5 * error)
        total = terms if y.ndim == 1 else ops.xp.sum(terms, axis=-1)
        return total + given - self.prior.log_normaliser(ops, loc, self.scale)

    def sample(self, rng: np.random.Generator) -> Array:
        return rng.normal(Shifted(NUMPY, self.loc, self.scale, self.prior).sample(rng), self.error)


@dataclass(frozen=True)
class PartlyCensored:
    """Scalar labels of the likelihood `exact`, of which some were `seen` only between limits."""

    exact: Shifted | Measured
    true: Shifted
    seen: Observation

    row_fields: ClassVar[tuple[str, ...]] = ("seen",)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(self.true.loc.shape)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return getattr(self.exact, "marginals", ())

    def log_prob(self, y: Array) -> Array:
        ops, true = self.true.ops, self.true
        within = self.seen.log_overlap(ops, true.loc, true.scale, cast(Binned, true.prior))
        chance = within - true.log_normaliser
        return ops.xp.where(self.seen.is_censored, chance, self.exact.log_prob(y))

    def sample(self, rng: np.random.Generator) -> Array:
        return self.exact.sample(rng)


@dataclass(frozen=True)
class Columns:
    """Vector labels whose coordinates have independent likelihoods."""

    parts: tuple[PartlyCensored, ...]

    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (*self.parts[0].label_shape, len(self.parts))

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return tuple(each for part in self.parts for each in part.marginals)

    def log_prob(self, y: Array) -> Array:
        return sum(part.log_prob(1 * y[:, d]) for d, part in enumerate(self.parts))

    def sample(self, rng: np.random.Generator) -> Array:
        return np.stack([part.sample(rng) for part in self.parts], axis=-1)


def shifted_likelihood(ops: Ops, parameters: Parameters, data: Data) -> Likelihood:
    """Evidence × the training prior.

    NumPy serves simulation and model comparison, which need the exactly normalised density and
    no gradients, so it takes none of the shortcuts.
    """
    (loc, scale), prior = evidence(parameters, data), data["label_prior"]
    errors, limits = data.get("label_std"), data.get("limits")
    if isinstance(prior, Grid):
        return Boxes(ops, loc, scale, prior)

    def of(loc: Array, scale: Array, prior: LabelPrior, errors: Array, limits: Array) -> Any:
        true = Shifted(ops, loc, scale, prior)
        if ops is not NUMPY:
            true = ShiftedForFitting(ops, loc, scale, prior, data["own_share"], data["knots"])
        exact = true if errors is None else Measured(ops, loc, scale, prior, errors)
        return exact if limits is None else PartlyCensored(exact, true, Observation(errors, limits))

    if limits is None or limits.shape[1] == 1:
        return of(loc, scale, prior, errors, None if limits is None else limits[:, 0])
    return Columns(
        tuple(
            of(
                loc[..., d],
                scale[..., d],
                own,
                None if errors is None else errors[:, d],
                limits[:, d],
            )
            for d, own in enumerate(prior.marginals)
        )
    )


SHIFTED = Program(
    shifted_prior,
    shifted_likelihood,
    dims={
        **{name: DIMS[name] for name in ("intercept", "weights", "noise", "weight_scale")},
        **{f"train_{name}": DIMS[name] for name in ("intercept", "weights", "weights_raw")},
    },
    scales=("noise", "shared_noise", "weight_scale"),
)
