"""Scalar evidence times a scalar label prior: its normaliser, cdf, moments and draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from bpd_models.backend import Array, Backend, Ops, beside
from bpd_models.distributions.evidence import (
    LOCATION_SCALE,
    Evidence,
    kind_of,
)
from bpd_models.distributions.quadrature import Quadrature, in_front, look_up, search
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE, Family, StudentFamily, read_spline
from bpd_models.priors import Binned, GaussianMixture, LabelPrior
from bpd_models.priors.mixed import EMPTY

Uniforms: TypeAlias = Callable[[tuple[int, ...]], Array]
"""Draws an array of independent numbers in (0, 1). It may be called only once."""

# A table of the normaliser has a knot for this many rows, within limits.
_ROWS_PER_KNOT, _FEWEST_KNOTS, _MOST_KNOTS = 64, 64, 256
# A spline's error is about a thirtieth of its table's fourth differences.
_ROUGHEST = 3e-3
# A mixture's density is integrated out to this many standard deviations.
_REACH = 1e6


@dataclass(frozen=True, eq=False)
class ScalarProduct:
    """Evidence times a scalar `prior`, which is held in NumPy.

    Normal evidence has a closed-form normaliser, and under a binned prior so has any `Family`. All
    else comes from a `Quadrature` of the prior's density, and a sum over its listed atoms.
    """

    evidence: Evidence
    prior: Binned | GaussianMixture

    @classmethod
    def of(cls, backend: Backend, distribution: Any, prior: LabelPrior) -> "ScalarProduct":
        prior = prior if isinstance(prior, GaussianMixture) else prior.to_binned()
        return cls(Evidence(backend, distribution, float(prior.mean), float(unit_of(prior))), prior)

    @property
    def ops(self) -> Ops:
        return self.evidence.backend.ops

    @property
    def like(self) -> Array:
        return self.evidence.like

    def log_prob(self, y: Array) -> Array:
        ops, normaliser = self.ops, self._log_normaliser()
        # Atoms are recognised in the labels' own precision.
        prior = beside(ops, self.prior, y)
        if self._family is not None:
            return prior.log_shifted(y, ops, *self._location_and_scale, normaliser, self._family)
        step = partial(self._log_step, y + self.like)
        found = prior.log_product(y, ops, self.evidence.log_density(y), step, normaliser)
        return ops.xp.where(found > EMPTY / 2, found, -np.inf)

    def cdf(self, y: Array) -> Array:
        xp, atoms, (rest, listed) = self.ops.xp, self._moved.atoms, self._shares
        y = xp.clip(y + self.like, -1e30, 1e30)
        below = 0.0
        if self._has_density:
            position = y if atoms is None else atoms.edge_above(y, self.ops)
            below = rest * self._rule.share_below(position)
        if self._has_atoms:
            reached = in_front(atoms.points, y.ndim + 1) <= atoms.just_above(y, self.ops)
            below = below + xp.sum(xp.where(reached, in_front(listed, y.ndim + 1), 0.0), axis=0)
        return xp.clip(below, 0.0, 1.0)

    def moments(self) -> tuple[Array, Array]:
        xp, (rest, listed) = self.ops.xp, self._shares
        averages = []
        if self._has_density:
            rule, labels, rounding = self._rounded_points()
            averages.append(lambda f, extra: rest * rule.average(f(labels) + extra * rounding))
        if self._has_atoms:
            averages.append(lambda f, _: xp.sum(listed * f(self._points), axis=0))
        mean = sum(average(lambda y: y, 0.0) for average in averages)
        return mean, sum(average(lambda y: (y - mean) ** 2, 1.0) for average in averages)

    def sample(self, uniforms: Uniforms, shape: tuple[int, ...]) -> Array:
        xp, atoms, (choice, part, level) = self.ops.xp, self._moved.atoms, uniforms((3, *shape))
        rest, listed = self._shares
        if self._has_density:
            ends = self._breaks[0], self._breaks[-1]
            drawn = self._rule.quantile(level) if self._family is None else self._draw(part, level)
            drawn = xp.clip(drawn, *ends)
            if self._spacing:
                inside = xp.clip(drawn, ends[0] + self._spacing / 4, ends[1] - self._spacing / 4)
                drawn = atoms.at(xp.round(atoms.index(inside)))
        if not self._has_atoms:
            return drawn
        atom = atoms.points[_choose(self.ops, listed, level)]
        return xp.where(choice < rest, drawn, atom) if self._has_density else atom

    def _draw(self, part: Array, level: Array) -> Array:
        """From one of the `_overlaps`, in which the product is a truncated one of the family."""
        ops, xp, prior, (loc, scale) = self.ops, self.ops.xp, self._moved, self._location_and_scale
        shares = xp.exp(self._overlaps - ops.logsumexp(self._overlaps, 0))
        index = _choose(ops, shares, part)
        if isinstance(prior, Binned):
            low, high = prior.edges[index], prior.edges[index + 1]
        else:
            low, high = self._breaks[0], self._breaks[-1]
            products = (xp.moveaxis(each, -1, 0) for each in prior.products(loc, scale**2))
            loc, scale = (look_up(ops, each, index) for each in products)
        assert self._family is not None
        low, high = ((end - loc) / scale + xp.zeros_like(level) for end in (low, high))
        return loc + scale * self._family.quantile_between(ops, low, high, level)

    @cached_property
    def _overlaps(self) -> Array:
        """The log of each cell's or each component's term [C, ...] of a closed-form normaliser."""
        family = (self._family,) if isinstance(self.prior, Binned) else ()
        terms = self._moved.log_overlaps(self.ops, *self._location_and_scale, *family)
        return self.ops.xp.moveaxis(terms, -1, 0)

    @cached_property
    def _moved(self) -> Any:
        return beside(self.ops, self.prior, self.like)

    @property
    def _has_density(self) -> bool:
        return self.prior.atoms is None or bool(self.prior.atoms.rest)

    @property
    def _has_atoms(self) -> bool:
        return self.prior.atoms is not None and len(self.prior.atoms.values) > 0

    @property
    def _spacing(self) -> float:
        return 0.0 if self.prior.atoms is None else float(self.prior.atoms.spacing)

    @property
    def _points(self) -> Array:
        return in_front(self._moved.atoms.points, self.like.ndim + 1)

    @cached_property
    def _family(self) -> Family | None:
        """The evidence's, if its integral over the prior needs no quadrature."""
        distribution, is_binned = self.evidence.distribution, isinstance(self.prior, Binned)
        if (kind := kind_of(distribution)) in ("StudentT", "Cauchy") and is_binned:
            freedom = 1.0 if kind == "Cauchy" else _shared(distribution.df)
            return None if freedom is None else StudentFamily(self._zero + freedom)
        return {"Normal": GAUSSIAN, "Laplace": LAPLACE if is_binned else None}.get(kind)

    @property
    def _zero(self) -> Array:
        return self.like[(0,) * self.like.ndim]

    @property
    def _location_and_scale(self) -> tuple[Array, Array]:
        distribution = self.evidence.distribution
        return distribution.loc + self.like, distribution.scale + self.like

    @cached_property
    def _breaks(self) -> Array:
        """The labels [G] between which the prior's density is smooth, from end to end."""
        if isinstance(prior := self.prior, Binned):
            return self._moved.edges
        edges = np.r_[prior.own_edges(), prior.mean + _REACH * unit_of(prior) * np.array([-1, 1])]
        edges = edges if (ends := prior.ends()) is None else np.clip(edges, *ends)
        return beside(self.ops, np.unique(edges), self.like)

    def _quadrature(self, breaks: Array, passes: int) -> Quadrature:
        def log_prior(y: Array) -> Array:
            # A binned prior has one density in a piece, which is read at its middle point.
            middle = y.shape[0] // 2
            read = y[middle : middle + 1] if isinstance(self.prior, Binned) else y
            return self._moved.log_unrounded(read, self.ops)

        return Quadrature.of(self.evidence, log_prior, breaks, passes)

    @cached_property
    def _rule(self) -> Quadrature:
        return self._quadrature(in_front(self._breaks, self.like.ndim + 1), passes=2)

    def _log_parts(self, log_total: Callable[[], Array]) -> Array:
        """The integral over the density, and then the term of each listed atom, [1 + A, ...]."""
        xp, atoms = self.ops.xp, self.prior.atoms
        parts = [(self.like + EMPTY)[None]]
        if self._has_density:
            parts = [log_total()[None] + (0.0 if atoms is None else float(np.log(atoms.rest)))]
        if self._has_atoms:
            log_masses = in_front(xp.log(self._moved.atoms.masses), self.like.ndim + 1)
            parts.append(log_masses + self.evidence.log_density(self._points))
        return xp.concat(parts)

    @cached_property
    def _shares(self) -> tuple[Array, Array]:
        """The probability of the density's part, and those [A, ...] of the listed atoms."""
        is_closed, total = self._family is not None, self.ops.logsumexp
        parts = self._log_parts(
            lambda: total(self._overlaps, 0) if is_closed else self._rule.log_total
        )
        shares = self.ops.xp.exp(parts - self.ops.logsumexp(parts, 0))
        return shares[0], shares[1:]

    def _rounded_points(self) -> tuple[Quadrature, Array, Array]:
        """A rule, the labels that its points stand for, and the variance that rounding adds."""
        ops, rule, atoms, step = self.ops, self._rule, self._moved.atoms, self._spacing
        if not step:
            return rule, rule.points.y, 0.0
        # Each piece now lies within one step of the lattice, or spans whole steps.
        above = atoms.edge_above(ops.constant(self.evidence.label(rule.edges)), ops)
        rule = rule.with_cuts(ops.xp.concat([above - step, above, above + step]))
        y = rule.points.y
        is_narrow = y[-1] - y[0] < step
        labels = ops.xp.where(is_narrow, atoms.at(ops.xp.round(atoms.index(y))), y)
        return rule, labels, ops.xp.where(is_narrow, ops.xp.zeros_like(y), step**2 / 12)

    def _log_step(self, y: Array) -> Array:
        """log ∫ evidence × the prior's density, over the lattice's step around each label."""
        half = self._spacing / 2
        return self._quadrature(self.ops.xp.stack([y - half, y + half]), passes=0).log_total

    def _exact_log_normaliser(self) -> Array:
        if self._family is not None:
            return self._moved.log_normaliser(self.ops, *self._location_and_scale, self._family)
        breaks = in_front(self._breaks, self.like.ndim + 1)
        return self.ops.logsumexp(self._log_parts(lambda: self._quadrature(breaks, 1).log_total), 0)

    def _log_normaliser(self) -> Array:
        distribution, rows = self.evidence.distribution, int(np.prod(self.like.shape))
        if kind_of(distribution) not in LOCATION_SCALE:
            return self._exact_log_normaliser()
        names = distribution.arg_constraints.keys() - {"loc"}
        shared = {name: _shared(getattr(distribution, name)) for name in names}
        fewest = int(np.clip(rows // _ROWS_PER_KNOT, _FEWEST_KNOTS, _MOST_KNOTS))
        counts = [count for count in (fewest, 4 * fewest) if 3 * count < rows]
        return self._from_spline(shared, [] if any(v is None for v in shared.values()) else counts)

    def _from_spline(self, shared: dict[str, Array], counts: list[int]) -> Array:
        """The log normaliser of rows that differ only in their location.

        It is read off a spline with the first of the `counts` of knots that proves accurate.
        """
        if not counts:
            return self._exact_log_normaliser()
        ops, xp, (count, *more) = self.ops, self.ops.xp, counts
        loc, scale = self._location_and_scale[0], ops.constant(self._zero + shared["scale"])
        low, high = xp.min(ops.constant(loc)), xp.max(ops.constant(loc))
        step = xp.maximum((high - low) / (count - 6), scale / 16)
        knots = low + step * beside(ops, np.arange(count) - 2.5, loc)
        at_knots = type(self.evidence.distribution)(loc=knots, **shared)
        tabulated = ScalarProduct(replace(self.evidence, distribution=at_knots), self.prior)
        table = tabulated._exact_log_normaliser()
        is_smooth = xp.max(xp.abs(xp.diff(ops.constant(table), n=4))) < _ROUGHEST
        spline = partial(read_spline, ops, table, (loc - low) / step + 0.5)
        # A fresh object, since JAX must not find a traced array cached outside its branch.
        fresh = ScalarProduct(replace(self.evidence), self.prior)
        return ops.either(
            is_smooth & (step < scale), spline, partial(fresh._from_spline, shared, more)
        )


def _choose(ops: Ops, shares: Array, level: Array) -> Array:
    """An index, with chances in proportion to `shares` [C, ...], from uniform numbers."""
    before = ops.xp.cumulative_sum(shares, axis=0, include_initial=True)
    return search(ops, before[:-1], level * before[-1] * (1 - ops.xp.finfo(level.dtype).eps))


def _shared(parameter: Array) -> Array | None:
    """A distribution's parameter as a scalar, or None if it may differ between rows."""
    shape = np.shape(parameter)
    # torch broadcasts its parameters, and then a shared one has no stride.
    strides = parameter.stride() if hasattr(parameter, "stride") else shape
    if any(length > 1 and stride for length, stride in zip(shape, strides, strict=True)):
        return None
    return parameter[(0,) * len(shape)] if shape else parameter


def unit_of(prior: LabelPrior) -> np.ndarray:
    return np.array(float(prior.std) or 1.0)
