"""The predictive distribution: a likelihood averaged over posterior draws, for many rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Likelihood
from bpd_models.features.sums import in_threads
from bpd_models.likelihoods.steps import CellEvidence, Histogram
from bpd_models.priors import Atoms, LabelPrior
from bpd_models.quantiles import TOLERANCE, invert, invert_with_atoms

# Elements of [draws, rows, width] worked on at once: small enough to stay in cache.
_BLOCK = 2**20
# A prediction is at a bound when this much of its mass lies in this outer share of the range.
_PILE, _RIM = 0.25, 0.02
_MOST_SAMPLES, _MOST_SAMPLED_VALUES = 10**6, 5 * 10**8


class Distribution(Likelihood, Protocol):
    """A likelihood on NumPy that can predict. For vector labels both methods give marginals.

    It may also have:
    - `width`, the number of terms that it sums for one row and draw, which sizes the blocks;
    - `atoms`, those of its standardised label prior, where `log_prob` is a mass and `cdf` jumps;
    - `mass(y)` in place of `atoms`, the probability of exactly y, if its atoms differ by row;
    - `mixed()`, its average over the draws with batch shape [1, rows] and an exact `quantile(u)`.
    """

    def cdf(self, y: Array) -> Array: ...

    def moments(self) -> tuple[Array, Array]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """One distribution for each row or bag, in the label's units.

    Results have shape [n], or [n, D] for vector labels, where `log_prob` and `sample` are joint
    and the rest describe each coordinate. Quantiles and samples land exactly on any `atoms`.

    `likelihood(rows)` gives a slice of rows' distributions of (y − shift) / scale, with batch
    shape [draws, rows]; it is called block by block, so memory does not grow with the draws.
    `default_bounds` are those of a target prior that the user did not state, and `far()` marks
    the rows that are unlike the training inputs.

    >>> dist = Predictive.from_grid([0.0, 1.0, 2.0], np.log([[1.0, 1.0], [3.0, 1.0]]))
    >>> dist.mean().tolist(), dist.cdf(1.0).round(6).tolist()
    ([1.0, 0.75], [0.5, 0.75])
    """

    likelihood: Callable[[slice], Distribution]
    index: pd.Index
    shift: Array = 0.0
    scale: Array = 1.0
    names: tuple[str, ...] = ()
    default_bounds: tuple[Array, Array] | None = None
    far: Callable[[], Array] | None = None

    @classmethod
    def from_grid(
        cls, edges: ArrayLike, log_density: ArrayLike, index: pd.Index | None = None
    ) -> Self:
        """Densities [n, G], in logs and up to a constant, on the cells between edges [G + 1]."""
        grid, values = np.asarray(edges, dtype=float), np.asarray(log_density, dtype=float)
        index = pd.RangeIndex(len(values)) if index is None else index
        return cls(partial(_histogram, grid, values), index)

    @classmethod
    def from_cells(
        cls,
        prior: LabelPrior,
        cuts: ArrayLike,
        log_evidence: ArrayLike,
        index: pd.Index | None = None,
    ) -> Self:
        """A scalar prior times evidence [n, K] that is constant between `cuts` [K − 1].

        A cell includes its right end, and the outer cells are open-ended.
        """
        cells, values = prior.to_binned(), np.asarray(log_evidence, dtype=float)
        low, shift, high = cells.quantile([0.01, 0.5, 0.99])
        scale = (high - low) / 5 or float(cells.std) or 1.0
        standardised = cells.standardised(shift, scale), (np.asarray(cuts) - shift) / scale
        index = pd.RangeIndex(len(values)) if index is None else index
        return cls(partial(_cell_evidence, *standardised, values), index, shift, scale)

    @property
    def atoms(self) -> tuple[Atoms | None, ...]:
        """For each label dimension, the labels that can have a probability of their own."""
        shift, scale = (np.broadcast_to(v, len(self._atoms)) for v in (self.shift, self.scale))
        return tuple(
            a and a.unstandardised(*units)
            for a, *units in zip(self._atoms, shift, scale, strict=True)
        )

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"<Predictive of {len(self)} labels: see to_frame()>"

    def mean(self) -> Array:
        # Rounding must not take a probability of zero to −1e-17.
        return self.restore(self._moments[0])

    def std(self) -> Array:
        return self.scale * np.sqrt(self._moments[1])

    def median(self) -> Array:
        return self.quantile(0.5)

    def quantile(self, q: ArrayLike, *, tolerance: float = TOLERANCE) -> Array:
        """The q-quantile of each row. Several probabilities add a leading axis.

        The search stops within `tolerance` of q on the probit scale, and interpolates from there.
        """
        levels = np.asarray(q, dtype=float)
        if not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"q must lie strictly between 0 and 1, not {levels}")
        values = self.restore(self._describe(levels.ravel(), tolerance)[2:])
        return values.reshape(levels.shape + values.shape[1:])

    def interval(self, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) of the central interval that holds `level` of the probability."""
        low, high = self.quantile(_ends(level))
        return low, high

    def log_prob(self, y: ArrayLike) -> Array:
        """The log probability [n] of an atom, or the log density, averaged over the draws."""
        z = self.standardise(y)
        logs = self._map(lambda rows, block: _log_mean(block.log_prob(z[rows])))
        is_atom = self.mass(y) > 0 if self._has_own_masses else self._is_atom(z)
        # A change of units stretches a density, and leaves a mass alone.
        log_jacobian = np.where(is_atom, 0.0, np.log(self.scale)).reshape(len(z), -1).sum(axis=1)
        return np.concatenate(logs) - log_jacobian

    def cdf(self, y: ArrayLike) -> Array:
        """P(label ≤ y)."""
        return self._cdfs(self.standardise(y)[None])[0]

    def cdf_table(self, points: ArrayLike) -> Array:
        """`cdf` at each of several points, [k, n], in one pass over the rows."""
        return self._cdfs(np.stack([self.standardise(point) for point in np.asarray(points)]))

    def mass(self, y: ArrayLike) -> Array:
        """P(label = y), which is zero except at an atom."""
        z = self.standardise(y)
        if self._has_own_masses:
            return np.concatenate(self._map(lambda rows, block: block.mass(z[rows]).mean(axis=0)))
        if not (is_atom := self._is_atom(z)).any():
            return np.zeros(z.shape)
        below, up_to = self._cdfs(np.stack([self._by_column(Atoms.just_below, z, z), z]))
        return np.where(is_atom, np.maximum(up_to - below, 0.0), 0.0)

    def pit(self, y: ArrayLike, random_state: Any = None) -> Array:
        """The probability integral transform, which is uniform if the predictions are calibrated.

        It is `cdf(y)`, and at an atom a uniform draw from the jump there.
        """
        # A stream of its own, or data that were simulated from the same seed would show in it.
        rng = np.random.default_rng(np.random.default_rng(random_state).integers(2**63))
        up_to = self.cdf(y)
        return up_to - rng.random(up_to.shape) * self.mass(y)

    def sample(self, n: int = 1, random_state: Any = None) -> Array:
        """Labels [n, rows]. The rows of one sample share a posterior draw, so sums are valid."""
        limit = min(_MOST_SAMPLES, _MOST_SAMPLED_VALUES // (len(self) * math.prod(self._layout[1])))
        if not 1 <= n <= limit:
            raise ValueError(
                f"n must be between 1 and {limit:,} for {len(self):,} rows, not {n:,}: draw "
                "several smaller samples, or use quantile or cdf, which are exact"
            )
        rng = np.random.default_rng(random_state)
        n_draws = self._layout[0]
        rounds = -(-n // n_draws)
        chosen = rng.permutation(rounds * n_draws)[:n]
        seed = rng.integers(2**63)

        def draw(rows: slice, block: Distribution) -> Array:
            own = np.random.default_rng([seed, rows.start])
            return np.concatenate([block.sample(own) for _ in range(rounds)])[chosen]

        return self.restore(np.concatenate(self._map(draw), axis=1))

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """Columns mean, std, median, lower and upper (`name_mean` and so on for vector labels).

        `at_bound` marks predictions that pile up at a bound that was a default, and `far` inputs
        that lie far from the training features. Trust neither kind.
        """
        *columns, at_bound = self._summary(level)
        parts = dict(zip(("mean", "std", "median", "lower", "upper"), columns, strict=True))
        if columns[0].ndim == 2:
            names = self.names or [f"y{d}" for d in range(columns[0].shape[1])]
            parts = {
                f"{name}_{part}": values[:, d]
                for d, name in enumerate(names)
                for part, values in parts.items()
            }
        far = False if self.far is None else self.far()
        return pd.DataFrame({**parts, "at_bound": at_bound, "far": far}, index=self.index)

    def _summary(self, level: float) -> tuple[Array, ...]:
        """The mean, the sd, the median, the interval's ends and `at_bound`, in one pass."""
        points = [self.standardise(point) for point in self._rims()]
        mean, variance, *rest = self._describe(np.r_[0.5, _ends(level)], TOLERANCE, points)
        quantiles, std = map(self.restore, rest[:3]), self.scale * np.sqrt(variance)
        return self.restore(mean), std, *quantiles, self._is_piled(rest[3:])

    def _rims(self) -> list[Array]:
        """The labels just inside the default bounds, if there are any."""
        if self.default_bounds is None:
            return []
        ends = np.array(self.default_bounds, dtype=float)
        low, high = np.where(np.isfinite(ends), ends, self.shift)
        rim = _RIM * np.where(np.isfinite(ends).all(axis=0), high - low, 6 * self.scale)
        return [low + rim, high - rim]

    def _is_piled(self, cdfs: Sequence[Array]) -> Array:
        """Whether much of each row's mass lies beyond the `_rims`, given the cdfs there."""
        if self.default_bounds is None:
            return np.zeros(len(self), dtype=bool)
        is_end = np.isfinite(np.array(self.default_bounds, dtype=float))
        piled = np.maximum(cdfs[0] * is_end[0], (1 - cdfs[1]) * is_end[1]) > _PILE
        return piled.reshape(len(self), -1).any(axis=1)

    def _cdfs(self, z: Array) -> Array:
        def of_block(rows: slice, block: Distribution) -> Array:
            mixed = _mixed(block)
            return np.stack([_mean_cdf(mixed, each[rows]) for each in z])

        return np.concatenate(self._map(of_block), axis=1)

    def _describe(self, levels: Array, tolerance: float, points: Sequence[Array] = ()) -> Array:
        """The standardised mean and variance, the quantiles, and the cdf at some points."""

        def of_block(rows: slice, block: Any) -> Array:
            mixed = _mixed(block)
            moments = _mix(mixed)
            if mixed is block:
                quantiles = self._search(block, moments, levels, tolerance)
            else:
                shape = moments.shape[1:]
                quantiles = [mixed.quantile(np.full((1, *shape), q)).reshape(shape) for q in levels]
            return np.stack([*moments, *quantiles, *(_mean_cdf(mixed, z[rows]) for z in points)])

        return np.concatenate(self._map(of_block), axis=1)

    def _search(self, block: Any, moments: Array, levels: Array, tolerance: float) -> Array:
        cdf, shape = partial(_mean_cdf, block), moments.shape[1:]
        if len(shape) == 1:
            return invert_with_atoms(cdf, levels, moments, self._atoms[0], tolerance)
        if not any(self._atoms):
            return invert(cdf, levels, moments, tolerance)

        def marginal(d: int, column: Array) -> Array:
            return cdf(np.where(np.arange(shape[1]) == d, column[:, None], moments[0]))[:, d]

        columns = [
            invert_with_atoms(partial(marginal, d), levels, moments[..., d], atoms, tolerance)
            for d, atoms in enumerate(self._atoms)
        ]
        return np.stack(columns, axis=-1)

    @cached_property
    def _atoms(self) -> tuple[Atoms | None, ...]:
        """The standardised atoms of each label dimension."""
        atoms = getattr(self.likelihood(slice(0, 1)), "atoms", None)
        return atoms if isinstance(atoms, tuple) else (atoms,) * math.prod(self._layout[1])

    @cached_property
    def _has_own_masses(self) -> bool:
        return hasattr(self.likelihood(slice(0, 1)), "mass")

    def _by_column(self, method: Callable[[Atoms, Array], Array], z: Array, other: Array) -> Array:
        """A method of each dimension's atoms on its part of `z`, or `other` if it has none."""
        if not self._layout[1]:
            return other if self._atoms[0] is None else method(self._atoms[0], z)
        columns = enumerate(self._atoms)
        return np.stack([method(a, z[..., d]) if a else other[..., d] for d, a in columns], axis=-1)

    def _is_atom(self, z: Array) -> Array:
        return self._by_column(Atoms.contains, z, np.zeros(z.shape, dtype=bool))

    def restore(self, z: Array) -> Array:
        """Standardised labels [..., n] or [..., n, D] in the label's units, with exact atoms."""
        y = self.shift + self.scale * z
        exact = self._by_column(Atoms.restored, z, y)
        # Atoms that were standardised in other units than these restore to those.
        return np.where(np.abs(exact - y) <= 1e-9 * self.scale + 1e-14 * np.abs(y), exact, y)

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...], int]:
        """The number of draws, the shape of one label, and the rows in a block."""
        probe = self.likelihood(slice(0, 1))
        mean = probe.moments()[0]
        return len(mean), mean.shape[2:], max(1, _BLOCK // (mean.size * getattr(probe, "width", 1)))

    def blocks(self) -> Iterator[tuple[slice, Distribution]]:
        """Each slice of rows, with its standardised distributions of batch shape [draws, rows]."""
        return ((rows, self.likelihood(rows)) for rows in self._slices())

    def _slices(self) -> list[slice]:
        step = self._layout[2]
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _map(self, function: Callable[[slice, Any], Array]) -> list[Array]:
        """`function(rows, block)` for every block, on as many threads as BLAS may use."""
        return in_threads(lambda rows: function(rows, self.likelihood(rows)), self._slices())

    @cached_property
    def _moments(self) -> Array:
        return np.concatenate(self._map(lambda _, block: _mix(_mixed(block))), axis=1)

    def standardise(self, y: ArrayLike) -> Array:
        """Labels in the units of the blocks, [n] or [n, D], matched by id if they have ids."""
        shape = (len(self), *self._layout[1])
        if isinstance(y, pd.Series | pd.DataFrame):
            y = _in_order(y, self.index)
        values = np.asarray(y, dtype=float)
        if values.shape not in (shape, shape[1:], ()):
            raise ValueError(f"y has shape {values.shape}, but the predictions have shape {shape}")
        return np.broadcast_to((values - self.shift) / self.scale, shape)


def _histogram(edges: Array, log_density: Array, rows: slice) -> Histogram:
    return Histogram(edges, log_density[None, rows])


def _cell_evidence(prior: Any, cuts: Array, log_evidence: Array, rows: slice) -> CellEvidence:
    return CellEvidence(prior, cuts, log_evidence[None, rows])


def _mixed(block: Any) -> Any:
    return block.mixed() if hasattr(block, "mixed") else block


def _in_order(y: pd.Series | pd.DataFrame, index: pd.Index) -> pd.Series | pd.DataFrame:
    """Labels matched by id, where they carry the rows' own ids in another order."""
    by_id = not isinstance(index, pd.RangeIndex) and index.is_unique and y.index.is_unique
    return y.loc[index] if by_id and len(y) == len(index) and index.isin(y.index).all() else y


def _ends(level: float) -> tuple[float, float]:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    return (1 - level) / 2, (1 + level) / 2


def _log_mean(logs: Array) -> Array:
    return NUMPY.logsumexp(logs, 0) - np.log(len(logs))


def _mean_cdf(block: Distribution, y: Array) -> Array:
    return block.cdf(y).mean(axis=0)


def _mix(block: Distribution) -> Array:
    """Mean and variance over the draws, stacked."""
    means, variances = block.moments()
    return np.stack([means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)])
