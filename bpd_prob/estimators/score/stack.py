"""From several learners' estimates to one score, and the size of its error."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from bpd_models.score_design import Scores, hats, score_knots
from bpd_models.tame import TameScale

SCALE_PER_ERROR = 0.85
"""The scale of the evidence, over the mean size of the score's error."""

# How many examples' worth of belief there is in one error size for all rows.
_EQUAL_ERRORS = 10.0
_FOLDS = 10
# No error counts as more than this many times its expected size.
_MOST_INFLUENCE = 8.0
_ROWS_PER_BIN, _MOST_BINS = 40, 8
_SHARES = 1 - np.geomspace(1.0, 1e-3, 25)
# Among this many examples any positive correlation counts for something.
_FEW_EXAMPLES = 10


class Estimates(NamedTuple):
    """A first stage's output for one label: each learner's standardised estimate, `values` [n, L].

    `error` [n] is its own guess at the log size of their error, in any units, or zeros.
    `sizes` [n] are the effective sizes of bags, and ones for the rows of a table. `distance` [n] is
    the log distance from the training examples, if that matters.
    """

    values: np.ndarray
    error: np.ndarray
    sizes: np.ndarray
    distance: np.ndarray | None = None

    def on(self, scale: TameScale) -> "Estimates":
        return self._replace(values=scale(self.values))

    def of(self, rows: slice) -> "Estimates":
        distance = None if self.distance is None else self.distance[rows]
        return Estimates(self.values[rows], self.error[rows], self.sizes[rows], distance)


