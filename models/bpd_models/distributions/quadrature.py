"""The integral of any evidence times a prior's density, from the evidence's `log_prob` alone.

The line is cut wherever the prior's density jumps or bends, and at points that follow the evidence.
Between two cuts both are smooth, and Gauss–Legendre's rule of three points is right to about 10⁻⁶.
Pieces and points lie along the first axes, where a distribution's `log_prob` broadcasts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bpd_models.backend import Array, Ops, beside
from bpd_models.distributions.evidence import Evidence
from bpd_models.priors.mixed import EMPTY

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(3)
_N_CUTS = 49
# In standard deviations from the product's mean.
_FINER_CUTS = np.sinh(np.linspace(-4, 4, 25))
# Where one point has all the weight, the product is narrower than this share of its piece.
_LEAST_SPREAD = 1 / 64
# Pieces this many nats below the heaviest are dropped, since a density can overflow far out.
_NEGLIGIBLE = 60.0
_NEWTON_STEPS = 3


class Points(NamedTuple):
    """Each point's coordinate `v`, its label `y` and the log of its term in the sum, [3, ...]."""

    v: Array
    y: Array
    log_terms: Array


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The pieces between sorted `edges` [P + 1, ...], in the evidence's coordinate.

    `log_prior(y)` is the prior's log density at points [3, ...], or [1, ...] if it is the same.
    """

    evidence: Evidence
    log_prior: Callable[[Array], Array]
    edges: Array

    @classmethod
    def of(
        cls, evidence: Evidence, log_prior: Callable[[Array], Array], breaks: Array, passes: int
    ) -> Self:
        """Over the span of the labels `breaks` [G, ...], at which the prior is not smooth.

        Each of the `passes` adds cuts where the last found the product's mass, which is away from
        the evidence's if the prior rules that out.
        """
        ops, xp = evidence.backend.ops, evidence.backend.ops.xp
        breaks = evidence.coordinate(breaks)
        cuts = in_front(cuts_at(evidence, _N_CUTS), breaks.ndim)
        fixed = xp.concat([breaks, xp.broadcast_to(cuts, (cuts.shape[0], *breaks.shape[1:]))])

        def within(edges: Array, low: Array, high: Array) -> Any:
            return cls(evidence, log_prior, xp.sort(_clip(ops, edges, low, high), axis=0))

        rule = within(fixed, breaks[0], breaks[-1])
        for _ in range(passes):
            finer, low, high = (ops.constant(each) for each in rule._focus())
            ends = _clip(ops, breaks[0], low, high), _clip(ops, breaks[-1], low, high)
            rule = within(xp.concat([fixed, finer]), *ends)
        return rule

    @property
    def ops(self) -> Ops:
        return self.evidence.backend.ops

    @cached_property
    def points(self) -> Points:
        """[3, P, ...]"""
        return self._between(self.edges[:-1], self.edges[1:])

    @cached_property
    def log_masses(self) -> Array:
        """The integral over each piece, [P, ...]."""
        return self.ops.logsumexp(self.points.log_terms, 0)

    @cached_property
    def log_total(self) -> Array:
        return self.ops.logsumexp(self.log_masses, 0)

    def with_cuts(self, labels: Array) -> Self:
        """With the pieces cut at further labels [K, ...]."""
        more = _clip(self.ops, self.evidence.coordinate(labels), self.edges[0], self.edges[-1])
        return replace(self, edges=self.ops.xp.sort(self.ops.xp.concat([self.edges, more]), axis=0))

    def average(self, values: Array) -> Array:
        """The mean, under the normalised product, of values [3, P, ...] at the `points`."""
        xp = self.ops.xp
        return xp.sum(xp.exp(self.points.log_terms - self.log_total) * values, axis=(0, 1))

    def share_below(self, y: Array) -> Array:
        """The share of the integral that lies at or below labels `y`."""
        v = _clip(self.ops, self.evidence.coordinate(y), self.edges[0], self.edges[-1])
        piece = search(self.ops, self.edges[:-1], v)
        part = self._share(look_up(self.ops, self.edges, piece), v)
        return look_up(self.ops, self._shares_before, piece) + part

    def quantile(self, share: Array) -> Array:
        """The inverse of `share_below`."""
        ops, xp = self.ops, self.ops.xp
        # Rounding must not carry a share past the last piece that has mass.
        share = share * self._shares_before[-1] * (1 - xp.finfo(share.dtype).eps)
        piece = search(ops, self._shares_before[:-1], share)
        left, right = (look_up(ops, self.edges, piece + side) for side in (0, 1))
        before, after = (look_up(ops, self._shares_before, piece + side) for side in (0, 1))
        tiny = xp.finfo(share.dtype).smallest_normal
        v = left + (right - left) * (share - before) / xp.clip(after - before, min=tiny)
        for _ in range(_NEWTON_STEPS):
            miss = share - before - self._share(left, v)
            density = xp.exp(self._at(v[None]).log_terms[0] - self.log_total)
            # A step stops short of the piece's ends, where the prior's density may be another.
            v = _clip(ops, v + miss / xp.clip(density, min=tiny), (left + v) / 2, (v + right) / 2)
        return self.evidence.label(v)

    @cached_property
    def _shares_before(self) -> Array:
        shares = self.ops.xp.exp(self.log_masses - self.log_total)
        return self.ops.xp.cumulative_sum(shares, axis=0, include_initial=True)

    def _share(self, left: Array, right: Array) -> Array:
        log_mass = self.ops.logsumexp(self._between(left, right).log_terms, 0)
        return self.ops.xp.exp(log_mass - self.log_total)

    def _at(self, v: Array) -> Points:
        """With the log of the integrand as the terms."""
        xp, y = self.ops.xp, self.evidence.label(v)
        logs = self.evidence.log_density(y) + self.evidence.log_slope(v, y) + self.log_prior(y)
        # A log this large has no correct digit, and its rounding error alone could overflow.
        return Points(v, y, xp.where(xp.abs(logs) < 1 / xp.finfo(v.dtype).eps, logs, EMPTY))

    def _between(self, left: Array, right: Array) -> Points:
        xp, half = self.ops.xp, (right - left) / 2
        places, log_weights = (
            in_front(beside(self.ops, each, half), half.ndim + 1)
            for each in (1 + _POINTS, np.log(_WEIGHTS))
        )
        v, y, logs = self._at(left + half * places)
        log_half = xp.where(half > 0, xp.log(xp.where(half > 0, half, 1.0)), EMPTY)
        return Points(v, y, logs + log_weights + log_half)

    def _focus(self) -> tuple[Array, Array, Array]:
        """Cuts [K, ...] around the product's mass, and the ends of the part that counts."""
        xp, left, right = self.ops.xp, self.edges[:-1], self.edges[1:]
        mean = self.average(self.points.v)
        spread = xp.sqrt(self.average(xp.clip(self.points.v - mean, -1e18, 1e18) ** 2))
        spread = xp.maximum(spread, _LEAST_SPREAD * self.average(right - left))
        finer = mean + spread * in_front(beside(self.ops, _FINER_CUTS, mean), mean.ndim + 1)
        counts = self.log_masses >= self.log_total - _NEGLIGIBLE
        # At an end that counts, the limit must not take the place of the prior's own end.
        margin = xp.where(counts, right - left, 0.0)
        low = xp.min(xp.where(counts, left - margin / 64, np.inf), axis=0)
        return finer, low, xp.max(xp.where(counts, right + margin / 64, -np.inf), axis=0)


