"""The shifted likelihood (Eq. 2.7): normal evidence times a label prior.

    p(y | x)  =  Normal(y; loc, scale²) · prior(y) / ∫ Normal(y′; loc, scale²) prior(y′) dy′

With the training prior it is the likelihood to fit, and with a target prior the predictive.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import (
    N_CUTS,
    CellEvidence,
    Cells,
    Product,
    around_atoms,
    cuts_for,
    within_cuts,
)
from bpd_models.likelihoods.families import GAUSSIAN, Family, read_spline
from bpd_models.likelihoods.joint import Joint
from bpd_models.likelihoods.normal import DiagonalNormal, Normal
from bpd_models.likelihoods.vector_mixture import VectorMixture
from bpd_models.priors import GaussianMixture, Independent, LabelPrior
from bpd_models.priors.mixed import MixedPrior

# A prior of more pieces than this is searched more coarsely for where a product has its mass.
_ROUGH_PIECES = 128
# The table reaches 1,000 standard deviations of the labels either way.
_REACH = float(np.arcsinh(1e3))
_WIDEST_STEP = 0.15
_STEPS_PER_NOISE = 4


@dataclass(frozen=True)
class Shifted(Product):
    """`loc` is [..., n] or [..., n, D], and `scale` broadcasts against it. No prior means flat.

    Predictions take one leading axis, of posterior draws. Evidence of another `family` than the
    normal needs scalar labels and a prior.

    >>> prior = GaussianMixture([1.0], [0.0], [1.0])
    >>> Shifted(NUMPY, np.array([2.0]), np.array([1.0]), prior).moments()[0].round(3)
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
        return 1 if self.prior is None else N_CUTS

    def log_evidence(self, y: Array) -> Array:
        """log Normal(y; loc, scale²), summed over the dimensions of vector labels."""
        terms = Normal(self.ops, self.loc, self.scale).log_prob(y)
        return terms if y.ndim == 1 else self.ops.xp.sum(terms, axis=-1)

    def log_prob(self, y: Array) -> Array:
        if self.prior is None:
            return self.log_evidence(y)
        if isinstance(self.prior, Independent):
            return self._columns.log_prob(y)
        prior = self.prior.with_density()
        if self.family == GAUSSIAN:
            return self._log_shifted(prior, y, self.log_normaliser)
        cells, evidence = prior.to_binned(), (self.ops, self.loc, self.scale)
        return self._log_shifted(cells, y, cells.log_normaliser(*evidence, self.family))

    @cached_property
    def log_normaliser(self) -> Array:
        """That of normal evidence."""
        assert self.prior is not None
        return self.prior.with_density().log_normaliser(self.ops, self.loc, self.scale)

    def _log_shifted(self, prior: LabelPrior, y: Array, log_normaliser: Array) -> Array:
        if isinstance(prior, MixedPrior) and prior.dim == 1:
            return prior.log_shifted(y, self.ops, self.loc, self.scale, log_normaliser, self.family)
        return self.log_evidence(y) + prior.log_prob(y, self.ops) - log_normaliser

    @cached_property
    def on_cells(self) -> CellEvidence:
        """The product for scalar labels, with the evidence read at the mean of each cell."""
        assert self.prior is not None
        prior, family = self.prior.with_density(), self.family
        prior = prior if family == GAUSSIAN else prior.to_binned()
        table, (loc, scale) = prior.cumulative, np.broadcast_arrays(self.loc, self.scale)
        starts = np.arange(0, len(table.mass), -(-len(table.mass) // _ROUGH_PIECES))
        rough = np.r_[table.edges[starts], table.edges[-1]]
        with np.errstate(divide="ignore"):
            log_mass = np.log(np.add.reduceat(table.mass, starts))
        cuts = around_atoms(prior, cuts_for(family, loc, scale, rough, log_mass))
        cells, loc, scale = Cells(prior, cuts), loc[..., None], scale[..., None]
        if table.spacing < scale.min() / 4:
            return within_cuts(cells, family.log_pdf(NUMPY, (cells.moments[0] - loc) / scale))
        # Evidence that is about as narrow as a lattice's step has to be averaged over it.
        edges = np.clip(cells.edges, table.edges[0], table.edges[-1])
        log_widths = np.log(np.maximum(np.diff(edges), table.spacing))
        return within_cuts(cells, family.log_masses(NUMPY, (edges - loc) / scale) - log_widths)

    @cached_property
    def _columns(self) -> Joint:
        """Vector labels whose coordinates are independent under the prior."""
        assert self.prior is not None
        ops, loc, scale = self.ops, self.loc, self.scale * self.ops.xp.ones_like(self.loc)
        parts = enumerate(self.prior.marginals)
        return Joint(ops, tuple(Shifted(ops, loc[..., d], scale[..., d], p) for d, p in parts))

    @cached_property
    def summary(self) -> Normal | CellEvidence | VectorMixture | Joint:
        if self.prior is None:
            return (DiagonalNormal if self.loc.ndim > 2 else Normal)(NUMPY, self.loc, self.scale)
        if self.prior.dim == 1:
            return self.on_cells
        if isinstance(prior := self.prior.with_density(), GaussianMixture):
            covariance = (self.scale**2 * np.ones(prior.dim))[..., None] * np.eye(prior.dim)
            return VectorMixture(NUMPY, self.loc, covariance, prior)
        return self._columns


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
        xp, prior, log_normaliser = self.ops.xp, self.prior, self.log_normaliser
        assert prior is not None
        if self.own_share is not None:
            others = xp.log1p(-self.own_share) + log_normaliser
            log_normaliser = xp.logaddexp(others, xp.log(self.own_share) + self.log_evidence(y))
        return self._log_shifted(prior, y, log_normaliser)

    @cached_property
    def log_normaliser(self) -> Array:
        xp, prior, knots = self.ops.xp, self.prior, self.knots
        assert prior is not None
        if knots is None:
            return prior.log_normaliser(self.ops, self.loc, self.scale)
        table = prior.log_normaliser(self.ops, xp.sinh(knots), self.scale)
        return read_spline(self.ops, table, (xp.asinh(self.loc) - knots[2]) / (knots[1] - knots[0]))
