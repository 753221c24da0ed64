"""A library's distribution times a label prior, normalised: the mathematics of `Shifted`."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol

import numpy as np

from bpd_models.backend import Array, Backend, Ops, beside
from bpd_models.distributions.evidence import (
    kind_of,
    parameter_of,
    unwrapped,
)
from bpd_models.distributions.scalar_product import ScalarProduct, Uniforms, unit_of
from bpd_models.likelihoods.vector_mixture import VectorMixture, component_draws
from bpd_models.priors import Atoms, Binned, Categorical, GaussianMixture, LabelPrior


class Product(Protocol):
    """Results broadcast against the batch shape, and then the shape of a label."""

    @property
    def like(self) -> Array:
        """An array with the precision and the device of the results."""

    def log_prob(self, y: Array) -> Array: ...

    def cdf(self, y: Array) -> Array: ...

    def moments(self) -> tuple[Array, Array]: ...

    def sample(self, uniforms: Uniforms, shape: tuple[int, ...]) -> Array:
        """Labels of a `shape` that ends in the batch's and the label's."""


def as_prior(prior: Any) -> LabelPrior:
    """The prior with a density, and that of classes as atoms at their indices."""
    if isinstance(prior, Categorical):
        classes = Atoms(np.arange(prior.n_classes), prior.probs)
        return Binned(np.array([-0.5, prior.n_classes - 0.5]), np.zeros(1), atoms=classes)
    if not isinstance(prior, LabelPrior):
        raise TypeError(
            f"the prior must be one of bp.priors, such as bp.priors.Binned.fit(y), not {prior!r}"
        )
    return prior.with_density()


def check_evidence(evidence: Any, prior: LabelPrior, base: type) -> None:
    """Refuse evidence that `product` cannot multiply by the prior, and say what it can."""
    if base not in type(evidence).__mro__:
        raise TypeError(
            f"the evidence must be a distribution of {base.__module__.partition('.')[0]}, such as "
            f"Normal(loc, scale), not {evidence!r}"
        )
    inner, shape = unwrapped(evidence), tuple(evidence.event_shape)
    if inner.support.is_discrete:
        raise ValueError(
            f"the evidence must be continuous, and a {kind_of(inner)} is not. For counts or "
            "classes, use Normal evidence: the prior's atoms make the labels discrete"
        )
    if shape != ((prior.dim,) if prior.dim > 1 else ()):
        remedy = (
            f"give the evidence a last axis of {prior.dim} and call .to_event(1) on it"
            if prior.dim > 1
            else "call .to_event on the Shifted and not on its evidence, or use a vector prior"
        )
        raise ValueError(
            f"the evidence has the event shape {shape}, but the prior's labels have {prior.dim} "
            f"dimension{'s' * (prior.dim > 1)}: {remedy}"
        )
    is_normal = kind_of(inner) in ("Normal", "MultivariateNormal")
    if prior.dim > 1 and not (is_normal if _is_joint(prior) else not inner.event_shape):
        raise ValueError(
            f"{kind_of(inner)} evidence cannot be multiplied by this {kind_of(prior)} prior on "
            "vectors. A GaussianMixture takes Normal(...).to_event(1) or a MultivariateNormal, and "
            "an Independent or Uniform prior takes any scalar distribution with .to_event(1)"
        )


def product(backend: Backend, evidence: Any, prior: LabelPrior) -> Product:
    """For evidence that has passed `check_evidence`, and has then been `unwrapped`."""
    if prior.dim == 1:
        return ScalarProduct.of(backend, evidence, prior)
    if isinstance(prior, GaussianMixture):
        return MixtureProduct(backend.ops, evidence, prior)
    return Columns(backend.ops, [ScalarProduct.of(backend, evidence, p) for p in prior.marginals])


def prior_alone(backend: Backend, prior: LabelPrior, like: Array) -> Product:
    """The prior as a product with flat evidence, in the precision and on the device of `like`."""
    ops = backend.ops
    if prior.dim > 1 and isinstance(prior, GaussianMixture):
        return MixtureAlone(ops, prior, like)
    flat = (_Flat(ops, *beside(ops, (np.array(p.mean), unit_of(p)), like)) for p in prior.marginals)
    parts = list(map(partial(ScalarProduct.of, backend), flat, prior.marginals))
    return parts[0] if prior.dim == 1 else Columns(ops, parts)


@dataclass(frozen=True, eq=False)
class _Flat:
    """Evidence that is the same for every label. Its moments only say where to integrate."""

    ops: Ops
    mean: Array
    std: Array

    batch_shape = ()
    support = None

    @property
    def variance(self) -> Array:
        return self.std**2

    def log_prob(self, y: Array) -> Array:
        return self.ops.xp.zeros_like(y)


@dataclass(frozen=True, eq=False)
class Columns:
    """Vector labels whose coordinates are independent, under the evidence and under the prior.

    A library's distribution cannot be sliced, so each part has the evidence of every coordinate,
    and only its own coordinate is read.
    """

    ops: Ops
    parts: list[ScalarProduct]

    @property
    def like(self) -> Array:
        return self.parts[0].like

    def log_prob(self, y: Array) -> Array:
        return self.ops.xp.sum(self._own([part.log_prob(y) for part in self.parts]), axis=-1)

    def cdf(self, y: Array) -> NoReturn:
        _refuse_cdf()

    def moments(self) -> tuple[Array, Array]:
        means, variances = zip(*(part.moments() for part in self.parts), strict=True)
        return self._own(list(means)), self._own(list(variances))

    def sample(self, uniforms: Uniforms, shape: tuple[int, ...]) -> Array:
        drawn = uniforms((3, *shape))
        return self._own([part.sample(lambda _: drawn, shape) for part in self.parts])

    def _own(self, results: list[Array]) -> Array:
        xp = self.ops.xp
        wide = (xp.broadcast_to(each, (*each.shape[:-1], len(results))) for each in results)
        return xp.stack([each[..., d] for d, each in enumerate(wide)], axis=-1)


@dataclass(frozen=True, eq=False)
class MixtureProduct:
    """Normal evidence times a Gaussian mixture on vectors."""

    ops: Ops
    normal: Any
    prior: GaussianMixture

    @property
    def like(self) -> Array:
        return parameter_of(self.ops, self.normal)

    @cached_property
    def _mixture(self) -> VectorMixture:
        prior = beside(self.ops, self.prior, self.like)
        return VectorMixture(self.ops, *normal_vector(self.ops, self.normal, prior.dim), prior)

    def log_prob(self, y: Array) -> Array:
        return self._mixture.log_prob(y)

    def cdf(self, y: Array) -> NoReturn:
        _refuse_cdf()

    def moments(self) -> tuple[Array, Array]:
        return self._mixture.moments()

    def sample(self, uniforms: Uniforms, shape: tuple[int, ...]) -> Array:
        drawn = uniforms((3, *shape))
        return self._mixture.from_noise(drawn[0, ..., 0], *self.ops.ndtri(drawn[1:]))


def normal_vector(ops: Ops, normal: Any, dim: int) -> tuple[Array, Array]:
    """The mean [..., D] and covariance [..., D, D] of a MultivariateNormal, or of D Normals."""
    ones = beside(ops, np.ones(dim), parameter_of(ops, normal))
    if normal.event_shape:
        return normal.loc * ones, normal.covariance_matrix
    return normal.loc * ones, (normal.scale**2 * ones)[..., None] * ops.xp.diag(ones)


@dataclass(frozen=True, eq=False)
class MixtureAlone:
    """A Gaussian mixture on vectors, with no evidence."""

    ops: Ops
    prior: GaussianMixture
    like: Array

    def log_prob(self, y: Array) -> Array:
        return self.prior.log_prob(y, self.ops)

    def cdf(self, y: Array) -> NoReturn:
        _refuse_cdf()

    def moments(self) -> tuple[Array, Array]:
        return beside(self.ops, (self.prior.mean, self.prior.std**2), self.like)

    def sample(self, uniforms: Uniforms, shape: tuple[int, ...]) -> Array:
        prior, (choice, level) = beside(self.ops, self.prior, self.like), uniforms((2, *shape))
        noise = self.ops.ndtri(level)
        chosen, drawn = component_draws(self.ops, prior, prior.weights, choice[..., 0], noise)
        return self.ops.xp.sum(chosen * drawn, axis=-2)


def _is_joint(prior: LabelPrior) -> bool:
    return isinstance(prior, GaussianMixture)


def _refuse_cdf() -> NoReturn:
    raise NotImplementedError(
        "cdf needs scalar labels: build a distribution from one of `prior.marginals`"
    )
