"""Whether predictive distributions mean what they say, overall and in parts of the data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from bpd_models.predictive import Predictive
from bpd_prob.data import paired
from bpd_prob.data.folds import group_codes
from bpd_prob.estimators.examples import group_names, sample_weights
from bpd_prob.metrics.balanced import position
from bpd_prob.summary import Findings

SIGNIFICANCE = 0.01

# A smaller miss of the coverage, or of the mean PIT, is not worth a verdict however certain it is.
_NEGLIGIBLE = 0.02
# With fewer independent examples, a coverage that is 10 points too low can go unnoticed.
_FEW = 100
_WRONG_SHAPE = "predicted distributions do not have quite the right shape"
_BY_LABEL = (
    "Even a perfect model is not calibrated given the true label, because predictions shrink "
    "toward common labels: these bins show that bias. Judge calibration with by='prediction'."
)


def pit(y: ArrayLike, dist: Predictive, random_state: Any = 0) -> np.ndarray:
    """The probability integral transform, which is uniform if the model is calibrated.

    It is F(y). Where a label has a probability of its own, as a count or a zero may, it is drawn
    uniformly from the jump of F at that label, and for a censored label from between its limits.
    """
    return dist.pit(y, random_state)


def calibration(
    y: ArrayLike,
    dist: Predictive,
    *,
    by: Any = "prediction",
    bins: int = 5,
    level: float = 0.9,
    groups: Any = None,
    sample_weight: Any = None,
    random_state: Any = 0,
) -> Findings:
    """Coverage of the central `level` interval and the PIT, in bins of about equal counts.

    `by` is "prediction" (the predictive mean), "label", or a number for each row, such as its
    bag's size. `coverage_se` is the standard error that a calibrated model would have, `pit_mean`
    is above ½ where predictions are too low, and `p_value` tests both the coverage and that the PIT
    is uniform. The errors allow for dependence within `groups`. At atoms the PIT, and with it the
    coverage, is randomised by `random_state`. Vector labels pool their dimensions, and are binned
    by their distance from the mean.
    """
    weights = sample_weights(sample_weight, dist.ids, dist.index)
    codes = group_codes(group_names(groups, dist.ids, dist.index))
    sample = PitSample(pit(y, dist, random_state), weights, codes)
    return sample.calibration(y, dist, by, bins, level)


@dataclass(frozen=True, eq=False)
class PitSample:
    """PIT `values` [n] or [n, D], with the rows' `weights` and the `groups` of dependent rows."""

    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Of independent rows that count alike."""
        return cls(values, np.ones(len(values)))

    @property
    def effective_count(self) -> float:
        """How many independent rows would say as much: Kish's number, over the design effect."""
        weights, own = self.weights, np.sum(self.weights**2)
        if self.groups is None:
            return weights.sum() ** 2 / own
        pairs = np.sum(np.bincount(self.groups, weights) ** 2) - own
        if pairs <= 1e-9 * own:
            return weights.sum() ** 2 / own
        # The correlation within groups, of PITs scaled to have variance 1 if they are uniform.
        scores = np.sqrt(12) * (self._tested - 0.5).T * weights
        products = max(np.sum(np.bincount(self.groups, s) ** 2) - s @ s for s in scores)
        return weights.sum() ** 2 / (own + np.clip(products, 0, pairs))

    def inside(self, level: float) -> np.ndarray:
        """The share [n] of each row's labels that lie in their central `level` interval."""
        return (np.abs(2 * self._columns - 1) <= level).mean(axis=1)

    def coverage(self, level: float) -> float:
        return float(np.average(self.inside(level), weights=self.weights))

    def p_value(self) -> float:
        """Kolmogorov–Smirnov tests of uniformity, with a Bonferroni correction.

        That of u finds a bias, and that of |2u − 1| a spread that is too wide or too narrow.
        """
        order = np.argsort(self._tested, axis=0)
        u, steps = np.take_along_axis(self._tested, order, 0), self.weights[order]
        above = np.cumsum(steps, axis=0) / self.weights.sum()
        distance = np.max(np.maximum(above - u, u - above + steps / self.weights.sum()))
        return min(1.0, u.shape[1] * float(stats.kstwo.sf(distance, round(self.effective_count))))

    def calibration(
        self, y: ArrayLike, dist: Predictive, by: Any, bins: int, level: float
    ) -> Findings:
        """The table of `analysis.calibration`. `attrs["faults"]` has each fault and its place."""
        if not 0 < level < 1 or bins < 1:
            raise ValueError(f"level must be in (0, 1) and bins at least 1, not {level} and {bins}")
        name, values = _binned_by(by, y, dist)
        used = np.flatnonzero(self.weights)
        codes = bin_codes(values[used], bins)
        parts = [*(used[codes == code] for code in np.unique(codes)), used]
        rows = [self._rows(at)._row(values[at], level) for at in parts]
        names = [span(row["low"], row["high"]) for row in rows[:-1]]
        table = pd.DataFrame(rows, pd.Index([*names, "all"], name=name))
        by_label = isinstance(by, str) and by == "label"
        faults = _faults(table.tail(1) if by_label else table, level)
        verdict = self.verdict(faults, level)
        return Findings.of(
            table, [_BY_LABEL] * by_label + [verdict], verdict=verdict, faults=faults
        )

    def verdict(self, faults: dict[str, str], level: float) -> str:
        """The coverage in a sentence, with any faults that `calibration` found."""
        covered = f"The {level:.0%} intervals cover {self.coverage(level):.1%} of the labels"
        if faults:
            return f"{covered}. The {', and the '.join(map(''.join, faults.items()))}."
        few = ", though so few examples would show only a large fault" * self.is_small
        return f"{covered}, with no sign of miscalibration{few}."

    @property
    def is_small(self) -> bool:
        return bool(self.effective_count < _FEW)

    @property
    def _columns(self) -> np.ndarray:
        return self.values.reshape(len(self.values), -1)

    @property
    def _tested(self) -> np.ndarray:
        return np.hstack([self._columns, np.abs(2 * self._columns - 1)])

    def _rows(self, at: np.ndarray) -> "PitSample":
        groups = None if self.groups is None else self.groups[at]
        return PitSample(self.values[at], self.weights[at], groups)

    def _row(self, values: np.ndarray, level: float) -> dict[str, float]:
        count, coverage = self.effective_count, self.coverage(level)
        # The tests of uniformity are weak in the tails, where an interval ends.
        trials = round(count)
        binomial = stats.binomtest(round(coverage * trials), trials, level).pvalue
        return {
            "low": values.min(),
            "high": values.max(),
            "rows": len(values),
            "coverage": coverage,
            "coverage_se": np.sqrt(level * (1 - level) / count),
            "pit_mean": float(np.average(self._columns.mean(axis=1), weights=self.weights)),
            "p_value": min(1.0, 2 * min(self.p_value(), binomial)),
        }


