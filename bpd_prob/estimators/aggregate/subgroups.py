"""The answer of ecological inference: the labels of subgroups within bags, as joint draws."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bpd_models.marginals import Marginal, Simulated
from bpd_models.predictive import Predictive
from bpd_prob.data import as_list, find_columns

# Labels this close differ only by rounding.
_SAME = 1e-12


@dataclass(frozen=True, eq=False)
class Draws:
    """Simulated labels `values` [draws, rows, ...], and their `expected` values in each draw."""

    values: np.ndarray
    expected: np.ndarray

    row_fields: ClassVar[tuple[str, ...]] = ()
    width: ClassVar[int] = 1

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """Kernels whose mean is a density estimate. Whole-number outcomes give a mass."""
        values = self.values
        width = 1.06 * values.std(axis=0) * len(values) ** -0.2 + 1e-9
        kernels = -(((y - values) / width) ** 2) / 2 - np.log(width * np.sqrt(2 * np.pi))
        # A value that no draw reached gets the mass of about a third of a draw.
        masses = np.log(np.maximum(np.isclose(values, y, _SAME, _SAME), 1 / (3 * len(values))))
        logs = np.where(
            np.mean(np.abs(values - np.rint(values)) < 1e-9, axis=0) > 0.5, masses, kernels
        )
        return logs.reshape(*logs.shape[:2], -1).sum(axis=2)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        columns = self.values.reshape(*self.values.shape[:2], -1)
        return tuple(map(Simulated, np.moveaxis(columns, -1, 0)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.expected, (self.values - self.expected) ** 2

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Subgroups(Predictive):
    """A `Predictive` indexed by (bag, subgroup), with each subgroup's total sample `weights`.

    If the bags' labels were given, `totals` holds the mean outcome of each subgroup's bag, `shares`
    the subgroup's share of that bag, and `limits` the range of an outcome. If the labels are sums,
    so are the subgroups', and `means` holds the same subgroups per person.
    """

    weights: pd.Series
    shares: np.ndarray | None = None
    totals: np.ndarray | None = None
    limits: np.ndarray | None = None
    means: "Subgroups | None" = None

    def draws(self, n: int = 1000, random_state: Any = None) -> pd.DataFrame:
        """A row per draw, and a column per subgroup (after a level for vector labels' names).

        One row is one joint draw, so differences of columns are draws of a contrast.
        """
        return self._table(self.sample(n, random_state))

    def pooled(self, by: Any, n: int = 1000, random_state: Any = None) -> pd.DataFrame:
        """`draws` for all the subgroups with the same values of `by` together, across bags.

        Means are averaged by `weights`, and sums are added.
        """
        draws = self.draws(n, random_state).T
        keys = find_columns(as_list(by), pd.Index(self.index.names), "subgroup")
        levels = [0, *keys] if draws.index.nlevels > self.index.nlevels else keys
        grouping = {"level": levels, "sort": False, "dropna": False}
        if self.means is not None:
            return draws.groupby(**grouping).sum().T
        weights = pd.Series(np.tile(self.weights, len(draws) // len(self)), draws.index)
        totals = draws.mul(weights, axis=0).groupby(**grouping).sum()
        return totals.div(weights.groupby(**grouping).sum(), axis=0).T

    def pooled_frame(self, by: Any, level: float = 0.9) -> pd.DataFrame:
        """The mean, std, median, lower and upper limit of `pooled`, with a row for each group."""
        if not 0 < level < 1:
            raise ValueError(f"level is a probability, such as 0.9, not {level}")
        draws = self.pooled(by, random_state=0)
        limits = draws.quantile([0.5, (1 - level) / 2, (1 + level) / 2])
        limits = limits.set_axis(["median", "lower", "upper"]).T
        return pd.DataFrame({"mean": draws.mean(), "std": draws.std()}).join(limits)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """(low, high): the labels that arithmetic alone allows (Duncan and Davis, 1953)."""
        if self.totals is None or self.shares is None or self.limits is None:
            raise ValueError("bounds follow from the bags' labels: pass y= to predict_subgroups")
        share = self._each_row(self.shares)
        rest = np.where(share < 1, self.limits[:, None], 0.0) * (1 - share)
        high, low = np.clip((self.totals - rest) / share, *self.limits)
        factor = 1.0 if self.means is None else self._each_row(self.weights.to_numpy())
        return factor * low, factor * high

    def per_person(self) -> "Subgroups":
        """Rates in place of sums. Labels that are means already are returned as they are."""
        return self if self.means is None else self.means

    def summed(self) -> "Subgroups":
        """Each subgroup's mean times its weight."""
        if self.means is not None:
            return self
        likelihood = partial(_times, self.likelihood, self.weights.to_numpy())
        return replace(self, likelihood=likelihood, means=self)

    def _each_row(self, values: np.ndarray) -> np.ndarray:
        return values[:, None] if self.totals is not None and self.totals.ndim == 2 else values

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        if values.ndim == 2:
            return pd.DataFrame(values, columns=self.index)
        names = self.names or range(values.shape[2])
        frames = [pd.DataFrame(part, columns=self.index) for part in np.moveaxis(values, 2, 0)]
        return pd.concat(frames, axis=1, keys=names, names=["label"])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CountedLabels(Predictive):
    """Labels that are whole multiples of each area's `steps`, as k of n people are of 1 / n.

    `log_prob` is a label's probability over its step: a mass for counts, and a density for rates.
    A label within `rounding` of a multiple stands for that multiple.
    """

    steps: np.ndarray
    rounding: float

    def standardise(self, y: Any) -> np.ndarray:
        labels = self.shift + self.scale * super().standardise(y)
        return (self._snapped(labels, self.rounding) - self.shift) / self.scale

    def restore(self, z: np.ndarray) -> np.ndarray:
        return self._snapped(super().restore(z), 1e-9 * self.steps)

    def mass(self, y: Any) -> np.ndarray:
        labels = self.restore(self.standardise(y))
        possible = labels == self._snapped(labels, np.inf)
        return np.where(possible, self.cdf(labels) - self.cdf(labels - self.steps), 0.0)

    def _snapped(self, labels: np.ndarray, tolerance: Any) -> np.ndarray:
        # Dividing by the number of steps gives exactly the k / n that a user would compute.
        per_unit = np.round(1 / self.steps, 6)
        nearest = np.rint(labels * per_unit) / per_unit
        return np.where(np.abs(labels - nearest) <= tolerance, nearest, labels)


def _times(likelihood: Any, factors: np.ndarray, rows: slice) -> Draws:
    draws = likelihood(rows)
    factor = factors[rows].reshape(-1, *[1] * (draws.values.ndim - 2))
    sums = factor * draws.values
    # Counts stay whole, although they have passed through a rate.
    whole = np.isclose(sums, np.rint(sums), rtol=_SAME, atol=_SAME)
    return Draws(np.where(whole, np.rint(sums), sums), factor * draws.expected)