def cuts_at(evidence: Evidence, count: int) -> Array:
    """`count` coordinates [C · count, ...] for each of the evidence's modes.

    They are evenly spaced in its bulk, and reach 10⁶ spreads out, for heavy tails.
    """
    ops, (centres, spreads), steps = (
        evidence.backend.ops,
        evidence.modes(),
        np.linspace(-1, 1, count),
    )
    distances = beside(ops, np.sinh(7.2 * steps + 8.3 * steps**3), centres)
    cuts = centres + spreads * in_front(distances, centres.ndim + 1)
    return ops.xp.reshape(cuts, (-1, *cuts.shape[2:]))


def in_front(table: Array, ndim: int) -> Array:
    """A table [K, ...] with axes of length one added after its first, up to `ndim` in all."""
    return table.reshape((table.shape[0], *[1] * (ndim - table.ndim), *table.shape[1:]))


def look_up(ops: Ops, table: Array, index: Array) -> Array:
    """The entries of tables [K, ...] at an index that their other axes broadcast against."""
    return ops.xp.take_along_axis(in_front(table, index.ndim + 1), index[None], axis=0)[0]


def search(ops: Ops, table: Array, values: Array) -> Array:
    """The last entry of sorted tables [K, ...] that is at most each value, or else the first."""
    xp, count = ops.xp, table.shape[0]
    index = xp.astype(ops.constant(values + table[0]) > np.inf, xp.asarray(0).dtype)
    for power in reversed(range((count - 1).bit_length())):
        trial = xp.clip(index + 2**power, max=count - 1)
        index = xp.where(look_up(ops, table, trial) <= values, trial, index)
    return index


def _clip(ops: Ops, values: Array, low: Array, high: Array) -> Array:
    # A tie in `minimum` or `maximum` would halve the gradient.
    return ops.xp.where(values < low, low, ops.xp.where(values > high, high, values))
