"""Vector labels from scalar likelihoods: a Gaussian copula, and shares that sum to one."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from bpd_models.backend import Array, Ops, label_shape
from bpd_models.likelihoods.cells import CellEvidence, Product
from bpd_models.likelihoods.copula import log_copula, quasi_random
from bpd_models.marginals import Average, Marginal, Simulated

if TYPE_CHECKING:
    from bpd_models.predictive import Distribution

# Points, over all posterior draws, from which the shares' marginals are read.
_POINTS = 1024


@dataclass(frozen=True)
class Joint:
    """Labels [..., n, D] with the given marginals, independent if `correlation` [D, D] is None.

    A correlation is applied on NumPy only.
    """

    ops: Ops
    parts: tuple[Product | CellEvidence, ...]
    correlation: Array | None = None

    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (*label_shape(self.parts[0]), len(self.parts))

    @property
    def width(self) -> int:
        return max(part.width for part in self.parts)

    def log_prob(self, y: Array) -> Array:
        # The product copies the column, which torch's searchsorted wants contiguous.
        marginal = sum(part.log_prob(1 * y[..., d]) for d, part in enumerate(self.parts))
        if self.correlation is None:
            return marginal
        return marginal + log_copula(self.correlation, self.levels(y))

    def levels(self, y: Array) -> Array:
        """Each coordinate's cdf before and after what was seen of it, [2, ..., n, D]."""
        return np.stack([part.levels(y[..., d]) for d, part in enumerate(self.parts)], axis=-1)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return tuple(part.marginals[0] for part in self._on_cells)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.stack([part.moments() for part in self._on_cells], axis=-1)
        return mean, variance

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (*self._on_cells[0].log_weights.shape[:-1], len(self.parts))

    def from_normal(self, z: Array) -> Array:
        """Labels from independent standard normals [..., D]."""
        if self.correlation is not None:
            z = z @ np.linalg.cholesky(self.correlation).T
        u = special.ndtr(z)
        return np.stack([part.quantile(u[..., d]) for d, part in enumerate(self._on_cells)], -1)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.from_normal(rng.standard_normal(self.batch_shape))

    @property
    def _on_cells(self) -> list[CellEvidence]:
        return [part.summary for part in self.parts]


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
    def label_shape(self) -> tuple[int, ...]:
        return self.joint.label_shape[0], self.simplex.shift.shape[0]

    @property
    def width(self) -> int:
        return self.joint.width + _POINTS // self.joint.batch_shape[0]

    def log_prob(self, y: Array) -> Array:
        # Returning to the labels' units divides by D scales, one more than there are dimensions.
        spare = self.ops.xp.log(self.simplex.scale[self.simplex.rest])
        modelled = y[..., self.simplex.modelled]
        # A mass is not stretched by that, so an atom's scale is cancelled too.
        for d, part in enumerate(self.joint.parts):
            if (atoms := part.atoms) is not None:
                log_scale = self.ops.xp.log(self.simplex.scale[self.simplex.modelled[d]])
                spare = spare + log_scale * atoms.contains(modelled[..., d], self.ops)
        return self.joint.log_prob(modelled) + spare

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        points = self._points.reshape(-1, *self._points.shape[2:])
        return tuple(map(Simulated, np.moveaxis(points, -1, 0)))

    def moments(self) -> tuple[Array, Array]:
        return self._points.mean(axis=0), self._points.var(axis=0)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.simplex.complete(self.joint.sample(rng))

    @cached_property
    def _points(self) -> Array:
        n_draws, _, dim = self.joint.batch_shape
        each = max(_POINTS // n_draws, 1)
        u = quasi_random(n_draws * each, dim).reshape(n_draws, each, 1, dim)
        return self.simplex.complete(self.joint.from_normal(special.ndtri(u.swapaxes(0, 1))))


@dataclass(frozen=True)
class Pooled:
    """Several distributions of the same rows, whose draws are put end to end. NumPy only."""

    parts: tuple["Distribution", ...]
    row_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def width(self) -> int:
        return self.parts[0].width

    @property
    def correlation(self) -> Array | None:
        return getattr(self.parts[0], "correlation", None)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return tuple(map(Average, zip(*(part.marginals for part in self.parts), strict=True)))

    def log_prob(self, y: Array) -> Array:
        return np.concatenate([part.log_prob(y) for part in self.parts])

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.concatenate([part.moments() for part in self.parts], axis=1)
        return mean, variance

    def sample(self, rng: np.random.Generator) -> Array:
        return np.concatenate([part.sample(rng) for part in self.parts])
