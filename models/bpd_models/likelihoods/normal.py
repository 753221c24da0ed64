"""Normal labels: ordinary regression, and evidence under a flat label prior."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Backend, Ops
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.marginals import NormalMixture
from bpd_models.priors.mixture import component_terms


@dataclass(frozen=True)
class Normal:
    """y ~ Normal(loc, scale²), with `loc` [..., n] and a `scale` that broadcasts against it."""

    ops: Ops
    loc: Array
    scale: Array

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")
    width: ClassVar[int] = 1

    def log_prob(self, y: Array) -> Array:
        z = (y - self.loc) / self.scale
        return GAUSSIAN.log_pdf(self.ops, z) - self.ops.xp.log(self.scale)

    def distribution(self, backend: Backend) -> Any:
        return backend.dist.Normal(self.loc, self.scale, validate_args=False)

    @property
    def marginals(self) -> tuple[NormalMixture, ...]:
        return (NormalMixture(*map(np.atleast_2d, np.broadcast_arrays(self.loc, self.scale))),)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.broadcast_arrays(self.loc, self.scale**2)
        return mean, variance

    def sample(self, rng: np.random.Generator) -> Array:
        return rng.normal(self.loc, self.scale)


@dataclass(frozen=True)
class DiagonalNormal(Normal):
    """Vector labels with independent normal coordinates: `loc` is [..., n, D]."""

    def log_prob(self, y: Array) -> Array:
        return self.ops.xp.sum(super().log_prob(y), axis=-1)

    def distribution(self, backend: Backend) -> Any:
        return super().distribution(backend).to_event(1)

    @property
    def marginals(self) -> tuple[NormalMixture, ...]:
        loc, scale = (
            np.moveaxis(each, -1, 0) for each in np.broadcast_arrays(self.loc, self.scale)
        )
        return tuple(Normal(self.ops, *each).marginals[0] for each in zip(loc, scale, strict=True))


@dataclass(frozen=True)
class CorrelatedNormal:
    """Vector labels with the mean `loc` [..., n, D] and `covariance` [..., n, D, D]. NumPy only."""

    loc: Array
    covariance: Array

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "covariance")

    @property
    def width(self) -> int:
        return self.loc.shape[-1]

    def log_prob(self, y: Array) -> Array:
        origin = np.zeros((1, self.width))
        return component_terms(NUMPY, y - self.loc, self.covariance, origin, 0.0)[..., 0]

    @property
    def marginals(self) -> tuple[NormalMixture, ...]:
        return DiagonalNormal(NUMPY, self.loc, np.sqrt(self.moments()[1])).marginals

    def moments(self) -> tuple[Array, Array]:
        return self.loc, np.linalg.diagonal(self.covariance)

    def sample(self, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((*self.loc.shape, 1))
        return self.loc + (np.linalg.cholesky(self.covariance) @ noise)[..., 0]