def uniformity(u: np.ndarray) -> float:
    """The p-value of independent values [n] being uniform on (0, 1).

    >>> grid = (np.arange(200) + 0.5) / 200
    >>> uniformity(grid), uniformity(0.25 + grid / 2) < 1e-6
    (1.0, True)
    """
    return PitSample.of(u).p_value()


def bin_codes(values: np.ndarray, bins: int) -> np.ndarray:
    """Bins of about equal counts. Equal values share one, and have their own if they are few."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= bins:
        return codes
    return ((np.cumsum(counts) - counts / 2) * bins // len(values))[codes]


def span(low: float, high: float) -> str:
    """A bin's name."""
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def given_labels(y: ArrayLike, dist: Predictive) -> np.ndarray:
    """Labels as an array in the order of the predictions."""
    return dist.restore(dist.standardise(y))


def _binned_by(by: Any, y: ArrayLike, dist: Predictive) -> tuple[str, np.ndarray]:
    if isinstance(by, str) and by in ("prediction", "label"):
        values = dist.mean() if by == "prediction" else given_labels(y, dist)
        return by, position(values, values)
    by = paired(by, dist.ids, "by")
    if np.shape(by) != (len(dist),) or not np.isfinite(values := np.asarray(by, dtype=float)).all():
        raise ValueError(
            f"by must be 'prediction', 'label' or a finite number for each of the {len(dist)} "
            "rows, such as X.sizes"
        )
    return str(pd.Series(by).name or "by"), values


def _faults(table: pd.DataFrame, level: float) -> dict[str, str]:
    """Each kind of fault that is found, with where it lies unless that is everywhere."""
    doubtful = table["p_value"] < SIGNIFICANCE / len(table)
    miss, bias = table["coverage"] - level, table["pit_mean"] - 0.5
    # Two standard errors. A uniform PIT has variance 1/12, and a hit level · (1 − level).
    errors = 2 * table["coverage_se"]
    least_miss = np.maximum(errors, _NEGLIGIBLE)
    least_bias = np.maximum(errors / np.sqrt(12 * level * (1 - level)), _NEGLIGIBLE)
    kinds = {
        "intervals are too narrow": miss < -least_miss,
        "intervals are too wide": miss > least_miss,
        "predictions are too low": bias > least_bias,
        "predictions are too high": bias < -least_bias,
    }
    faults = {}
    for fault, found in kinds.items():
        if len(places := table.index[found & doubtful]):
            where = f" where the {places.name} is {' or '.join(places)}"
            faults[fault] = "" if "all" in places else where
    return {_WRONG_SHAPE: ""} if doubtful.any() and not faults else faults
