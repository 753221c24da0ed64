"""The shifted likelihood (Eq. 2.7): normal evidence times a label prior.

    p(y | x)  =  Normal(y; loc, scale²) · prior(y) / ∫ Normal(y′; loc, scale²) prior(y′) dy′

With the training prior it is the likelihood to fit, and with a target prior the predictive.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import Cells
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.shifted_mixtures import Columns, ScalarMixture, VectorMixture
from bpd_models.priors import Binned, Empirical, GaussianMixture, Independent, LabelPrior, Uniform


def with_density(prior: LabelPrior) -> LabelPrior:
    """The prior itself, or the smooth stand-in of point masses."""
    return prior.smooth if isinstance(prior, Empirical) else prior


@dataclass(frozen=True)
class Shifted:
    """`loc` is [..., n] or [..., n, D], and `scale` broadcasts against it. No prior means flat.

    >>> prior = GaussianMixture([1.0], [0.0], [1.0])
    >>> Shifted(NUMPY, np.array([2.0]), np.array([1.0]), prior).moments()[0].round(6)
    array([1.])
    """

    ops: Ops
    loc: Array
    scale: Array
    prior: LabelPrior | None = None

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return getattr(self._product, "width", 1)

    def log_evidence(self, y: Array) -> Array:
        """log Normal(y; loc, scale²), summed over the dimensions of vector labels."""
        terms = Normal(self.ops, self.loc, self.scale).log_prob(y)
        return terms if y.ndim == 1 else self.ops.xp.sum(terms, axis=-1)

    def log_prob(self, y: Array) -> Array:
        if self.prior is None:
            return self.log_evidence(y)
        prior = with_density(self.prior)
        log_normaliser = prior.log_normaliser(self.ops, self.loc, self.scale)
        return self.log_evidence(y) + prior.log_prob(y, self.ops) - log_normaliser

    def cdf(self, y: Array) -> Array:
        return self._product.cdf(y)

    def moments(self) -> tuple[Array, Array]:
        return self._product.moments()

    def sample(self, rng: np.random.Generator) -> Array:
        return self._product.sample(rng)

    @cached_property
    def _product(self) -> Any:
        prior = None if self.prior is None else with_density(self.prior)
        return _closed_form(self.loc, np.asarray(self.scale), prior)


def _closed_form(loc: Array, scale: Array, prior: LabelPrior | None) -> Any:
    """Evidence × prior in the family that the prior belongs to."""
    match prior:
        case None:
            return Normal(NUMPY, loc, scale)
        case GaussianMixture():
            return (ScalarMixture if prior.dim == 1 else VectorMixture)(loc, scale, prior)
        case Uniform() if prior.dim > 1:
            return _closed_form(loc, scale, Independent(tuple(map(Uniform, prior.low, prior.high))))
        case Independent():
            loc, scale = np.broadcast_arrays(loc, scale)
            parts = enumerate(map(with_density, prior.marginals))
            return Columns(tuple(_closed_form(loc[..., d], scale[..., d], p) for d, p in parts))
    cells: Binned = prior.to_binned()
    return Cells(NUMPY, loc, scale, cells.edges, cells.log_density, GAUSSIAN)
