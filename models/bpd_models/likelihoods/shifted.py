"""The shifted likelihood (Eq. 2.7): normal evidence times a label prior.

    p(y | x)  =  Normal(y; loc, scale²) · prior(y) / ∫ Normal(y′; loc, scale²) prior(y′) dy′

With the training prior it is the likelihood to fit, and with a target prior the predictive.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import Cells
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.shifted_mixtures import (
    IndependentColumns,
    ScalarMixture,
    VectorMixture,
    WithAtoms,
)
from bpd_models.priors import Binned, Empirical, GaussianMixture, Independent, LabelPrior, Uniform
from bpd_models.priors.atoms import MixedPrior

# The table reaches 1,000 standard deviations of the labels either way.
_REACH = float(np.arcsinh(1e3))
_WIDEST_STEP = 0.15
_STEPS_PER_NOISE = 4


def with_density(prior: LabelPrior) -> LabelPrior:
    """The prior itself, or the smooth stand-in of point masses."""
    return prior.smooth if isinstance(prior, Empirical) else prior


@dataclass(frozen=True)
class Shifted:
    """`loc` is [..., n] or [..., n, D], and `scale` broadcasts against it. No prior means flat.

    Evidence of another `family` than the normal needs scalar labels and a prior.

    >>> prior = GaussianMixture([1.0], [0.0], [1.0])
    >>> Shifted(NUMPY, np.array([2.0]), np.array([1.0]), prior).moments()[0].round(6)
    array([1.])
    """

    ops: Ops
    loc: Array
    scale: Array
    prior: LabelPrior | None = None
    family: Family = field(default=GAUSSIAN, kw_only=True)

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return getattr(self._product, "width", 1)

    @property
    def atoms(self) -> Any:
        return None if self.prior is None else self.prior.atoms

    def log_evidence(self, y: Array) -> Array:
        """log Normal(y; loc, scale²), summed over the dimensions of vector labels."""
        terms = Normal(self.ops, self.loc, self.scale).log_prob(y)
        return terms if y.ndim == 1 else self.ops.xp.sum(terms, axis=-1)

    def log_prob(self, y: Array) -> Array:
        if self.prior is None:
            return self.log_evidence(y)
        prior, evidence = self._prior, (self.ops, self.loc, self.scale)
        if isinstance(prior, Independent):
            loc, scale = self.loc, self.scale * self.ops.xp.ones_like(self.loc)
            parts = enumerate(prior.marginals)
            return sum(
                Shifted(self.ops, loc[..., d], scale[..., d], p).log_prob(y[..., d])
                for d, p in parts
            )
        family = (self.family,) if isinstance(prior, MixedPrior) else ()
        return self._log_shifted(prior, y, prior.log_normaliser(*evidence, *family))

    def _log_shifted(self, prior: LabelPrior, y: Array, log_normaliser: Array) -> Array:
        if isinstance(prior, MixedPrior) and prior.dim == 1:
            return prior.log_shifted(y, self.ops, self.loc, self.scale, log_normaliser, self.family)
        return self.log_evidence(y) + prior.log_prob(y, self.ops) - log_normaliser

    def cdf(self, y: Array) -> Array:
        return self._product.cdf(y)

    def moments(self) -> tuple[Array, Array]:
        return self._product.moments()

    def sample(self, rng: np.random.Generator) -> Array:
        return self._product.sample(rng)

    @property
    def _prior(self) -> Any:
        prior = self.prior and with_density(self.prior)
        return prior if prior is None or self.family == GAUSSIAN else prior.to_binned()

    @cached_property
    def _product(self) -> Any:
        return _closed_form(self.loc, np.asarray(self.scale), self._prior, self.family)


def _closed_form(loc: Array, scale: Array, prior: Any, family: Family = GAUSSIAN) -> Any:
    """Evidence × prior in the family that the prior belongs to."""
    match prior:
        case None:
            return Normal(NUMPY, loc, scale)
        case GaussianMixture() if prior.dim > 1:
            return VectorMixture(loc, scale, prior)
        case Uniform() if prior.dim > 1:
            return _closed_form(loc, scale, Independent(tuple(map(Uniform, prior.low, prior.high))))
        case Independent():
            loc, scale = np.broadcast_arrays(loc, scale)
            parts = enumerate(map(with_density, prior.marginals))
            return IndependentColumns(
                tuple(_closed_form(loc[..., d], scale[..., d], p) for d, p in parts)
            )
        case GaussianMixture():
            product: Any = ScalarMixture(loc, scale, prior)
        case _:
            cells: Binned = prior.to_binned()
            product = Cells(NUMPY, loc, scale, cells.edges, cells.log_density, family)
    return product if prior.atoms is None else WithAtoms(loc, scale, prior.atoms, product, family)


def knots_for(noise: float) -> np.ndarray:
    """Even steps in asinh(loc), fine enough for standardised labels with this much noise."""
    step = min(noise / _STEPS_PER_NOISE, _WIDEST_STEP)
    # A power of two, so that similar fits share a compiled program.
    return np.linspace(-_REACH, _REACH, 2 ** int(np.ceil(np.log2(2 * _REACH / step))))


def knots_suffice(knots: np.ndarray, noise: float) -> bool:
    """Whether a table is still accurate at the noise that the fit arrived at."""
    return bool(knots[1] - knots[0] <= 2 * noise / _STEPS_PER_NOISE)


@dataclass(frozen=True)
class ShiftedForFitting(Shifted):
    """`Shifted` for rows [n] or [n, D] that share one noise, with the prior's own normaliser.

    For point masses that is BMC's sum. If they are only some of the labels, each row's own label
    joins them with weight `own_share`: otherwise the ratio would have no upper bound.

    With `knots`, the normaliser of scalar labels is computed at sinh(knots) and read off a cubic
    spline, at a cost per row that does not depend on the prior.
    """

    own_share: Array | None = None
    knots: Array | None = None

    def log_prob(self, y: Array) -> Array:
        ops, xp, prior = self.ops, self.ops.xp, self.prior
        assert prior is not None
        if self.knots is None:
            log_normaliser = prior.log_normaliser(ops, self.loc, self.scale)
        else:
            log_normaliser = self._interpolated(prior, self.knots)
        if self.own_share is not None:
            others = xp.log1p(-self.own_share) + log_normaliser
            log_normaliser = xp.logaddexp(others, xp.log(self.own_share) + self.log_evidence(y))
        return self._log_shifted(prior, y, log_normaliser)

    def _interpolated(self, prior: LabelPrior, knots: Array) -> Array:
        xp = self.ops.xp
        table = prior.log_normaliser(self.ops, xp.sinh(knots), self.scale)
        # These B-spline coefficients reproduce cubics, and the spline has two derivatives.
        coefficients = (8 * table[1:-1] - table[:-2] - table[2:]) / 6
        place = (xp.asinh(self.loc) - knots[2]) / (knots[1] - knots[0])
        place = xp.clip(xp.nan_to_num(place), 0.0, knots.shape[0] - 5.001)
        cell = xp.astype(self.ops.constant(place), xp.int32)
        t = place - cell
        u = 1 - t
        a, b, c, d = (coefficients[cell + i] for i in range(4))
        return (
            a * u**3 + b * (4 - 3 * t**2 * (1 + u)) + c * (4 - 3 * u**2 * (1 + t)) + d * t**3
        ) / 6
