"""Symmetric, log-concave noise distributions with location 0 and scale 1.

Each gives its density, its upper tail and that tail's first two moments. Masses, moments and
quantiles on an interval follow from those by symmetry, and stay accurate far out in either tail.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array, Ops

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
# On an interval this short the density is linear, and the closed forms would cancel.
_NARROW = 1e-3


class _Tail(NamedTuple):
    """The tail beyond |z|: its log probability, and its `first` and `second` moments."""

    z: Array
    log_mass: Array
    first: Array
    second: Array

    def integrals(self, log_unit: Array) -> tuple[Array, Array]:
        """∫ t f(t) dt and ∫ t² f(t) dt over the tail, divided by exp(log_unit)."""
        share = np.exp(self.log_mass - log_unit)
        return share * self.first, share * self.second


class Family(ABC):
    """A symmetric distribution, defined through its upper half."""

    @abstractmethod
    def log_pdf(self, ops: Ops, z: Array) -> Array:
        """log f(z)."""

    @abstractmethod
    def log_tail(self, ops: Ops, z: Array) -> Array:
        """log P(Z > z), for z ≥ 0."""

    @abstractmethod
    def tail_moments(self, z: Array) -> tuple[Array, Array]:
        """E[Z | Z > z] and E[Z² | Z > z], for z ≥ 0."""

    @abstractmethod
    def tail_quantile(self, log_tail: Array) -> Array:
        """The inverse of `log_tail`."""

    def log_mass(self, ops: Ops, low: Array, high: Array) -> Array:
        """log P(low < Z < high)."""
        tails = self._log_outer(ops, low), self._log_outer(ops, high)
        return _log_between(ops, *tails, (low <= 0) & (high > 0))

    def log_masses(self, ops: Ops, edges: Array) -> Array:
        """`log_mass` [..., G] between consecutive edges [..., G + 1], each visited once."""
        tails, above = self._log_outer(ops, edges), edges > 0
        return _log_between(ops, tails[..., :-1], tails[..., 1:], above[..., :-1] ^ above[..., 1:])

    def truncated_moments(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Mean and variance of Z given low < Z < high."""
        return self._moments_between(self._tail(low), self._tail(high))

    def cell_moments(self, edges: Array) -> tuple[Array, Array]:
        """`truncated_moments` [..., G] between consecutive edges [..., G + 1]."""
        tail = self._tail(edges)
        low, high = (_Tail(*(part[..., at] for part in tail)) for at in (np.s_[:-1], np.s_[1:]))
        return self._moments_between(low, high)

    def _tail(self, z: Array) -> _Tail:
        reach = _reach(NUMPY, np.float64)
        z = np.clip(z, -reach, reach)
        return _Tail(z, self.log_tail(NUMPY, np.abs(z)), *self.tail_moments(np.abs(z)))

    def _moments_between(self, left: _Tail, right: _Tail) -> tuple[Array, Array]:
        low, high = left.z, right.z
        straddles, width = (low <= 0) & (high > 0), high - low
        log_mass = _log_between(NUMPY, left.log_mass, right.log_mass, straddles)
        with np.errstate(over="ignore", invalid="ignore"):
            first_low, second_low = left.integrals(log_mass)
            first_high, second_high = right.integrals(log_mass)
            whole = self.tail_moments(np.zeros(()))[1] * np.exp(-log_mass)
            second = np.where(
                straddles, whole - second_low - second_high, np.abs(second_low - second_high)
            )
            mean = np.clip(first_low - first_high, low, high)
            variance = np.clip(second - mean**2, 0.0, width**2 / 12)
        narrow = width < _NARROW
        return np.where(narrow, (low + high) / 2, mean), np.where(narrow, width**2 / 12, variance)

    def truncated_quantile(self, low: Array, high: Array, u: Array) -> Array:
        """The u-quantile of Z given low < Z < high."""
        log_mass, end = self.log_mass(NUMPY, low, high), np.array(np.inf)
        with np.errstate(divide="ignore"):
            below = np.logaddexp(self.log_mass(NUMPY, -end, low), np.log(u) + log_mass)
            above = np.logaddexp(self.log_mass(NUMPY, high, end), np.log1p(-u) + log_mass)
        distance = self.tail_quantile(np.minimum(np.minimum(below, above), math.log(0.5)))
        return np.clip(np.where(below < above, -distance, distance), low, high)

    def _log_outer(self, ops: Ops, z: Array) -> Array:
        # Not abs, whose derivative at 0 is 0 where the cdf's is not.
        distance = ops.xp.where(z > 0, z, -z)
        return self.log_tail(ops, ops.xp.clip(distance, max=_reach(ops, z.dtype)))


def _reach(ops: Ops, dtype: object) -> float:
    """The distance past which the derivative of a log tail has no correct digits."""
    return 0.25 / math.sqrt(ops.xp.finfo(dtype).eps)


def _log_between(ops: Ops, tail_low: Array, tail_high: Array, straddles: Array) -> Array:
    xp, larger = ops.xp, ops.xp.maximum(tail_low, tail_high)
    # Not abs, whose second derivative makes torch import its compiler, which takes seconds.
    gap = xp.minimum(tail_low, tail_high) - larger
    share = xp.where(straddles, 1 - xp.exp(tail_low) - xp.exp(tail_high), -xp.expm1(gap))
    # An empty interval gets a negligible mass, not log 0, which would poison the gradients.
    share = xp.clip(share, min=xp.finfo(share.dtype).smallest_normal ** 0.25)
    return xp.log(share) + xp.where(straddles, 0.0, larger)


@dataclass(frozen=True)
class GaussianFamily(Family):
    """f(z) = exp(−z²/2) / √(2π)."""

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        return -0.5 * z**2 - _LOG_ROOT_2PI

    def log_tail(self, ops: Ops, z: Array) -> Array:
        return ops.log_ndtr(-z)

    def tail_moments(self, z: Array) -> tuple[Array, Array]:
        hazard = math.sqrt(2 / math.pi) / special.erfcx(z / math.sqrt(2))
        return hazard, 1 + z * hazard

    def tail_quantile(self, log_tail: Array) -> Array:
        return -special.ndtri_exp(log_tail)


@dataclass(frozen=True)
class LaplaceFamily(Family):
    """f(z) = exp(−|z|) / 2, the noise of an L1 loss."""

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        return -ops.xp.abs(z) - math.log(2)

    def log_tail(self, ops: Ops, z: Array) -> Array:
        return -z - math.log(2)

    def tail_moments(self, z: Array) -> tuple[Array, Array]:
        return z + 1, (z + 1) ** 2 + 1

    def tail_quantile(self, log_tail: Array) -> Array:
        return -log_tail - math.log(2)


GAUSSIAN = GaussianFamily()
LAPLACE = LaplaceFamily()
