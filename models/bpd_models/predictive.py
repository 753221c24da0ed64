"""The predictive distribution: a likelihood averaged over posterior draws, for many rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Likelihood
from bpd_models.censoring import Censored, with_blanks
from bpd_models.features.sums import in_threads
from bpd_models.labels import LabelUnits
from bpd_models.likelihoods.cells import CellEvidence, Cells
from bpd_models.likelihoods.copula import log_copula
from bpd_models.likelihoods.joint import Shares
from bpd_models.marginals import TOLERANCE, Marginal
from bpd_models.pairing import in_order
from bpd_models.priors import Atoms, LabelPrior, Uniform
from bpd_models.priors.interface import Seed

# Elements of [draws, rows, width] worked on at once: small enough to stay in cache.
_BLOCK = 2**20
# A prediction is at a bound when this much of its mass lies in this outer share of the range.
_PILE, _RIM = 0.25, 0.02
# The least difference between two levels, and the step over which a cdf's slope is a density.
_ROUNDING, _STEP = 1e-16, 1e-6
_MOST_SAMPLES, _MOST_SAMPLED_VALUES = 10**6, 5 * 10**8


Question = Callable[[Marginal, Array], Array]


class Distribution(Likelihood, Protocol):
    """A likelihood on NumPy that can predict."""

    @property
    def width(self) -> int:
        """The number of terms that it sums for one label and draw, which sizes the blocks."""

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        """The distribution of each label dimension, averaged over the draws."""

    def moments(self) -> tuple[Array, Array]:
        """The mean and variance of each label under each draw."""


class Summary(NamedTuple):
    """`mean` and `std` [n, ...], `quantiles` [levels, n, ...], and `at_bound` [n]."""

    mean: Array
    std: Array
    quantiles: Array
    at_bound: Array


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """One distribution for each row or bag, in the label's units.

    Results have shape [n], or [n, D] for vector labels, where `log_prob` and `sample` are joint
    and the rest describe each coordinate. Quantiles and samples land exactly on any `atoms`.

    `likelihood(rows)` gives a slice of rows' distributions of (y − shift) / scale, with batch
    shape [draws, rows]; it is called block by block, so memory does not grow with the draws.
    `default_bounds` are those of a target prior that the user did not state, and `far()` marks
    the rows that are unlike the training inputs. `target` names the label prior that is assumed.

    >>> dist = Predictive.from_grid([0.0, 1.0, 2.0], np.log([[1.0, 1.0], [3.0, 1.0]]))
    >>> dist.mean().round(6).tolist(), dist.cdf(1.0).round(6).tolist()
    ([1.0, 0.75], [0.5, 0.75])
    """

    likelihood: Callable[[slice], Distribution]
    index: pd.Index
    shift: Array = 0.0
    scale: Array = 1.0
    names: tuple[str, ...] = ()
    default_bounds: tuple[Array, Array] | None = None
    far: Callable[[], Array] | None = None
    target: str | None = None

    @classmethod
    def from_grid(
        cls, edges: ArrayLike, log_density: ArrayLike, index: pd.Index | None = None
    ) -> Self:
        """Densities [n, G], in logs and up to a constant, on the cells between edges [G + 1]."""
        grid = np.asarray(edges, dtype=float)
        return cls.from_cells(Uniform(grid[0], grid[-1]), grid[1:-1], log_density, index)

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
        return cls(partial(_on_cells, Cells(*standardised), values), index, shift, scale)

    @property
    def atoms(self) -> tuple[Atoms | None, ...]:
        """For each label dimension, the labels that can have a probability of their own."""
        return self.units.label_atoms

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        under = "" if self.target is None else f" under the target {self.target}"
        return f"<Predictive of {len(self)} labels{under}: see to_frame()>"

    def mean(self) -> Array:
        return self._moments.mean.copy()

    def std(self) -> Array:
        return self._moments.std.copy()

    def median(self) -> Array:
        return self.quantile(0.5)

    def quantile(self, q: ArrayLike, *, tolerance: float = TOLERANCE) -> Array:
        """The q-quantile of each row. Several probabilities add a leading axis.

        Where a search is needed, it stops within `tolerance` of q on the probit scale.
        """
        levels = np.asarray(q, dtype=float)
        if not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"q must lie strictly between 0 and 1, not {levels}")
        values = self._summary(levels.ravel(), tolerance).quantiles
        return values.reshape(levels.shape + values.shape[1:])

    def interval(self, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) of the central interval that holds `level` of the probability."""
        low, high = self.quantile(_ends(level))
        return low, high

    def log_prob(self, y: ArrayLike | Censored) -> Array:
        """The log probability [n] of an atom or of `Censored` limits, or else the log density.

        Blank coordinates of a vector are integrated out.
        """
        y = with_blanks(y)
        return (
            self._log_censored(self.in_order(y)) if isinstance(y, Censored) else self._log_exact(y)
        )

    def levels(self, y: ArrayLike | Censored) -> Array:
        """The probability below what was seen of each label, and that up to its end: [2, n, ...].

        They differ at an atom, and for a censored label.
        """
        if not isinstance(y := with_blanks(y), Censored):
            return self._at_labels(_levels, [y])
        y = self.in_order(y)
        finite = [np.where(np.isinf(each), self.shift, each) for each in (y.low, y.high)]
        below, up_to, before, through = self._at_labels(_levels, finite)
        lower = np.where(np.isinf(y.low), 0.0, np.where(y.strict, up_to, below))
        upper = np.where(np.isinf(y.high), 1.0, np.where(y.strict, before, through))
        return np.array([lower, np.maximum(lower, upper)])

    def cdf(self, y: ArrayLike) -> Array:
        """P(label ≤ y)."""
        return self._at_labels(lambda marginal, z: marginal.cdf(z), [y])[0]

    def cdf_table(self, points: ArrayLike) -> Array:
        """`cdf` at each of several points, [k, n], in one pass over the rows."""
        return self._at_labels(lambda marginal, z: marginal.cdf(z), list(np.asarray(points)))

    def mass(self, y: ArrayLike) -> Array:
        """P(label = y), which is zero except at an atom."""
        return self._at_labels(lambda marginal, z: marginal.mass(z), [y])[0]

    def pit(self, y: ArrayLike | Censored, random_state: Seed = None) -> Array:
        """The probability integral transform, which is uniform if the predictions are calibrated.

        It is `cdf(y)`, or a uniform draw between the `levels` of an atom or a censored label.
        """
        # A stream of its own, or data that were simulated from the same seed would show in it.
        rng = np.random.default_rng(np.random.default_rng(random_state).integers(2**63))
        below, up_to = self.levels(y)
        return up_to - rng.random(up_to.shape) * (up_to - below)

    def sample(self, n: int = 1, random_state: Seed = None) -> Array:
        """Labels [n, rows]. The rows of one sample share a posterior draw, so sums are valid."""
        limit = min(_MOST_SAMPLES, _MOST_SAMPLED_VALUES // (len(self) * len(self.units.atoms)))
        if not 1 <= n <= limit:
            raise ValueError(
                f"n must be between 1 and {limit:,} for {len(self):,} rows, not {n:,}: draw "
                "several smaller samples, or use quantile or cdf, which are exact"
            )
        rng = np.random.default_rng(random_state)
        n_draws = self._batch[0]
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
        mean, std, quantiles, at_bound = self._summary(np.r_[0.5, _ends(level)], TOLERANCE, True)
        columns = mean, std, *quantiles
        parts = dict(zip(("mean", "std", "median", "lower", "upper"), columns, strict=True))
        if columns[0].ndim == 2:
            names = self.names or [f"y{d}" for d in range(columns[0].shape[1])]
            parts = {
                f"{name}_{part}": values[:, d]
                for d, name in enumerate(names)
                for part, values in parts.items()
            }
        far = False if self.far is None else self.far()
        frame = pd.DataFrame({**parts, "at_bound": at_bound, "far": far}, index=self.index)
        frame.attrs["target"] = self.target
        return frame

    def moments_by_draw(self) -> tuple[Array, Array]:
        """The mean and the variance [draws, n, ...] under each posterior draw."""
        means, variances = np.concatenate(self._map(lambda _, b: np.array(b.moments())), axis=2)
        return self.shift + self.scale * means, self.scale**2 * variances

    def _log_exact(self, y: ArrayLike) -> Array:
        z = self.standardise(y)
        logs = self._map(lambda rows, block: _log_mean(block.log_prob(z[rows])))
        return np.concatenate(logs) - self.units.log_jacobian(z)

    def _log_censored(self, y: Censored) -> Array:
        """Each coordinate's own term, and the copula's if the labels have one."""
        if isinstance(self._probe, Shares):
            raise ValueError("shares of a whole cannot be censored or blank: fit with shares=False")
        values, levels = y.stand_ins(), self.levels(y)
        own = levels[1] - levels[0]
        if y.ndim == 2:
            step = _STEP * self.scale
            slope = np.diff(self.cdf_table([values - step, values + step]), axis=0)[0] / (2 * step)
            own = np.where(y.is_exact & (own == 0), slope, own)
        found = np.log(np.where(own > 0, own, _ROUNDING)).reshape(len(y), -1).sum(axis=1)
        if (correlation := getattr(self._probe, "correlation", None)) is not None:
            found += log_copula(correlation, levels)
        is_exact = y.is_exact.reshape(len(y), -1).all(axis=1)
        return np.where(is_exact, self._log_exact(values), found)

    def _summary(self, levels: Array, tolerance: float, with_bounds: bool = False) -> Summary:
        """All of it in one pass over the rows."""

        def of_label(marginal: Marginal, rims: Array) -> Array:
            quantiles = marginal.quantiles(levels, tolerance)
            return np.stack([*marginal.moments(), *quantiles, *map(marginal.cdf, rims)])

        found = self._by_label(of_label, self._rims() if with_bounds else [])
        (mean, variance), quantiles, cdfs = np.split(found, [2, 2 + len(levels)])
        # Rounding must not take a probability of zero to −1e-17.
        mean, std = self.restore(mean), self.scale * np.sqrt(variance)
        return Summary(mean, std, self.restore(quantiles), self._is_piled(cdfs))

    @cached_property
    def _moments(self) -> Summary:
        return self._summary(np.empty(0), TOLERANCE)

    def _rims(self) -> list[Array]:
        """The labels just inside the default bounds, if there are any."""
        if self.default_bounds is None:
            return []
        ends = np.array(self.default_bounds, dtype=float)
        low, high = np.where(np.isfinite(ends), ends, self.shift)
        rim = _RIM * np.where(np.isfinite(ends).all(axis=0), high - low, 6 * self.scale)
        return [low + rim, high - rim]

    def _is_piled(self, cdfs: Array) -> Array:
        """Whether much of each row's mass lies beyond the `_rims`, given the cdfs there."""
        if not len(cdfs):
            return np.zeros(len(self), dtype=bool)
        is_end = np.isfinite(np.array(self.default_bounds, dtype=float))
        piled = np.maximum(cdfs[0] * is_end[0], (1 - cdfs[1]) * is_end[1]) > _PILE
        return piled.reshape(len(self), -1).any(axis=1)

    def _at_labels(self, question: Question, labels: list[Array]) -> Array:
        """The answers [m, n, ...] to a question about each set of labels, one after another."""
        return self._by_label(lambda each, z: np.vstack([question(each, y) for y in z]), labels)

    def _by_label(self, question: Question, labels: list[Array]) -> Array:
        """Answers [m, n, ...] from each marginal, which is given its part [k, n] of the labels.

        Labels are [n, D] here, and only the result loses the last axis if they are scalars.
        """
        shape = len(labels), len(self), len(self.units.atoms)
        z = np.reshape([self.standardise(y) for y in labels], shape)

        def of_block(rows: slice, block: Distribution) -> Array:
            marginals = enumerate(block.marginals)
            return np.stack([question(each, z[:, rows, d]) for d, each in marginals], axis=-1)

        found = np.concatenate(self._map(of_block), axis=1)
        return found.reshape(found.shape[:2] + self.units.shape)

    @cached_property
    def _probe(self) -> Distribution:
        return self.likelihood(slice(0, 1))

    @cached_property
    def _batch(self) -> tuple[int, ...]:
        """The number of draws, one row, and the shape of a label."""
        return self._probe.moments()[0].shape

    @cached_property
    def units(self) -> LabelUnits:
        """How the blocks' labels relate to the user's."""
        atoms = tuple(marginal.atoms for marginal in self._probe.marginals)
        return LabelUnits(self.shift, self.scale, atoms, self._batch[2:])

    def restore(self, z: Array) -> Array:
        """Standardised labels [..., n] or [..., n, D] in the label's units, with exact atoms."""
        return self.units.restore(z)

    def _map(self, function: Callable[[slice, Distribution], Array]) -> list[Array]:
        """`function(rows, block)` for every block, on as many threads as BLAS may use."""
        step = max(1, _BLOCK // (math.prod(self._batch) * self._probe.width))
        slices = [slice(start, start + step) for start in range(0, len(self), step)]
        return in_threads(lambda rows: function(rows, self.likelihood(rows)), slices)

    @property
    def ids(self) -> pd.Index | None:
        """The `index`, unless it only numbers the rows from 0, as it does those of an array."""
        is_numbered = isinstance(self.index, pd.RangeIndex) and self.index.start == 0
        return None if is_numbered and self.index.name is None else self.index

    def in_order(self, y: Censored) -> Censored:
        """Censored labels in the order of the rows, matched by id if they have ids."""
        if y.shape != (shape := (len(self), *self.units.shape)):
            raise ValueError(f"y has shape {y.shape}, but the predictions have shape {shape}")
        return in_order(y, self.ids, "y", spare=False)

    def standardise(self, y: ArrayLike) -> Array:
        """Labels in the units of the blocks, [n] or [n, D], matched by id if they have ids."""
        shape = (len(self), *self.units.shape)
        values = np.asarray(in_order(y, self.ids, "y", spare=False), dtype=float)
        if values.shape not in (shape, shape[1:], ()):
            raise ValueError(f"y has shape {values.shape}, but the predictions have shape {shape}")
        return np.broadcast_to((values - self.shift) / self.scale, shape)


def _levels(marginal: Marginal, z: Array) -> Array:
    return marginal.levels(z)


def _on_cells(cells: Cells, log_evidence: Array, rows: slice) -> CellEvidence:
    return CellEvidence.of(cells, log_evidence[None, rows])


def _ends(level: float) -> tuple[float, float]:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    return (1 - level) / 2, (1 + level) / 2


def _log_mean(logs: Array) -> Array:
    return NUMPY.logsumexp(logs, 0) - np.log(len(logs))
