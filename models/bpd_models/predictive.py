"""The predictive distribution: a likelihood averaged over posterior draws, for many rows."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Likelihood
from bpd_models.features.sums import thread_count
from bpd_models.likelihoods.cells import Histogram
from bpd_models.quantiles import TOLERANCE, invert

# Elements of [draws, rows, width] worked on at once: small enough to stay in cache.
_BLOCK = 2**18
# A prediction is at a bound when this much of its mass lies in this outer share of the range.
_PILE, _RIM = 0.25, 0.02
_MOST_SAMPLES, _MOST_SAMPLED_VALUES = 10**7, 5 * 10**8


class Distribution(Likelihood, Protocol):
    """A likelihood on NumPy that can predict. For vector labels both methods give marginals.

    An optional `width` says how many terms it sums for one row and draw, which sizes the blocks.
    """

    def cdf(self, y: Array) -> Array: ...

    def moments(self) -> tuple[Array, Array]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """One distribution for each row or bag, in the label's units.

    Results have shape [n], or [n, D] for vector labels, where `log_prob` and `sample` are joint
    and the rest describe each coordinate.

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

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"<Predictive of {len(self)} labels: see to_frame()>"

    def mean(self) -> Array:
        return self.shift + self.scale * self._moments[0]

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
        found = self._map(
            lambda _, block: invert(
                partial(_mean_cdf, block), levels.ravel(), _mix(block), tolerance
            )
        )
        values = self.shift + self.scale * np.concatenate(found, axis=1)
        return values.reshape(levels.shape + values.shape[1:])

    def interval(self, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) of the central interval that holds `level` of the probability."""
        low, high = self.quantile(_ends(level))
        return low, high

    def log_prob(self, y: ArrayLike) -> Array:
        """The log of the density averaged over posterior draws, shape [n]."""
        z = self.standardise(y)
        logs = self._map(lambda rows, block: _log_mean(block.log_prob(z[rows])))
        return np.concatenate(logs) - np.sum(np.log(np.broadcast_to(self.scale, z.shape[1:])))

    def cdf(self, y: ArrayLike) -> Array:
        z = self.standardise(y)
        return np.concatenate(self._map(lambda rows, block: _mean_cdf(block, z[rows])))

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
        drawn = [
            np.concatenate([block.sample(rng) for _ in range(rounds)])[chosen]
            for _, block in self.blocks()
        ]
        return self.shift + self.scale * np.concatenate(drawn, axis=1)

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """Columns mean, std, median, lower and upper (`name_mean` and so on for vector labels).

        `at_bound` marks predictions that pile up at a bound that was a default, and `far` inputs
        that lie far from the training features. Trust neither kind.
        """
        lower, upper, median = self.quantile([*_ends(level), 0.5])
        parts = {"mean": self.mean(), "std": self.std(), "median": median}
        parts |= {"lower": lower, "upper": upper}
        if median.ndim == 2:
            names = self.names or [f"y{d}" for d in range(median.shape[1])]
            parts = {
                f"{name}_{part}": values[:, d]
                for d, name in enumerate(names)
                for part, values in parts.items()
            }
        far = False if self.far is None else self.far()
        return pd.DataFrame({**parts, "at_bound": self._at_bound(), "far": far}, index=self.index)

    def _at_bound(self) -> Array:
        if self.default_bounds is None:
            return False
        low, high = self.default_bounds
        rim = _RIM * (high - low)
        piled = np.maximum(self.cdf(low + rim), 1 - self.cdf(high - rim)) > _PILE
        return piled.reshape(len(self), -1).any(axis=1)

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
        slices = self._slices()

        def of_rows(rows: slice) -> Array:
            return function(rows, self.likelihood(rows))

        if (threads := min(len(slices), thread_count())) < 2:
            return list(map(of_rows, slices))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(of_rows, slices))

    @cached_property
    def _moments(self) -> Array:
        return np.concatenate(self._map(lambda _, block: _mix(block)), axis=1)

    def standardise(self, y: ArrayLike) -> Array:
        """Labels in the units of the blocks, [n] or [n, D], matched by id if they have ids."""
        shape = (len(self), *self._layout[1])
        if isinstance(y, pd.Series | pd.DataFrame):
            y = _in_order(y, self.index)
        values = np.asarray(y, dtype=float)
        if values.shape not in (shape, shape[1:], ()):
            raise ValueError(f"y has shape {values.shape}, but the predictions have shape {shape}")
        return np.broadcast_to((values - self.shift) / self.scale, shape)

    _blocks, _standardise = blocks, standardise


def _histogram(edges: Array, log_density: Array, rows: slice) -> Histogram:
    return Histogram(edges, log_density[None, rows])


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
