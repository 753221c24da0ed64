"""The quick fit from which the Gaussian models choose their features and start an engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.basis import Basis
from bpd_models.ridge import Ridge

_REWEIGHTINGS = 3
# Searched values of σ², as shares of the mean squared residual.
_NOISE_SHARES = np.geomspace(1e-3, 2.0, 40)


@dataclass(frozen=True, eq=False)
class WeightedLabels:
    """Standardised labels `y` [n] or [n, D] with their `weights` [n], and `groups` [n] if any.

    `errors` are the known standard deviations of the labels, in their shape, or None.
    """

    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    errors: np.ndarray | None = None

    def __getitem__(self, at: np.ndarray | slice) -> Self:
        return replace(self, **{k: v[at] for k, v in vars(self).items() if v is not None})

    @property
    def error_variance(self) -> np.ndarray:
        return np.zeros_like(self.y) if self.errors is None else self.errors**2

    def rows(self) -> dict[str, np.ndarray]:
        """The entries of a program's data."""
        known = {} if self.errors is None else {"label_std": self.errors}
        return {"y": self.y, "weight": self.weights, **known}

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean of values [n, ...] over the rows."""
        return np.average(values, axis=0, weights=self.weights)

    def precision(self, variance: np.ndarray) -> np.ndarray:
        """Relative precisions [n] of labels that have this `variance` beside their known errors."""
        total = np.maximum(variance + self.error_variance, 1e-24)
        relative = (total / self.mean(total)).reshape(len(total), -1).mean(axis=1)
        return 1.0 / relative

    def ridge(
        self, features: np.ndarray, precision: np.ndarray | float = 1.0, **scales: float | None
    ) -> Ridge:
        """`Ridge.fit` to these labels."""
        return Ridge.fit(features, self.y, precision, row_weights=self.weights, **scales)

    def held_out_residuals(
        self, ridge: Ridge, features: np.ndarray, precision: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Ridge.held_out_residuals`, with the rows of a group held out together."""
        return ridge.held_out_residuals(
            features, self.y, precision, row_weights=self.weights, groups=self.groups
        )

    def discounted(self, features: np.ndarray) -> "WeightedLabels":
        """With each weight divided by its group's design effect, 1 + (m − 1) r.

        m is the group's total weight, and r the correlation of held-out residuals within groups.
        A likelihood that takes the rows as independent is then as informative as they really are.
        """
        if self.groups is None:
            return self
        group = np.unique(self.groups, return_inverse=True)[1]
        totals = np.bincount(group, self.weights)
        if len(totals) < 2 or totals.max() <= 1 + 1e-9:
            return self

        def divided(correlation: float) -> WeightedLabels:
            effects = 1.0 + np.maximum(totals - 1.0, 0.0) * correlation
            return replace(self, weights=self.weights / effects[group])

        # Starting from no correlation, a fit could learn each group's own error.
        labels = divided(1.0)
        for _ in range(_REWEIGHTINGS):
            residuals, _ = labels.held_out_residuals(labels.ridge(features), features)
            columns = residuals.reshape(len(group), -1).T
            labels = divided(max(_correlation(each, self.weights, group) for each in columns))
        return labels


def _correlation(residuals: np.ndarray, weights: np.ndarray, group: np.ndarray) -> float:
    """The mean product of two residuals of one group, over their mean square, within [0, 1]."""

    def over_pairs(values: np.ndarray) -> float:
        return np.sum(np.bincount(group, values) ** 2) - np.sum(values**2)

    scale = over_pairs(weights) * np.average(residuals**2, weights=weights)
    return float(np.clip(over_pairs(weights * residuals) / scale, 0, 1)) if scale > 0 else 0.0


@dataclass(frozen=True, eq=False)
class InitialFit:
    """A ridge fit, the label noise σ that goes with it, and a log score to be maximised."""

    ridge: Ridge
    noise: np.ndarray
    score: float

    @classmethod
    def linear(cls, features: np.ndarray, labels: WeightedLabels, **scales: float | None) -> Self:
        """For the linear program, scored by the marginal likelihood unless labels have errors."""
        if labels.errors is not None:
            return cls.reweighted(features, labels, lambda weights: np.zeros(()), **scales)
        ridge = labels.ridge(features, 1.0, **scales)
        return cls(ridge, ridge.noise, float(np.sum(ridge.log_marginal_likelihood)))

    @classmethod
    def reweighted(
        cls,
        features: np.ndarray,
        labels: WeightedLabels,
        sampling_variance: Callable[[np.ndarray], np.ndarray],
        *,
        noise: float | None = None,
        weight_scale: float | None = None,
    ) -> Self:
        """For labels whose variance is σ² + `sampling_variance(weights)` + their error's.

        The fit is by reweighted ridge, and the score is the labels' held-out log density.
        """
        precision = np.ones(len(features))
        for _ in range(_REWEIGHTINGS):
            ridge = labels.ridge(features, precision, weight_scale=weight_scale)
            residuals, inflation = labels.held_out_residuals(ridge, features, precision)
            squares, sampling = residuals**2 / inflation, sampling_variance(ridge.weights)
            typical = np.maximum(labels.mean(squares), 1e-12)
            shares = _NOISE_SHARES if noise is None else np.zeros(1)
            tried = np.multiply.outer(shares, typical) + (noise or 0.0) ** 2
            variance = tried[:, None] + sampling + labels.error_variance
            terms = np.log(variance * inflation) + squares / variance
            deviance = np.tensordot(labels.weights, terms, (0, 1))
            best = np.take_along_axis(tried, np.argmin(deviance, axis=0)[None], axis=0)[0]
            precision = labels.precision(best + sampling)
        return cls(ridge, np.sqrt(best), -0.5 * float(np.sum(deviance.min(axis=0))))

    @property
    def basis(self) -> Basis:
        """The ridge's basis, its rows weighted by their inverse predictive variances."""
        variance = np.exp(2.0 * np.mean(np.log(self.ridge.noise)))
        return replace(self.ridge.basis, values=self.ridge.basis.values / variance)
