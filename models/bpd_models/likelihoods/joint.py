"""Vector labels from scalar likelihoods: a Gaussian copula, and shares that sum to one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bpd_models.backend import Array, Ops

# Points, over all posterior draws, from which the shares' marginals are read.
_POINTS = 1024


@dataclass(frozen=True)
class Joint:
    """Labels [..., n, D] with the given marginals, independent if `correlation` [D, D] is None.

    The parts need `quantile(u)`. A correlation is applied on NumPy only.
    """

    ops: Ops
    parts: tuple[Any, ...]
    correlation: Array | None = None

    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def width(self) -> int:
        return max(part.width for part in self.parts)

    def log_prob(self, y: Array) -> Array:
        # The product copies the column, which torch's searchsorted wants contiguous.
        marginal = sum(part.log_prob(1 * y[..., d]) for d, part in enumerate(self.parts))
        if self.correlation is None:
            return marginal
        z = self.normal_scores(y)
        excess = np.linalg.inv(self.correlation) - np.eye(len(self.parts))
        return marginal - 0.5 * (
            np.sum(z @ excess * z, -1) + np.linalg.slogdet(self.correlation)[1]
        )

    def normal_scores(self, y: Array) -> Array:
        return special.ndtri(np.clip(self.cdf(y), 1e-12, 1 - 1e-12))

    def cdf(self, y: Array) -> Array:
        return np.stack([part.cdf(y[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.stack([part.moments() for part in self.parts], axis=-1)
        return mean, variance

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.parts[0].loc.shape, len(self.parts))

    def from_normal(self, z: Array) -> Array:
        """Labels from independent standard normals [..., D]."""
        if self.correlation is not None:
            z = z @ np.linalg.cholesky(self.correlation).T
        u = special.ndtr(z)
        return np.stack([part.quantile(u[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.from_normal(rng.standard_normal(self.shape))


@dataclass(frozen=True)
class Simplex:
    """Shares `shift + scale · y` [D] that sum to `total`; column `rest` is the remainder."""

    shift: Array
    scale: Array
    total: float
    rest: int

    @property
    def modelled(self) -> list[int]:
        return [d for d in range(self.shift.shape[0]) if d != self.rest]

    def complete(self, y: Array) -> Array:
        """All D shares from the modelled ones, scaled back to the total if these overdraw it."""
        shares = self.shift[self.modelled] + self.scale[self.modelled] * y
        left = np.maximum(self.total - shares.sum(axis=-1), 1e-9 * self.total)
        shares = np.insert(shares, self.rest, left, axis=-1)
        return (shares * self.total / shares.sum(axis=-1, keepdims=True) - self.shift) / self.scale


@dataclass(frozen=True)
class Shares:
    """A `Joint` of all shares but one. Its density is over those D − 1 shares.

    Marginals are read from fixed quasi-random points on the simplex, so means sum to the total.
    """

    ops: Ops
    joint: Joint
    simplex: Simplex

    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def width(self) -> int:
        return self.joint.width + _POINTS // self.joint.shape[0]

    def log_prob(self, y: Array) -> Array:
        # Returning to the labels' units divides by D scales, one more than there are dimensions.
        spare = self.ops.xp.log(self.simplex.scale[self.simplex.rest])
        return self.joint.log_prob(y[..., self.simplex.modelled]) + spare

    def cdf(self, y: Array) -> Array:
        return np.mean(self._points <= y, axis=0)

    def moments(self) -> tuple[Array, Array]:
        return self._points.mean(axis=0), self._points.var(axis=0)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.simplex.complete(self.joint.sample(rng))

    @cached_property
    def _points(self) -> Array:
        from scipy.stats import qmc

        n_draws, _, dim = self.joint.shape
        each = max(_POINTS // n_draws, 1)
        u = qmc.Halton(dim, rng=0).random(n_draws * each).reshape(n_draws, each, 1, dim)
        return self.simplex.complete(self.joint.from_normal(special.ndtri(u.swapaxes(0, 1))))


@dataclass(frozen=True)
class Pooled:
    """Several distributions of the same rows, whose draws are put end to end. NumPy only."""

    parts: tuple[Any, ...]
    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def atoms(self) -> Any:
        return getattr(self.parts[0], "atoms", None)

    @property
    def width(self) -> int:
        return getattr(self.parts[0], "width", 1)

    def log_prob(self, y: Array) -> Array:
        return np.concatenate([part.log_prob(y) for part in self.parts])

    def cdf(self, y: Array) -> Array:
        return np.concatenate([part.cdf(y) for part in self.parts])

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.concatenate([part.moments() for part in self.parts], axis=1)
        return mean, variance

    def sample(self, rng: np.random.Generator) -> Array:
        return np.concatenate([part.sample(rng) for part in self.parts])
