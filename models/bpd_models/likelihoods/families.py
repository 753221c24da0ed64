"""Symmetric noise distributions with location 0 and scale 1.

Each gives its density and its upper tail. Masses on an interval follow from those by symmetry, and
stay accurate far out in either tail.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bpd_models.backend import Array, Ops, beside

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_GRID, _GRIDS = 12, 3
# Student's tail is tabulated out to z = 10⁸, and is right to about 10⁻⁶.
_KNOT_STEP = 0.075
_KNOTS = _KNOT_STEP * (np.arange(260) - 2.5)
_STEPS = np.arange(-10, 19) / 4
_POINTS = np.exp(_STEPS - np.exp(-_STEPS))
_LOG_WEIGHTS = np.log(_POINTS * (1 + np.exp(-_STEPS)) / 4)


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

    def quantile_between(self, ops: Ops, low: Array, high: Array, share: Array) -> Array:
        """The z below which that `share` of the mass between `low` and `high` lies.

        It closes in on grids that are even in asinh z, and so suit a tail of any weight.
        """
        xp = ops.xp
        left, right = (xp.asinh(xp.clip(end, -1e8, 1e8)) for end in (low, high))
        steps = beside(ops, np.linspace(0.0, 1.0, _GRID + 1), share)
        for _ in range(_GRIDS):
            grid = left[..., None] + (right - left)[..., None] * steps
            logs = self.log_masses(ops, xp.sinh(grid))
            masses = xp.exp(logs - ops.logsumexp(logs, -1)[..., None])
            # What is left of the share fills the cells before one, and a part of that one.
            before = xp.cumulative_sum(masses, axis=-1) - masses
            filled = xp.clip((share[..., None] - before) / xp.clip(masses, min=1e-30), 0.0, 1.0)
            place = xp.sum(filled, axis=-1)
            cell, width = xp.clip(xp.floor(place), max=_GRID - 1), (right - left) / _GRID
            left, right, share = left + cell * width, left + (cell + 1) * width, place - cell
        return xp.sinh(left + share * (right - left))

    def _log_outer(self, ops: Ops, z: Array) -> Array:
        # Not abs, whose derivative at 0 is 0 where the cdf's is not.
        distance = ops.xp.where(z > 0, z, -z)
        return self.log_tail(ops, ops.xp.clip(distance, max=self._reach(ops, z.dtype)))

    def _reach(self, ops: Ops, dtype: object) -> float:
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


@dataclass(frozen=True, eq=False)
class StudentFamily(Family):
    """f(z) = c (1 + z²/ν)^(−(ν + 1)/2), for one number `freedom` ν on any backend.

    Neither library has its tail with a gradient in ν. With z = √ν sinh v, it is

        P(Z > z) = c √ν ∫ cosh(v′)^(−ν) dv′    over v′ > v,

    which a double-exponential rule gives at even steps of asinh z, and a spline between them.
    """

    freedom: Array

    def log_pdf(self, ops: Ops, z: Array) -> Array:
        nu = self.freedom
        return self._log_constant(ops) - (nu + 1) / 2 * ops.xp.log1p(z**2 / nu)

    def log_tail(self, ops: Ops, z: Array) -> Array:
        xp, nu = ops.xp, self.freedom
        knots, points, log_weights = beside(ops, (np.sinh(_KNOTS), _POINTS, _LOG_WEIGHTS), nu)
        v = xp.asinh(knots / xp.sqrt(nu))
        decay = 1 / (nu * xp.tanh(xp.clip(v, min=0.0)) + xp.sqrt(nu))
        beyond = v[:, None] + decay[:, None] * points
        log_cosh = beyond + xp.log1p(xp.expm1(-2 * beyond) / 2)
        table = ops.logsumexp(log_weights - nu * log_cosh, -1) + xp.log(decay * xp.sqrt(nu))
        place = (xp.asinh(z) - float(_KNOTS[2])) / _KNOT_STEP
        return self._log_constant(ops) + read_spline(ops, table, place)

    def distance(self, fall: np.ndarray) -> np.ndarray:
        return np.sqrt(self.freedom * np.expm1(2 * fall / (self.freedom + 1)))

    def _log_constant(self, ops: Ops) -> Array:
        nu = self.freedom
        return ops.lgamma((nu + 1) / 2) - ops.lgamma(nu / 2) - ops.xp.log(math.pi * nu) / 2

    def _reach(self, ops: Ops, dtype: object) -> float:
        return math.sinh(_KNOTS[-4])


def read_spline(ops: Ops, table: Array, place: Array) -> Array:
    """A cubic spline through values at even steps, at `place` steps after the third of them."""
    xp = ops.xp
    # These B-spline coefficients reproduce cubics, and the spline has two derivatives.
    coefficients = (8 * table[1:-1] - table[:-2] - table[2:]) / 6
    place = xp.clip(xp.nan_to_num(place), 0.0, table.shape[0] - 5.001)
    cell = xp.astype(ops.constant(place), xp.int32)
    t = place - cell
    u = 1 - t
    a, b, c, d = (coefficients[cell + i] for i in range(4))
    return (a * u**3 + b * (4 - 3 * t**2 * (1 + u)) + c * (4 - 3 * u**2 * (1 + t)) + d * t**3) / 6


GAUSSIAN = GaussianFamily()
LAPLACE = LaplaceFamily()
