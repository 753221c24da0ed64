"""Ridge regression on features or on a kernel of them, with out-of-sample estimates."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg

from bpd_models.basis import Basis
from bpd_models.features.layer import Layer, principal_span
from bpd_models.ridge import Ridge
from bpd_prob.data.folds import Fold

_DRAWS = 32
# With fewer examples than this, a transformation of the label is not chosen.
_FEWEST_TO_TRANSFORM = 200
_PENALTIES = np.geomspace(1e-7, 10, 25)


@dataclass(frozen=True, eq=False)
class RidgeExpert:
    """An estimate of a standardised label that is linear in x, or in a `layer`'s kernel of x.

    The first column of `weights` [d, 1 + draws] and `intercept` is the posterior mean, and the rest
    are draws of the deviation from it. If a transformation of the label was fitted, `link` [2, k]
    holds its values and the labels that they stand for.
    """

    layer: Layer | None
    weights: np.ndarray
    intercept: np.ndarray
    link: np.ndarray | None

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray,
        folds: list[Fold] | None,
        alone: np.ndarray,
        layer: Layer | None = None,
        transform: bool = False,
    ) -> tuple[Self, np.ndarray]:
        """The expert, and its held-out estimates.

        They are by leave-one-out without `folds`, and for the examples that `alone` marks.
        """
        features, directions = principal_span(x) if layer is None else layer.features(x)
        link = None
        if transform and folds is None and len(y) >= _FEWEST_TO_TRANSFORM:
            link = _most_predictable(features, y, precision)
        y = y if link is None else np.interp(y, link[1], link[0])
        if folds is None:
            ridge = Ridge.fit(features, y, precision)
            held_out = y - ridge.held_out_residuals(features, y, precision)[0]
        else:
            ridge, held_out = cross_validated_ridge(features, y, precision, folds)
            if alone.any():
                held_out[alone] = (y - ridge.held_out_residuals(features, y, precision)[0])[alone]
        intercepts, draws = ridge.sample(_DRAWS, np.random.default_rng(0))
        weights = np.column_stack([ridge.weights, (draws - ridge.weights).T])
        intercept = np.r_[ridge.intercept, intercepts - ridge.intercept]
        expert = cls(layer, directions @ weights, intercept - ridge.basis.centre @ weights, link)
        return expert, expert._labels(held_out)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._labels(self._linear(x, slice(1))[:, 0])

    def deviations(self, x: np.ndarray) -> np.ndarray:
        """Posterior draws [draws, n] of the error of `predict`."""
        linear = self._linear(x, slice(None)).T
        return self._labels(linear[0] + linear[1:]) - self._labels(linear[0])

    def _linear(self, x: np.ndarray, columns: slice) -> np.ndarray:
        weights = self.weights[:, columns]
        return self.intercept[columns] + (self.layer(x, weights) if self.layer else x @ weights)

    def _labels(self, values: np.ndarray) -> np.ndarray:
        if self.link is None:
            return values
        beyond = values - np.clip(values, *self.link[0, [0, -1]])
        return np.interp(values, *self.link) + beyond * np.ptp(self.link[1]) / np.ptp(self.link[0])


def _most_predictable(x: np.ndarray, y: np.ndarray, precision: np.ndarray) -> np.ndarray | None:
    """The cubic in y that ridge regression explains best, as a table, if it is increasing.

    The mean of a sufficient statistic is seldom linear in the label. Regressing on such a function
    of the label finds that statistic, where regressing on the label itself would trade its variance
    for linearity.
    """
    grid = np.unique(np.quantile(y, np.linspace(0, 1, 65)))
    if len(grid) < 8:
        return None
    ridge, powers = Ridge.fit(x, y, precision), y[:, None] ** np.arange(1, 4)
    centred = powers - precision @ powers / precision.sum()
    moments = ridge.basis.rotate(x).T * precision @ centred
    explained = moments.T * (ridge.spectrum / ridge.noise**2) @ moments
    best = linalg.eigh(explained, centred.T * precision @ centred)[1][:, -1]
    values = grid[:, None] ** np.arange(1, 4) @ best
    values = values * np.sign(values[-1] - values[0]) / np.std(centred @ best)
    return np.array([values, grid]) if np.all(np.diff(values) > 0) else None


def cross_validated_ridge(
    x: np.ndarray, y: np.ndarray, precision: np.ndarray, folds: list[Fold]
) -> tuple[Ridge, np.ndarray]:
    """The ridge whose penalty predicts the folds best. Rows that no fold tests get NaN.

    The marginal likelihood would take the rows of one group for independent evidence.
    """
    penalties = _PENALTIES * max(precision.sum() * x.var(axis=0).sum(), 1e-12)
    held_out = np.full((len(y), len(penalties)), np.nan)
    for train, test in folds:
        basis = Basis.fit(x[train], precision[train])
        moments = (precision[train] * y[train]) @ basis.rotate(x[train])
        weights = moments[:, None] / (basis.values[:, None] + penalties)
        mean = np.average(y[train], weights=precision[train])
        held_out[test] = mean + basis.rotate(x[test]) @ weights
    errors = np.nansum(precision[:, None] * (y[:, None] - held_out) ** 2, axis=0)
    best = int(np.argmin(errors))
    ridge = Ridge.fit(x, y, precision, noise=1.0, weight_scale=penalties[best] ** -0.5)
    noise = np.sqrt(errors[best] / np.sum(~np.isnan(held_out[:, 0])) + 1e-12)
    return replace(ridge, noise=noise, weight_scale=noise * ridge.weight_scale), held_out[:, best]
