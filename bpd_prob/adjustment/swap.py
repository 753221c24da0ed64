"""Swapping the training prior for a target in the predictions of a fitted model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.shifted import Shifted, with_density
from bpd_models.predictive import Predictive
from bpd_models.priors import LabelPrior
from bpd_models.targets import Target
from bpd_prob.adjustment.scalar import ScalarAdjustment
from bpd_prob.adjustment.vector import VectorAdjustment, grid_size
from bpd_prob.metrics import balancing_weights

OUTPUTS = ("mean", "median", "mode", "distribution")

# Multiples of the root-mean-square validation error. The least all but leaves predictions alone.
_NOISE_FACTORS = np.r_[1 / 16, 1 / 8, 2.0 ** np.arange(-2, 1.1, 0.2)]
_CALIBRATION_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Swap:
    """`train` and `target` are priors of standardised labels. No `target` means no change."""

    labels: LabelSummary
    train: LabelPrior
    target: LabelPrior | None
    floor: float
    default_bounds: tuple[Any, Any] | None

    @classmethod
    def of(cls, prior: Any, target: Any, bounds: Any, label_scale: str, floor: float) -> Self:
        if not isinstance(prior, LabelPrior):
            raise TypeError(
                "prior must be the training labels' distribution, such as "
                f"bp.priors.GaussianMixture.fit(y_train), not a {type(prior).__name__}"
            )
        if prior.dim > 1:
            grid_size(prior.dim)
        train = with_density(prior)
        targets = Target.of(train, bounds=bounds, label_scale=label_scale)
        labels = targets.labels
        changed = None if target == "train" else targets.standardised(target)
        train = train.standardised(labels.shift, labels.scale)
        return cls(labels, train, changed, floor, targets.default_bounds(target))

    def distribution(self, pred: np.ndarray, noise: np.ndarray, index: pd.Index) -> Predictive:
        """For predictions [n] or [n, D] and a noise, both in the label's units."""
        labels, z, noise = self.labels, self.labels.standardise(pred), noise / self.labels.scale
        likelihood = self._adjustment(noise).likelihood if self.target is not None else None

        def block(rows: slice) -> Any:
            return (
                Shifted(NUMPY, z[None, rows], noise) if likelihood is None else likelihood(z[rows])
            )

        return Predictive(block, index, labels.shift, labels.scale, (), self.default_bounds)

    def point(self, pred: np.ndarray, noise: np.ndarray, output: str) -> np.ndarray:
        """The mean, median or mode of `distribution`."""
        if self.target is None:
            return pred.copy()
        adjustment = self._adjustment(noise / self.labels.scale)

        def exact(z: np.ndarray) -> np.ndarray:
            dist = Predictive(lambda rows: adjustment.likelihood(z[rows]), pd.RangeIndex(len(z)))
            return dist.mean() if output == "mean" else dist.median()

        z = self.labels.standardise(pred)
        moved = adjustment.mode(z) if output == "mode" else adjustment.tabulated(exact, z)
        return self.labels.shift + self.labels.scale * moved

    def best_noise(self, pred: np.ndarray, y: np.ndarray, output: str) -> np.ndarray:
        """The noise with the least loss on validation pairs that are weighted to the target.

        The loss is the one that `output` minimises: squared error for the mean, the negative log
        density for the distribution, and otherwise absolute error.
        """
        error = np.maximum(np.sqrt(np.mean((y - pred) ** 2, axis=0)), 1e-6 * self.labels.scale)
        if self.target is None:
            return np.asarray(error)
        weights = balancing_weights(y) * np.exp(self.target.log_prob(self.labels.standardise(y)))
        if not weights.any():
            raise ValueError("the target gives no calibration label any weight: check the bounds")
        rows, weights = _weighted_rows(pred, y, weights)
        pred, y = pred[rows], y[rows]

        def loss(noise: np.ndarray) -> float:
            if output == "distribution":
                return -weights @ self.distribution(pred, noise, pd.RangeIndex(len(y))).log_prob(y)
            misses = np.abs(self.point(pred, noise, output) - y) / self.labels.scale
            return np.sum(weights @ misses ** (2 if output == "mean" else 1))

        return min((np.asarray(factor * error) for factor in _NOISE_FACTORS), key=loss)

    def _adjustment(self, noise: np.ndarray) -> ScalarAdjustment | VectorAdjustment:
        assert self.target is not None
        kind = ScalarAdjustment if self.train.dim == 1 else VectorAdjustment
        return kind(self.target, self.train, np.asarray(noise), self.floor)


def _weighted_rows(
    pred: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have weight, thinned at even steps of it if there are many."""
    rows = np.flatnonzero(weights)
    if len(rows) <= _CALIBRATION_ROWS:
        return rows, weights[rows]
    rows = rows[np.lexsort(np.column_stack([pred[rows], y[rows]]).T)]
    cumulative = np.cumsum(weights[rows])
    levels = (np.arange(_CALIBRATION_ROWS) + 0.5) * cumulative[-1] / _CALIBRATION_ROWS
    return np.unique(rows[np.searchsorted(cumulative, levels)], return_counts=True)
