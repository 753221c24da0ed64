"""Label priors that need no density estimate: flat on a box, or a product of scalar priors."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors.binned import Binned
from bpd_models.priors.checks import as_bounds, require_scalar, set_fields
from bpd_models.priors.interface import LabelPrior
from bpd_models.priors.tally import Tally


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(LabelPrior):
    """Flat between `low` and `high`: numbers, or [D] for vector labels.

    >>> Uniform(4, 8).quantile([0.25, 0.5]).round(9)
    array([5., 6.])
    """

    low: Array
    high: Array

    def __post_init__(self) -> None:
        bounds = np.asarray(as_bounds((self.low, self.high)))
        if not np.isfinite(bounds).all() or bounds.ndim > 2:
            raise ValueError(f"Uniform needs finite ends, not ({self.low}, {self.high})")
        low, high = bounds.reshape(2) if bounds.size == 2 else bounds
        set_fields(self, low=np.array(low), high=np.array(high))

    @classmethod
    def fit(cls, y: Any, *, mask: Any = None) -> "Uniform":
        """Flat from the least label to the greatest, which then count as stated bounds."""
        values = Tally.of(y, mask).values
        return cls(values.min(axis=0), values.max(axis=0))

    def __repr__(self) -> str:
        return f"Uniform({self.low}, {self.high})"

    @property
    def dim(self) -> int:
        return self.low.shape[0] if self.low.ndim else 1

    @property
    def bounds(self) -> np.ndarray:  # type: ignore[override]
        return np.stack([self.low, self.high])

    def _log_prob(self, y: Array, ops: Ops) -> Array:
        xp = ops.xp
        inside = (y >= self.low) & (y <= self.high)
        return self._joint(ops, xp.where(inside, -xp.log(self.high - self.low), -np.inf))

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        log_mass = GAUSSIAN.log_mass(ops, (self.low - loc) / scale, (self.high - loc) / scale)
        return self._joint(ops, log_mass - ops.xp.log(self.high - self.low))

    def standardised(self, shift: Array, scale: Array) -> "Uniform":
        return Uniform((self.low - shift) / scale, (self.high - shift) / scale)

    def to_binned(self, edges: ArrayLike | None = None) -> Binned:
        require_scalar(self.dim, "to_binned")
        return Binned(self.bounds, np.zeros(1), self.bounds).to_binned(edges)

    def _marginal(self, d: int) -> "Uniform":
        return Uniform(self.low[d], self.high[d])

    def _joint(self, ops: Ops, terms: Array) -> Array:
        return terms if self.dim == 1 else ops.xp.sum(terms, axis=-1)


@dataclass(frozen=True, eq=False)
class Independent(LabelPrior):
    """p(y) = Π_d marginals[d](y_d), for two or more scalar priors."""

    marginals: tuple[LabelPrior, ...] = field()

    def __post_init__(self) -> None:
        set_fields(self, marginals=tuple(self.marginals))
        if self.dim < 2 or any(marginal.dim != 1 for marginal in self.marginals):
            raise ValueError("Independent takes two or more priors on scalar labels")

    @classmethod
    def fit(
        cls,
        y: Any,
        *,
        weights: Any = None,
        bounds: Any = None,
        mask: Any = None,
        open_ends: Any = False,
    ) -> "Independent":
        """A `Binned` prior for each coordinate of vector labels."""
        columns = Tally.of(y, mask, weights=weights).columns()
        ends: Any = as_bounds((None, None) if bounds is None else bounds)
        each = np.broadcast_to(np.reshape(ends, (2, -1)), (2, len(columns))).T
        stated = (None if np.isinf(pair).all() else pair for pair in each)
        parts = zip(columns, stated, np.broadcast_to(open_ends, each.T.shape).T, strict=True)
        return cls(tuple(Binned.fit(c, bounds=b, open_ends=o) for c, b, o in parts))

    @property
    def dim(self) -> int:
        return len(self.marginals)

    @property
    def bounds(self) -> np.ndarray | None:  # type: ignore[override]
        stated = [marginal.bounds for marginal in self.marginals]
        if all(ends is None for ends in stated):
            return None
        return np.transpose([np.array([-np.inf, np.inf]) if e is None else e for e in stated])

    def with_density(self) -> "Independent":
        return Independent(tuple(marginal.with_density() for marginal in self.marginals))

    def _log_prob(self, y: Array, ops: Ops) -> Array:
        return sum(p.log_prob(y[..., d], ops) for d, p in enumerate(self.marginals))

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        scale = scale * ops.xp.ones_like(loc)
        marginals = enumerate(self.marginals)
        return sum(p.log_normaliser(ops, loc[..., d], scale[..., d]) for d, p in marginals)

    def standardised(self, shift: Array, scale: Array) -> "Independent":
        units = zip(np.broadcast_to(shift, self.dim), np.broadcast_to(scale, self.dim), strict=True)
        pairs = zip(self.marginals, units, strict=True)
        return Independent(tuple(marginal.standardised(*unit) for marginal, unit in pairs))

    def to_binned(self, edges: ArrayLike | None = None) -> NoReturn:
        raise ValueError("to_binned needs scalar labels: call it on one of `prior.marginals`")
