"""Evidence times a label prior, summarised by one quadrature.

Each row has its own cells, on which the evidence is taken as constant. Within a cell the prior
keeps its shape and its atoms, so the cells need to follow the evidence alone. All of this is NumPy.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import Family
from bpd_models.marginals import Marginal
from bpd_models.priors import Atoms, LabelPrior

N_CUTS = 97
"""The cuts of location-scale evidence, with which its quantiles are right to about 0.002 sd."""

# Those cuts span all labels whose probability is within this many nats of the greatest.
_DEPTH = 21.0
# Differences of partial moments have no correct digits in a cell with less mass than this.
_LEAST_MASS = 1e-11
_TINY = float(np.finfo(float).tiny)


@dataclass(frozen=True, eq=False)
class Cells:
    """A scalar `prior`, parted into the cells (cuts[k − 1], cuts[k]].

    `cuts` are [K − 1], or [n, K − 1] if they differ by row. They are sorted, a tie makes an empty
    cell, and the two outer cells are open-ended.
    """

    prior: LabelPrior
    cuts: np.ndarray

    @cached_property
    def edges(self) -> np.ndarray:
        """The cells' ends [..., K + 1], as positions in the prior's table."""
        edges = np.empty((*self.cuts.shape[:-1], self.cuts.shape[-1] + 2))
        edges[..., 0], edges[..., -1] = -np.inf, np.inf
        edges[..., 1:-1] = self.prior.cumulative.position(self.cuts)
        return edges

    @cached_property
    def mass(self) -> np.ndarray:
        """The prior probability [..., K] of each cell."""
        return _between(*self._sums[..., :-1], *self._sums[..., 1:])

    @cached_property
    def log_mass(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.mass)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The prior's mean and variance [..., K] within each cell."""
        table, mass = self.prior.cumulative, np.maximum(self.mass, _TINY)
        first, second = (np.diff(each) for each in table.partial_moments(self.edges))
        edges = np.clip(self.edges, table.edges[0], table.edges[-1])
        low, high, is_precise = edges[..., :-1], edges[..., 1:], mass > _LEAST_MASS
        means = np.clip(np.where(is_precise, first / mass, (low + high) / 2), low, high)
        most = (high - low) ** 2 / 4
        return means, np.where(is_precise, np.clip(second / mass - means**2, 0.0, most), most / 3)

    def find(self, y: np.ndarray) -> np.ndarray:
        """The cell of each label. An atom that a cut misses only by rounding is below that cut."""
        atoms = self.prior.atoms
        y = y if atoms is None else np.where(atoms.contains(y), atoms.just_below(y), y)
        return np.count_nonzero(self.edges[..., 1:-1] < y[..., None], axis=-1)

    def share(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A cell for each label, and the share of that cell's mass up to the label."""
        table = self.prior.cumulative
        y = table.position(y)
        cell = np.count_nonzero(self.edges[..., 1:-1] < y[..., None], axis=-1)
        below, above = (pick(each, cell) for each in self._sums)
        part = _between(below, above, table.below(y), table.above(y))
        return cell, np.minimum(part / np.maximum(pick(self.mass, cell), _TINY), 1.0)

    def label(self, cell: np.ndarray, share: np.ndarray) -> np.ndarray:
        """The inverse of `share`."""
        # The very start of a cell belongs to the cell before it.
        part = np.clip(share, 1e-9, 1 - 1e-9) * pick(self.mass, cell)
        below, above = (pick(each, cell) for each in self._sums)
        return self.prior.cumulative.quantile(below + part, above - part)

    @cached_property
    def _sums(self) -> np.ndarray:
        table = self.prior.cumulative
        return np.stack([table.below(self.edges), table.above(self.edges)])


def _between(
    below: np.ndarray, above: np.ndarray, next_below: np.ndarray, next_above: np.ndarray
) -> np.ndarray:
    """The mass between two positions, as a difference of the smaller sums."""
    return np.maximum(np.where(below < 0.5, next_below - below, above - next_above), 0.0)


@dataclass(frozen=True, eq=False)
class CellEvidence(Marginal):
    """The `cells` have the probabilities exp(`log_weights` [..., n, K]), up to a constant.

    Leading axes count posterior draws. Without them it is a `Marginal`.
    """

    cells: Cells
    log_weights: np.ndarray

    row_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, cells: Cells, log_evidence: np.ndarray) -> Self:
        """p(y) ∝ exp(log_evidence[..., n, k]) · prior(y) in cell k, in the evidence's precision."""
        log_weights = log_evidence + cells.log_mass.astype(log_evidence.dtype)
        log_weights -= log_weights.max(axis=-1, keepdims=True)
        return cls(cells, log_weights)

    @property
    def atoms(self) -> Atoms | None:
        return self.cells.prior.atoms

    @property
    def width(self) -> int:
        return self.log_weights.shape[-1]

    @property
    def summary(self) -> Self:
        return self

    @cached_property
    def marginals(self) -> tuple["CellEvidence"]:
        weights = np.exp(self.log_weights).reshape(-1, *self.log_weights.shape[-2:])
        mixture = np.einsum("dn,dnk->nk", 1 / np.einsum("dnk->dn", weights), weights)
        with np.errstate(divide="ignore"):
            return (CellEvidence(self.cells, np.log(mixture)),)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[..., n, K]"""
        weights = np.exp(self.log_weights).astype(float, copy=False)
        return weights / weights.sum(axis=-1, keepdims=True)

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """A label outside the cells that have weight is as unlikely as the prior says."""
        cell, total = self.cells.find(y), np.exp(self.log_weights).sum(axis=-1, dtype=float)
        own = pick(self.log_weights, cell)
        with np.errstate(invalid="ignore"):
            ratio = own - np.log(total) - pick(self.cells.log_mass, cell)
        return np.where(np.isfinite(own), ratio, 0.0) + self.cells.prior.log_prob(y)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        cell, share = self.cells.share(y)
        return np.minimum(self._below(cell) + share * pick(self.probabilities, cell), 1.0)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = self.cells.moments
        mean = np.vecdot(self.probabilities, means)
        return mean, np.vecdot(self.probabilities, variances + (means - mean[..., None]) ** 2)

    def quantile(self, u: np.ndarray) -> np.ndarray:
        """At levels that broadcast against [..., n]."""
        u = np.clip(u, _TINY, self._up_to[..., -1] * (1 - 1e-14))
        cell = np.argmax(self._up_to >= u[..., None], axis=-1)
        return self.cells.label(cell, (u - self._below(cell)) / pick(self.probabilities, cell))

    def quantiles(self, levels: np.ndarray, tolerance: float) -> np.ndarray:
        return self.quantile(levels[:, None])

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.quantile(rng.random(self.log_weights.shape[:-1]))

    @cached_property
    def _up_to(self) -> np.ndarray:
        return np.cumsum(self.probabilities, axis=-1)

    def _below(self, cell: np.ndarray) -> np.ndarray:
        return pick(self._up_to, cell - 1) * (cell > 0)


class Product(ABC):
    """A likelihood that is evidence times a prior. Its `summary` answers all but `log_prob`."""

    @property
    @abstractmethod
    def summary(self) -> Any:
        """For a scalar label, the `CellEvidence`."""

    @abstractmethod
    def log_prob(self, y: np.ndarray) -> np.ndarray: ...

    @property
    def width(self) -> int:
        return self.summary.width

    @property
    def atoms(self) -> Atoms | None:
        return self.summary.atoms

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return self.summary.marginals

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.summary.moments()

    def levels(self, y: np.ndarray) -> np.ndarray:
        return self.summary.levels(y)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.summary.sample(rng)


def cuts_for(
    family: Family, loc: np.ndarray, scale: np.ndarray, edges: np.ndarray, log_mass: np.ndarray
) -> np.ndarray:
    """Cuts [n, N_CUTS] that follow location-scale evidence [..., n] where its product has mass.

    The prior is given roughly, by the `log_mass` [P] or [n, P] between some `edges` [P + 1]. The
    cuts are closest together in the middle, and serve all the draws of a row.
    """
    loc, scale = (each.reshape(-1, loc.shape[-1]) for each in np.broadcast_arrays(loc, scale))
    # A product moves up with its evidence, so the two outermost draws enclose all the others.
    ends, widest = np.stack([loc.min(0), loc.max(0)])[..., None], scale.max(0)[:, None]
    nearest = np.clip(ends, edges[:-1], edges[1:])
    z = np.abs(nearest - ends) / widest
    # Evidence covers only a part of a wide piece, and the less, the more steeply it falls there.
    heights = log_mass - np.log(np.maximum(np.diff(edges) / widest * np.maximum(z, 1.0), 1.0))
    log_weights = heights + family.log_pdf(NUMPY, z) - family.log_pdf(NUMPY, np.zeros(()))
    floor = log_weights.max(axis=-1, keepdims=True) - _DEPTH
    reach, counts = widest * family.distance(np.maximum(heights - floor, 0.0)), log_weights >= floor
    low = np.maximum(ends - reach, edges[:-1]).min(axis=(0, 2), where=counts, initial=np.inf)
    high = np.minimum(ends + reach, edges[1:]).max(axis=(0, 2), where=counts, initial=-np.inf)
    middle = np.vecdot(special.softmax(log_weights, axis=-1), nearest).mean(axis=0)
    spread = np.sqrt(np.mean(scale**2, axis=0) + loc.var(axis=0))
    unit = np.clip((high - low) / 6, 1e-12 * spread, 2 * spread)
    first, last = np.arcsinh((np.stack([low, high]) - middle) / unit)
    steps = np.linspace(first, last, N_CUTS, axis=-1)
    return middle[:, None] + unit[:, None] * np.sinh(steps)


def around_atoms(prior: LabelPrior, cuts: np.ndarray) -> np.ndarray:
    """Cuts [n, K] that take in the atoms at their ends, and give any beside a density own cells."""
    if (atoms := prior.atoms) is None:
        return cuts
    half = prior.cumulative.spacing / 2
    cuts = np.column_stack([atoms.just_below(cuts[:, 0] - half), cuts[:, 1:-1], cuts[:, -1] + half])
    if not atoms.rest:
        return cuts
    around = np.r_[atoms.just_below(atoms.points), atoms.points]
    return np.sort(np.hstack([cuts, np.clip(around, cuts[:, :1], cuts[:, -1:])]))


def within_cuts(cells: Cells, log_evidence: np.ndarray) -> CellEvidence:
    """The product on the cells of `cuts_for`, whose outer two have next to no probability."""
    log_evidence[..., [0, -1]] = -np.inf
    return CellEvidence.of(cells, log_evidence)


def pick(values: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """values[..., cell], with one index for each batch element."""
    rows = np.arange(values.size // values.shape[-1]).reshape(values.shape[:-1])
    return values.reshape(-1, values.shape[-1])[rows, cell]
