"""Where a prior's labels lie, and the change of variable by which a latent label is sampled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bpd_models.backend import Array, Backend, Ops, beside
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors import Binned, GaussianMixture, LabelPrior

# The normal score of a prior's very end.
_FURTHEST = 37.0


def standard_support(backend: Backend, prior: LabelPrior) -> Any:
    """The library's own constraint, or None if the prior has atoms or steps."""
    constraints = backend.dist.constraints
    if prior.dim > 1:
        return constraints.real_vector if isinstance(prior, GaussianMixture) else None
    if prior.atoms is not None or (isinstance(prior, Binned) and len(prior.mass) > 1):
        return None
    low, high = map(float, ends_of(prior))
    if np.isinf(high):
        return constraints.real if np.isinf(low) else constraints.greater_than(low)
    return constraints.less_than(high) if np.isinf(low) else constraints.interval(low, high)


def ends_of(prior: LabelPrior) -> np.ndarray:
    """The least and the greatest label that a scalar prior can give."""
    if isinstance(prior, GaussianMixture) and (prior.atoms is None or prior.atoms.rest):
        return np.array([-np.inf, np.inf]) if prior.bounds is None else prior.bounds
    return prior.quantile([0.0, 1.0])


class LabelSupport:
    """The part of a library's constraint that stands for the labels of a `prior`."""

    prior: LabelPrior

    @property
    def lower_bound(self) -> Any:
        return self._ends[0]

    @property
    def upper_bound(self) -> Any:
        return self._ends[1]

    def contains(self, ops: Ops, y: Array) -> Array:
        parts = _columns(self.prior, y * 1.0)
        found = [_contains(ops, *pair) for pair in zip(self.prior.marginals, parts, strict=True)]
        return ops.xp.all(ops.xp.stack(found), axis=0)

    def __repr__(self) -> str:
        return f"labels of {self.prior!r}"

    @property
    def _ends(self) -> Any:
        ends = np.transpose([ends_of(part) for part in self.prior.marginals])
        return ends[:, 0].tolist() if self.prior.dim == 1 else ends


def _contains(ops: Ops, prior: LabelPrior, y: Array) -> Array:
    low, high = beside(ops, ends_of(prior), y)
    inside = (y >= low) & (y <= high)
    if prior.atoms is None or not prior.atoms.is_discrete:
        return inside
    return inside & beside(ops, prior.atoms, y).contains(y, ops)


@dataclass(frozen=True, eq=False)
class LabelTransform:
    """From the real line to a prior's labels, a coordinate at a time."""

    backend: Backend
    prior: LabelPrior

    def __post_init__(self) -> None:
        if any(part.atoms is not None for part in self.prior.marginals):
            raise ValueError(
                f"a label from {self.prior!r} can take single values with a probability of their "
                "own, so NUTS and SVI cannot move it by gradients. Observe it with obs=, or give "
                "a latent label a prior without atoms, such as prior.to_binned().spread()"
            )

    def forward(self, u: Array) -> Array:
        return self._joined([part(each) for part, each in self._pairs(u)])

    def inverse(self, y: Array) -> Array:
        return self._joined([part.inv(each) for part, each in self._pairs(y)])

    def log_jacobian(self, u: Array, y: Array) -> Array:
        triples = zip(self._pairs(u), _columns(self.prior, y), strict=True)
        return sum(part.log_abs_det_jacobian(each, label) for (part, each), label in triples)

    def _pairs(self, values: Array) -> list[tuple[Any, Array]]:
        pairs = []
        for prior, column in zip(self.prior.marginals, _columns(self.prior, values), strict=True):
            support = standard_support(self.backend, prior)
            own = _Quantiles(self.backend.ops, prior)
            pairs.append((own if support is None else self.backend.biject_to(support), column))
        return pairs

    def _joined(self, columns: list[Array]) -> Array:
        return columns[0] if self.prior.dim == 1 else self.backend.ops.xp.stack(columns, axis=-1)


@dataclass(frozen=True, eq=False)
class _Quantiles:
    """y = Q(Φ(u)), with Q the quantile function of a binned prior.

    A density of steps has no gradient, so a sampler or a guide would not feel it. The Jacobian
    cancels the steps, and leaves u a standard normal under the prior.
    """

    ops: Ops
    prior: LabelPrior

    @cached_property
    def _cells(self) -> np.ndarray:
        """The ends, mass, mass before, mass after and first normal score [6, G] of each cell."""
        table = self.prior.cumulative
        left, right, mass = table.parted(np.empty(0))
        before, after = table.below(left), table.above(right)
        scores = np.where(before < 0.5, special.ndtri(before), -special.ndtri(table.above(left)))
        return np.array([left, right, mass, before, after, scores.clip(-_FURTHEST, _FURTHEST)])

    def __call__(self, u: Array) -> Array:
        xp, (left, right, mass, _, _, score) = self.ops.xp, self._cell_of(u, -1)
        share = xp.exp(GAUSSIAN.log_mass(self.ops, score, xp.maximum(u, score))) / mass
        return xp.minimum(left + share * (right - left), right)

    def inv(self, y: Array) -> Array:
        xp, (left, right, mass, before, after, _) = self.ops.xp, self._cell_of(y, 0)
        share = xp.clip((y - left) / (right - left), 0.0, 1.0)
        below, above = before + share * mass, after + (1 - share) * mass
        nearer = xp.clip(
            xp.where(below < above, below, above), min=xp.finfo(y.dtype).smallest_normal
        )
        return xp.where(below < above, self.ops.ndtri(nearer), -self.ops.ndtri(nearer))

    def log_abs_det_jacobian(self, u: Array, y: Array) -> Array:
        left, right, mass, *_ = self._cell_of(u, -1)
        return GAUSSIAN.log_pdf(self.ops, u) - self.ops.xp.log(mass / (right - left))

    def _cell_of(self, values: Array, row: int) -> Array:
        cells = beside(self.ops, self._cells, values)
        place = self.ops.xp.searchsorted(
            cells[row, 1:], self.ops.constant(values) + 0, side="right"
        )
        return cells[:, place]


def _columns(prior: LabelPrior, values: Array) -> list[Array]:
    # The product copies a column, which torch's searchsorted wants contiguous.
    return [values] if prior.dim == 1 else [1 * values[..., d] for d in range(prior.dim)]