@dataclass(frozen=True, eq=False)
class SizeNoise:
    """The variance of a bag's score, as a multiple of a typical bag's: 1 − ρ + ρ N₀/N.

    `share` ρ is the part of it that is due to sampling, and `limits` are the least and the greatest
    size in training. Nothing is assumed to improve above them. Below them the variance grows as
    1/N, since the data cannot speak against that.
    """

    share: float
    typical_size: float
    limits: np.ndarray

    @classmethod
    def fit(cls, residuals: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> Self:
        """ρ is its posterior mean for normal residuals, under a flat prior."""
        typical = float(np.exp(np.average(np.log(sizes), weights=weights)))
        variances = 1 + _SHARES[:, None] * (typical / sizes - 1)
        deviance = weights.sum() * np.log((residuals**2 / variances) @ weights + 1e-12)
        deviance += np.log(variances) @ weights
        posterior = np.exp((deviance.min() - deviance) / 2) * np.gradient(_SHARES)
        share = float(np.average(_SHARES, weights=posterior))
        return cls(share, typical, np.quantile(sizes, [0, 1]))

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        return 1 + self.share * (self.typical_size / np.clip(sizes, *self.limits) - 1)

    def excess(self, sizes: np.ndarray) -> np.ndarray:
        """The further factor on the variance of bags that are smaller than any in training."""
        return np.maximum(self.limits[0] / sizes, 1.0)

    def sampling_share(self, sizes: np.ndarray) -> np.ndarray:
        """The part of each bag's variance that an endless bag would not have."""
        return 1 - (1 - self.share) / (self(sizes) * self.excess(sizes))


@dataclass(frozen=True, eq=False)
class DistanceNoise:
    """A further factor on the variance, whose `logs` never fall between the `knots` of distance."""

    knots: np.ndarray = field(default_factory=lambda: np.zeros(1))
    logs: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @classmethod
    def fit(cls, residuals: np.ndarray, distance: np.ndarray | None, weights: np.ndarray) -> Self:
        """By isotonic regression of the residuals' mean size, in bins of equal counts."""
        if distance is None:
            return cls()
        from scipy.optimize import isotonic_regression

        count = int(np.clip(len(distance) // _ROWS_PER_BIN, 1, _MOST_BINS))
        cuts = np.quantile(distance, np.arange(1, count) / count)
        bins = np.unique(np.digitize(distance, cuts), return_inverse=True)[1]
        totals = np.bincount(bins, weights) + 1e-12
        knots, sizes = (
            np.bincount(bins, weights * v) / totals for v in (distance, np.abs(residuals))
        )
        logs = 2 * np.log(isotonic_regression(sizes, weights=totals).x + 1e-6)
        return cls(knots, logs - np.average(logs, weights=totals))

    def __call__(self, distance: np.ndarray | None) -> np.ndarray | float:
        return 1.0 if distance is None else np.exp(np.interp(distance, self.knots, self.logs))


@dataclass(frozen=True, eq=False)
class Stack:
    """score = `intercept` + estimates @ `weights`, and a log-linear model of its error's size.

    Each learner's estimate first goes through one common `line` (intercept, slope), which puts a
    biased or frozen learner on the label's scale. `weights` [2, L] hold for the examples with the
    least and the most noise, by their size and distance, and are interpolated between them.
    `units` [2, 2] are the mean and sd of the
    error and size covariates, and `size_model` is the `error_model` from size alone. `r_squared`
    is out of sample, and `strength` runs from 0 for a score without signal to 1 for a clear one.
    """

    line: np.ndarray
    intercept: float
    weights: np.ndarray
    size_noise: SizeNoise
    distance_noise: DistanceNoise
    units: np.ndarray
    knots: np.ndarray
    error_model: np.ndarray
    size_model: np.ndarray
    r_squared: float
    strength: float

    @classmethod
    def fit(
        cls, held_out: Estimates, y: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
    ) -> tuple[Self, Scores]:
        """The stack, and the training examples' rows.

        Their scores come from weights that were fitted without them, so that the choice of weights
        shows in the errors.
        """
        values, error, sizes, distance = held_out
        line = fit_line(values.mean(axis=1), y, weights)
        estimates = line[0] + line[1] * values
        residuals = y - estimates.mean(axis=1)
        size_noise = SizeNoise.fit(residuals, sizes, weights)
        distance_noise = DistanceNoise.fit(residuals / size_noise(sizes) ** 0.5, distance, weights)
        noise = size_noise(sizes) * distance_noise(distance)
        precision, mix = weights / noise, _mix(size_noise, distance_noise, noise)

        fold = _fold_numbers(values, y, groups)
        blend, score = _blend(values, mix, y, precision), np.empty(len(y))
        for k in np.unique(fold):
            rest = fold != k
            intercept, own = _blend(values[rest], mix[rest], y[rest], precision[rest])
            score[~rest] = intercept + np.sum(mix[~rest] @ own * values[~rest], axis=1)

        raw = np.column_stack([error, np.log(noise)])
        units = np.array([raw.mean(axis=0), raw.std(axis=0) + np.array([1e-9, 0.3])])
        knots = score_knots(score, 3)
        covariates = _standardised(raw, units)
        design = _error_design(covariates, score, knots)
        residuals = y - score
        error_model = _error_model(design, residuals, weights)
        size_model = _error_model(design[:, [0, 2]], residuals, weights)
        explained = 1 - weights @ (y - score) ** 2 / (weights @ (y - y.mean()) ** 2 + 1e-300)
        signal = _strength(score, y, weights)
        stack = cls(
            line,
            *blend,
            size_noise,
            distance_noise,
            units,
            knots,
            error_model,
            size_model,
            float(explained),
            signal,
        )
        return stack, stack._rows(held_out, score)

    @property
    def shares(self) -> np.ndarray:
        """Each learner's share [L] of the score, over the examples with least and most noise."""
        ends = self.size_noise(self.size_noise.limits[::-1]) * np.exp(
            self.distance_noise.logs[[0, -1]]
        )
        used = _mix(self.size_noise, self.distance_noise, ends).sum(axis=0) @ self.weights
        return used / (used.sum() or 1.0)

    def rows(self, estimates: Estimates) -> Scores:
        """The score model's rows for new examples."""
        weights = _mix(self.size_noise, self.distance_noise, self._noise(estimates)) @ self.weights
        return self._rows(estimates, self.intercept + np.sum(weights * estimates.values, axis=1))

    def widened_for(self, held_out: Estimates, y: np.ndarray, weights: np.ndarray) -> Self:
        """With errors that are no smaller than those of some further held-out examples."""
        rows = self.rows(held_out)
        sizes = np.minimum(SCALE_PER_ERROR * np.abs(y - rows.score) / rows.scale, _MOST_INFLUENCE)
        step = np.log(max(np.average(sizes, weights=weights), 1.0))
        error, size = (
            np.r_[each[0] + step, each[1:]] for each in (self.error_model, self.size_model)
        )
        return replace(self, error_model=error, size_model=size)

    def _noise(self, estimates: Estimates) -> np.ndarray:
        return self.size_noise(estimates.sizes) * self.distance_noise(estimates.distance)

    def _rows(self, estimates: Estimates, score: np.ndarray) -> Scores:
        values, error, sizes, _ = estimates
        raw = np.column_stack([error, np.log(self._noise(estimates))])
        covariates = _standardised(raw, self.units)
        design = _error_design(covariates, score, self.knots)
        factor = SCALE_PER_ERROR * np.sqrt(self.size_noise.excess(sizes))
        return Scores(
            # No label is a million standard deviations out, and squares must stay finite.
            score=np.clip(score, -1e6, 1e6),
            scale=factor * np.exp(design @ self.error_model),
            usual_scale=factor * np.exp(design[:, [0, 2]] @ self.size_model),
            error=covariates[:, 0],
            size=covariates[:, 1],
            estimates=np.clip(self.line[0] + self.line[1] * values, -1e6, 1e6),
        )


def fit_line(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least-squares line, which never falls. One wild extrapolation must not set its slope."""
    low, high = np.quantile(
        x, [0, 1] if len(x) < 20 else [1 / len(x), 1 - 1 / len(x)], method="nearest"
    )
    x = np.clip(x, 2 * low - high, 2 * high - low)
    (variance, covariance), _ = np.cov(x, y, aweights=weights, bias=True)
    slope = max(covariance, 0.0) / variance if variance > 1e-20 * (1 + x[0] ** 2) else 0.0
    return np.array([np.average(y - slope * x, weights=weights), slope])


def _mix(by_size: SizeNoise, by_distance: DistanceNoise, noise: np.ndarray) -> np.ndarray:
    """Each example's share [n, 2] of the weights for the least and for the most noise."""
    ends = np.log(by_size(by_size.limits[::-1])) + by_distance.logs[[0, -1]] + np.array([0, 1e-9])
    return np.column_stack(hats(np.log(noise), ends))


def _blend(
    values: np.ndarray, mix: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """An intercept and non-negative weights [2, L], by least squares."""
    from scipy import optimize

    if values.shape[1] == 1 and not np.ptp(mix[:, 0]):
        intercept, slope = fit_line(values[:, 0], y, weights)
        return intercept, np.full((2, 1), slope)
    centred, root = values - np.average(values.mean(axis=1), weights=weights), np.sqrt(weights)
    x = (mix[:, :, None] * centred[:, None]).reshape(len(y), -1)
    wanted = (y - np.average(y, weights=weights)) * root
    found = optimize.nnls(x * root[:, None], wanted)[0].reshape(2, -1)
    return float(np.average(y - np.sum(mix @ found * values, axis=1), weights=weights)), found


def _fold_numbers(values: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Folds that span the labels, and do not depend on the order of the examples."""
    if groups is None:
        return np.argsort(np.lexsort((values[:, 0], y))) % _FOLDS
    return np.unique(groups, return_inverse=True)[1] % _FOLDS


def _standardised(raw: np.ndarray, units: np.ndarray) -> np.ndarray:
    return np.clip((raw - units[0]) / units[1], -3.0, 3.0)


def _error_design(covariates: np.ndarray, score: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(score)), covariates, *hats(score, knots)])


def _error_model(x: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A gamma regression of the residuals' sizes, by Fisher scoring with bounded influence."""
    # Exact scores must not take the scale down into rounding error.
    sizes = np.abs(residuals) + 1e-6
    penalty = np.r_[0.0, np.full(x.shape[1] - 1, _EQUAL_ERRORS)]
    precision = x.T * weights @ x + np.diag(penalty)
    found = np.r_[np.log(np.average(sizes, weights=weights)), np.zeros(x.shape[1] - 1)]
    for _ in range(10):
        excess = np.minimum(sizes * np.exp(-x @ found), _MOST_INFLUENCE) - 1
        found += np.linalg.solve(precision, (weights * excess) @ x - penalty * found)
    return found


def _strength(score: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """How surely the scores, or their ranks, follow the labels, from 0 to 1.

    It is Schwarz's log Bayes factor for a correlation, within that range. Only a positive one
    counts. Holding out a high label lowers a learner's intercept, so scores of pure noise hold the
    labels with the sign reversed.
    """
    if np.ptp(y) == 0 or np.ptp(score) < 1e-9:
        return 0.0
    from scipy import stats

    pairs = (score, y), (stats.rankdata(score), stats.rankdata(y))
    covariances = (np.cov(a, b, aweights=weights) for a, b in pairs)
    correlation = max(0.0, *(c[0, 1] / np.sqrt(c[0, 0] * c[1, 1]) for c in covariances))
    count = weights.sum()
    deviance = -count * np.log1p(1e-12 - correlation**2)
    return float(np.clip((deviance - np.log(max(count / _FEW_EXAMPLES, 1.0))) / 2, 0.0, 1.0))
