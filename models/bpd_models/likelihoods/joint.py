"""Vector labels from scalar likelihoods: a Gaussian copula, and shares that sum to one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bpd_models.backend import Array, Ops

# Points, over all posterior draws, from which the shares' marginals are read.
_POINTS = 1024
_JUMP_POINTS = 64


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
        # At an atom the copula's density is averaged over the jump of the cdf.
        upper = self.cdf(y)[None]
        if any(self.atoms):
            pairs = zip(self.atoms, np.moveaxis(y, -1, 0), strict=True)
            below = np.stack([a.just_below(v) if a else v for a, v in pairs], axis=-1)
            steps = _quasi_random(_JUMP_POINTS, y.shape[-1])
            lower = self.cdf(below)[None]
            upper = lower + (upper - lower) * steps.reshape(
                -1, *[1] * (lower.ndim - 2), y.shape[-1]
            )
        z = special.ndtri(np.clip(upper, 1e-12, 1 - 1e-12))
        excess = np.linalg.inv(self.correlation) - np.eye(len(self.parts))
        copula = self.ops.logsumexp(-0.5 * np.sum(z @ excess * z, -1), 0) - np.log(len(z))
        return marginal + copula - 0.5 * np.linalg.slogdet(self.correlation)[1]

    @property
    def atoms(self) -> tuple[Any, ...]:
        return tuple(getattr(part, "atoms", None) for part in self.parts)

    def normal_scores(self, y: Array) -> Array:
        return special.ndtri(np.clip(self.cdf(y), 1e-12, 1 - 1e-12))

    def cdf(self, y: Array) -> Array:
        return np.stack([part.cdf(y[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.stack([part.moments() for part in self.parts], axis=-1)
        return mean, variance

    @cached_property
    def batch_shape(self) -> tuple[int, ...]:
        return (*self.parts[0].moments()[0].shape, len(self.parts))

    def from_normal(self, z: Array) -> Array:
        """Labels from independent standard normals [..., D]."""
        if self.correlation is not None:
            z = z @ np.linalg.cholesky(self.correlation).T
        u = special.ndtr(z)
        return np.stack([part.quantile(u[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.from_normal(rng.standard_normal(self.batch_shape))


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
        return self.joint.width + _POINTS // self.joint.batch_shape[0]

    def log_prob(self, y: Array) -> Array:
        # Returning to the labels' units divides by D scales, one more than there are dimensions.
        spare = self.ops.xp.log(self.simplex.scale[self.simplex.rest])
        modelled = y[..., self.simplex.modelled]
        # A mass is not stretched by that, so an atom's scale is cancelled too.
        for d, atoms in enumerate(self.joint.atoms):
            if atoms is not None:
                log_scale = self.ops.xp.log(self.simplex.scale[self.simplex.modelled[d]])
                spare = spare + log_scale * atoms.contains(modelled[..., d], self.ops)
        return self.joint.log_prob(modelled) + spare

    def cdf(self, y: Array) -> Array:
        return np.mean(self._points <= y, axis=0)

    def moments(self) -> tuple[Array, Array]:
        return self._points.mean(axis=0), self._points.var(axis=0)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.simplex.complete(self.joint.sample(rng))

    @cached_property
    def _points(self) -> Array:
        n_draws, _, dim = self.joint.batch_shape
        each = max(_POINTS // n_draws, 1)
        u = _quasi_random(n_draws * each, dim).reshape(n_draws, each, 1, dim)
        return self.simplex.complete(self.joint.from_normal(special.ndtri(u.swapaxes(0, 1))))


@dataclass(frozen=True)
class Pooled:
    """Several distributions of the same rows, whose draws are put end to end. NumPy only."""

    parts: tuple[Any, ...]
    row_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, parts: list[Any]) -> "Pooled":
        """Each part is first averaged over its own draws, if it can be."""
        return cls(tuple(part.mixed() if hasattr(part, "mixed") else part for part in parts))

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


def _quasi_random(count: int, dim: int) -> Array:
    from scipy.stats import qmc

    return qmc.Halton(dim, rng=0).random(count)
