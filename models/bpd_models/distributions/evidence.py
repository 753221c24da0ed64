"""A library's distribution, read as evidence: its density, its support and where its mass lies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bpd_models.backend import Array, Backend, Ops, beside
from bpd_models.priors import is_tensor
from bpd_models.priors.mixed import EMPTY

# Those whose `loc` moves the density along, and whose `scale` is about its width.
LOCATION_SCALE = frozenset(
    {"Cauchy", "Gumbel", "Laplace", "Logistic", "Normal", "SoftLaplace", "StudentT"}
)
# A logarithm or a logit whose moments suggest a greater spread than this has a very long tail.
_WIDEST_LOG_SPREAD = 2.0


def kind_of(distribution: Any) -> str:
    return type(distribution).__name__


def unwrapped(distribution: Any) -> Any:
    """The distribution inside any `expand`, `mask` and `to_event`."""
    while kind_of(distribution) in ("ExpandedDistribution", "MaskedDistribution", "Independent"):
        distribution = distribution.base_dist
    return distribution


def parameter_of(ops: Ops, distribution: Any) -> Array:
    """One of a distribution's real arrays, which tells its precision and its device."""
    for value in vars(distribution).values():
        if hasattr(value, "batch_shape"):
            return parameter_of(ops, value)
        if "float" in str(getattr(value, "dtype", "")) and not isinstance(value, np.ndarray):
            return value
    return ops.xp.asarray(0.0)


@dataclass(frozen=True, eq=False)
class Evidence:
    """A scalar `distribution`, in the coordinate v that its library gives an unconstrained site.

    That is the label itself, or a logarithm or logit that takes a bounded support to the whole
    line. Arrays have any leading axes, and then the batch shape. `centre` and `unit` are a typical
    label and a typical distance between labels.
    """

    backend: Backend
    distribution: Any
    centre: float
    unit: float

    @cached_property
    def like(self) -> Array:
        """Zeros in the batch shape, with the distribution's precision and device."""
        ops, shape = self.backend.ops, tuple(self.distribution.batch_shape)
        return ops.xp.broadcast_to(
            beside(ops, np.zeros(()), parameter_of(ops, self.distribution)), shape
        )

    @cached_property
    def support(self) -> Any:
        support = self.distribution.support
        return getattr(support, "base_constraint", support)

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        """The least and the greatest label of the support, infinite where it is open."""
        usual = (0.0, 1.0) if kind_of(self.support) == "_Boolean" else (-np.inf, np.inf)
        names = zip(("lower_bound", "upper_bound"), usual, strict=True)
        low, high = (self.like + getattr(self.support, name, end) for name, end in names)
        return low, high

    @property
    def is_bounded(self) -> bool:
        """Whether v is not the label itself. For a discrete distribution it always is."""
        has_end = hasattr(self.support, "lower_bound") or hasattr(self.support, "upper_bound")
        return has_end and not self._is_discrete

    @property
    def _is_discrete(self) -> bool:
        return getattr(self.support, "is_discrete", False)

    def log_density(self, y: Array) -> Array:
        """At any labels. It is `EMPTY` outside the support, with finite gradients."""
        xp, (low, high) = self.backend.ops.xp, self.ends
        if self._is_discrete:
            whole = xp.minimum(xp.maximum(y + self.like, low), high)
            found = self.distribution.log_prob(whole if is_tensor(y) else xp.astype(whole, int))
        elif self.is_bounded:
            found = self.distribution.log_prob(self._inside(y))
        else:
            return self.distribution.log_prob(y + self.like)
        return xp.where((y >= low) & (y <= high), found, EMPTY)

    def coordinate(self, y: Array) -> Array:
        """v, or that of the nearest label in the support."""
        return self._transform.inv(self._inside(y)) if self.is_bounded else y + self.like

    def label(self, v: Array) -> Array:
        return self._transform(v) if self.is_bounded else v

    def log_slope(self, v: Array, y: Array) -> Array:
        """log |dy/dv|."""
        return self._transform.log_abs_det_jacobian(v, y) if self.is_bounded else 0.0

    def modes(self) -> tuple[Array, Array]:
        """A centre and a spread [C, ...] in v, for the whole or for each of a mixture's parts."""
        ops, xp = self.backend.ops, self.backend.ops.xp
        centre, spread = (ops.constant(each) for each in _bulk(ops, self.distribution, self.like))
        known = xp.isfinite(centre + spread)
        if self._is_discrete:
            # Classes have no moments.
            half = (self.ends[1] - self.ends[0]) / 2
            centre, spread = (
                xp.where(known, centre, self.ends[0] + half),
                xp.where(known, spread, half),
            )
            known, spread = xp.isfinite(centre), xp.clip(spread, min=1.0)
        centre, spread = xp.where(known, centre, self.centre), xp.where(known, spread, self.unit)
        if not self.is_bounded:
            return centre, spread
        v = self.coordinate(centre)
        spread = spread * xp.exp(-self.log_slope(v, self.label(v)))
        return ops.constant(v), ops.constant(xp.clip(spread, max=_WIDEST_LOG_SPREAD))

    @cached_property
    def _transform(self) -> Any:
        return self.backend.biject_to(self.support)

    def _inside(self, y: Array) -> Array:
        """The nearest labels that rounding cannot put on the support's boundary."""
        xp, (low, high) = self.backend.ops.xp, self.ends
        eps, y = xp.finfo(self.like.dtype).eps, y + self.like
        if hasattr(self.support, "lower_bound"):
            y = xp.maximum(y, low + eps * (2 * xp.abs(low) + eps * self.unit))
        if hasattr(self.support, "upper_bound"):
            y = xp.minimum(y, high - eps * (2 * xp.abs(high) + eps * self.unit))
        return y


def _bulk(ops: Ops, distribution: Any, like: Array) -> tuple[Array, Array]:
    """A typical label and a spread [C, ...], from whatever the distribution can tell."""
    xp, distribution = ops.xp, unwrapped(distribution)
    if kind_of(distribution) in LOCATION_SCALE:
        return (distribution.loc + like)[None], (distribution.scale + like)[None]
    if hasattr(distribution, "component_distributions"):
        parts = [_bulk(ops, part, like) for part in distribution.component_distributions]
        return xp.concat([part[0] for part in parts]), xp.concat([part[1] for part in parts])
    if hasattr(distribution, "component_distribution"):
        inner = distribution.component_distribution
        each = xp.broadcast_to(like[..., None], (*like.shape, inner.batch_shape[-1]))
        centre, spread = _bulk(ops, inner, each)
        return xp.moveaxis(centre[0], -1, 0), xp.moveaxis(spread[0], -1, 0)
    try:
        return (distribution.mean + like)[None], (distribution.variance + like)[None] ** 0.5
    except NotImplementedError:
        pass
    try:
        low, middle, high = (distribution.icdf(like + level) for level in (0.16, 0.5, 0.84))
    except NotImplementedError:
        raise ValueError(
            f"a {kind_of(distribution)} does not say where its mass lies, so it cannot be "
            "integrated: use a distribution that has a mean and a variance, or an icdf"
        ) from None
    return middle[None], xp.abs(high - low)[None] / 2
