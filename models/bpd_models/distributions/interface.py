"""The methods of `LabelPrior` and `Shifted`, which are the same in both libraries."""

from abc import abstractmethod
from typing import Any

import numpy as np

from bpd_models.backend import Array, Backend, beside
from bpd_models.distributions.products import Product, prior_alone, product
from bpd_models.priors import LabelPrior


class LabelMethods:
    """A distribution with a `prior`, and with `evidence` unless that is None."""

    prior: LabelPrior
    evidence: Any
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]

    @property
    @abstractmethod
    def backend(self) -> Backend: ...

    def log_prob(self, value: Any) -> Array:
        """The log probability of an atom, and the log density of any other label."""
        y = self._as_labels(value)
        if self.evidence is None:
            return self._spread(self.prior.log_prob(y, self.backend.ops), self.batch_shape)
        return self._spread(self._product(y).log_prob(y), self.batch_shape)

    def cdf(self, value: Any) -> Array:
        """P(label ≤ value), for scalar labels."""
        y = self._as_labels(value)
        return self._spread(self._product(y).cdf(y), self.batch_shape)

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]

    def _moments(self) -> tuple[Array, Array]:
        mean, variance = self._product().moments()
        return self._spread(mean, self._shape), self._spread(variance, self._shape)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (*self.batch_shape, *self.event_shape)

    def _default_like(self) -> Array:
        """An array in the precision and on the device of a prior's samples."""
        return self.backend.ops.xp.asarray(0.0)

    def _product(self, like: Array = None) -> Product:
        if self.evidence is None:
            return prior_alone(
                self.backend, self.prior, self._default_like() if like is None else like
            )
        return product(self.backend, self.evidence, self.prior)

    def _draw(self, uniforms: Any, sample_shape: Any) -> Array:
        """`uniforms(shape, like)` draws from [0, 1)."""
        xp, found = self.backend.ops.xp, self._product()

        def above_zero(shape: tuple[int, ...]) -> Array:
            return xp.clip(uniforms(shape, found.like), min=xp.finfo(found.like.dtype).eps / 4)

        return found.sample(above_zero, (*sample_shape, *self._shape))

    def _as_labels(self, value: Any) -> Array:
        """An array of the library, with whole numbers as floats."""
        ops = self.backend.ops
        if isinstance(value, np.ndarray | np.generic | int | float | list):
            return beside(ops, np.asarray(value, dtype=float), self._product().like)
        is_real = ops.xp.isdtype(value.dtype, "real floating")
        return value if is_real else ops.xp.astype(value, self._product().like.dtype)

    def _spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        return self.backend.ops.xp.broadcast_to(values, np.broadcast_shapes(values.shape, shape))


def event_shape_of(prior: LabelPrior) -> tuple[int, ...]:
    return (prior.dim,) if prior.dim > 1 else ()
