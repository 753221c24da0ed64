"""Symmetric, log-concave noise distributions with location 0 and scale 1.

Each gives its density and its upper tail. Masses on an interval follow from those by symmetry, and
stay accurate far out in either tail.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bpd_models.backend import Array, Ops

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


class Family(ABC):
    """A symmetric distribution, defined through its upper half."""

    @abstractmethod
    def log_pdf(self, ops: Ops, z: Array) -> Array:
        """log f(z)."""

    @abstractmethod
    def log_tail(self, ops: Ops, z: Array) -> Array:
        """log P(Z > z), for z ≥ 0."""

    @abstractmethod
    def distance(self, fall: np.ndarray) -> np.ndarray:
        """The z ≥ 0 at which log f is `fall` below its peak."""

    def log_mass(self, ops: Ops, low: Array, high: Array) -> Array:
        """log P(low < Z < high)."""
        tails = self._log_outer(ops, low), self._log_outer(ops, high)
        return _log_between(ops, *tails, (low <= 0) & (high > 0))

    def log_masses(self, ops: Ops, edges: Array) -> Array:
        """`log_mass` [..., G] between consecutive edges [..., G + 1], each visited once."""
        tails, above = self._log_outer(ops, edges), edges > 0
        return _log_between(ops, tails[..., :-1], tails[..., 1:], above[..., :-1] ^ above[..., 1:])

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

    def distance(self, fall: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * fall)


@dataclass(frozen=True)
class LaplaceFamily(Family):
    """f(z) = exp(−|z|) / 2, the noise of an L1 loss."""

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        return -ops.xp.abs(z) - math.log(2)

    def log_tail(self, ops: Ops, z: Array) -> Array:
        return -z - math.log(2)

    def distance(self, fall: np.ndarray) -> np.ndarray:
        return fall


GAUSSIAN = GaussianFamily()
LAPLACE = LaplaceFamily()
