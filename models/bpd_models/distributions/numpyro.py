"""`LabelPrior` and `Shifted` as distributions of NumPyro."""

import copy
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions
from numpyro.distributions import constraints, transforms

from bpd_models.backend import Array, Backend, jax_ops, numpyro_backend
from bpd_models.distributions.evidence import unwrapped
from bpd_models.distributions.interface import LabelMethods, event_shape_of
from bpd_models.distributions.products import as_prior, check_evidence
from bpd_models.distributions.support import LabelSupport, LabelTransform, standard_support


class _Labels(LabelMethods, distributions.Distribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("evidence",)
    pytree_aux_fields = ("prior",)
    has_rsample = False

    def __init__(self, evidence: Any, prior: Any, validate_args: bool | None) -> None:
        self.evidence, self.prior = unwrapped(evidence), prior
        batch_shape = () if evidence is None else evidence.batch_shape
        super().__init__(batch_shape, event_shape_of(prior), validate_args=validate_args)

    @property
    def backend(self) -> Backend:
        return numpyro_backend()

    @property
    def support(self) -> Any:
        standard = standard_support(self.backend, self.prior)
        return _Support(self.prior) if standard is None else standard

    # Run operation by operation, these would take seconds, since JAX compiles each on its own.
    def log_prob(self, value: Any) -> Array:
        return _log_prob(self, self._as_labels(value))

    def cdf(self, value: Any) -> Array:
        return _cdf(self, self._as_labels(value))

    def _moments(self) -> tuple[Array, Array]:
        return _moments(self)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return _sample(self, key, tuple(sample_shape))

    def expand(self, batch_shape: Any) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = np.broadcast_shapes(self.batch_shape, tuple(batch_shape))
        return expanded


_log_prob, _cdf = jax.jit(LabelMethods.log_prob), jax.jit(LabelMethods.cdf)
_moments = jax.jit(LabelMethods._moments)


@partial(jax.jit, static_argnums=2)
def _sample(labels: _Labels, key: Array, sample_shape: tuple[int, ...]) -> Array:
    drawn = labels._draw(
        lambda shape, like: jax.random.uniform(key, shape, like.dtype), sample_shape
    )
    return jax.lax.stop_gradient(drawn)


class LabelPrior(_Labels):
    """Any of `bp.priors` as a distribution.

    >>> from bpd_models.priors import Uniform
    >>> float(LabelPrior(Uniform(4, 8)).cdf(5.0).round(3))
    0.25
    """

    def __init__(self, prior: Any, *, validate_args: bool | None = None) -> None:
        super().__init__(None, as_prior(prior), validate_args)


class Shifted(_Labels):
    """p(y) ∝ evidence(y) · prior(y), for any of `bp.priors`.

    The `evidence` is any continuous scalar distribution. For vector labels it is such a one with
    `.to_event(1)`. A `GaussianMixture` on vectors takes a `Normal` or a `MultivariateNormal`.

    >>> from bpd_models.priors import GaussianMixture
    >>> prior = GaussianMixture([1.0], [0.0], [1.0])
    >>> float(Shifted(distributions.Normal(2.0, 1.0), prior).mean.round(3))
    1.0
    """

    def __init__(self, evidence: Any, prior: Any, *, validate_args: bool | None = None) -> None:
        prior = as_prior(prior)
        check_evidence(evidence, prior, distributions.Distribution)
        super().__init__(evidence, prior, validate_args)


class _OfPrior:
    """A constraint or a transform that JAX takes apart into no arrays."""

    def __init__(self, prior: Any) -> None:
        self.prior = prior

    def tree_flatten(self) -> Any:
        return (), ((), {"prior": self.prior})

    def eq(self, other: object, static: bool = False) -> bool:
        return type(other) is type(self) and vars(other)["prior"] is self.prior


class _Support(_OfPrior, LabelSupport, constraints.Constraint):
    @property
    def event_dim(self) -> int:
        return int(self.prior.dim > 1)

    def __call__(self, value: Array) -> Array:
        return self.contains(jax_ops(), jnp.asarray(value))

    def feasible_like(self, prototype: Array) -> Array:
        medians = np.squeeze([part.quantile(0.5) for part in self.prior.marginals])
        return jnp.broadcast_to(medians, jnp.shape(prototype))


class _Transform(_OfPrior, transforms.Transform):
    @property
    def domain(self) -> Any:
        return constraints.real_vector if self.prior.dim > 1 else constraints.real

    @property
    def codomain(self) -> Any:
        return _Support(self.prior)

    @property
    def _map(self) -> LabelTransform:
        return LabelTransform(numpyro_backend(), self.prior)

    def __call__(self, u: Array) -> Array:
        return self._map.forward(jnp.asarray(u, float))

    def _inverse(self, y: Array) -> Array:
        return self._map.inverse(jnp.asarray(y, float))

    def log_abs_det_jacobian(self, u: Array, y: Array, intermediates: Any = None) -> Array:
        return self._map.log_jacobian(jnp.asarray(u, float), y)


transforms.biject_to.register(_Support, lambda support: _Transform(support.prior))
