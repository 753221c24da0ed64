"""`adjust` and `tune_noise`: swapping the training prior for a target in finished predictions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.reweighted import FLOOR, density_ratio
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.predictive import Predictive
from bpd_models.priors import Binned, Independent, LabelPrior, is_tensor, to_numpy
from bpd_models.targets import Target, label_noise, target_name
from bpd_prob.adjustment.solvers import (
    ColumnAdjustment,
    ScalarAdjustment,
    VectorAdjustment,
    grid_size,
)
from bpd_prob.metrics.balanced import target_weights

OUTPUTS = ("mean", "median", "mode", "distribution")

# Multiples of the root-mean-square validation error. The least all but leaves predictions alone.
_NOISE_FACTORS = np.r_[1 / 16, 1 / 8, 2.0 ** np.arange(-2, 1.1, 0.2)]
_CALIBRATION_ROWS = 2000


def adjust(
    pred: Any,
    prior: LabelPrior,
    noise: Any = None,
    *,
    calibration: tuple[Any, Any] | None = None,
    target: Any = "balanced",
    bounds: Any = None,
    label_scale: str = "linear",
    output: str = "mean",
    floor: float = FLOOR,
) -> Any:
    """Debias the predictions of a model that was trained on labels distributed as `prior`.

        p(y | x, target)  ∝  Normal(y; pred, noise²) · target(y) / prior(y)

    Parameters
    ----------
    pred : an array, tensor, Series or DataFrame of any shape. Vector labels, of up to four
        dimensions, lie along axis 1.
    noise : the model's error sd in the label's units, one number or one for each dimension.
    calibration : validation predictions and their labels, on which to tune the noise instead.
    target, bounds, label_scale : "balanced" is flat between the `bounds`, which default to those
        of the prior, or else wherever the prior had labels. Any label prior may be given.
    output : "mean", "median" or "mode" (the paper's TTA) come back with the type and shape of
        `pred`, without gradients. "distribution" gives a `Predictive` with a row for each label.
        Medians and modes land on the prior's atoms, such as whole numbers.
    floor : the least training density, as a share of the peak of a normal with the prior's sd.

    >>> from bpd_prob.priors import GaussianMixture
    >>> prior = GaussianMixture([1.0], [5.0], [1.0])
    >>> adjust([4.5, 6.0], prior, noise=0.5**0.5, bounds=(0, 10), output="mode").round(1)
    array([4., 7.])
    """
    if (noise is None) == (calibration is None):
        raise ValueError("give either noise= or calibration=(pred_val, y_val), and not both")
    adjuster = Adjuster.of(prior, target, bounds, label_scale, floor)
    _check_output(output)
    values = to_numpy(pred)
    rows = _rows(values, prior.dim, "pred")
    if calibration is not None:
        noise = adjuster.best_noise(*_pairs(calibration, prior.dim), output)
    noise = label_noise(to_numpy(noise) if is_tensor(noise) else noise, prior.dim)
    if output == "distribution":
        indexed = isinstance(pred, pd.Series | pd.DataFrame) and len(pred) == len(rows)
        return adjuster.distribution(
            rows, noise, pred.index if indexed else pd.RangeIndex(len(rows))
        )
    moved = adjuster.point(rows, noise, output)
    if prior.dim > 1:
        moved = np.moveaxis(moved.reshape(np.moveaxis(values, 1, -1).shape), -1, 1)
    return _like(pred, moved.reshape(values.shape))


def tune_noise(
    pred: Any,
    y: Any,
    prior: LabelPrior,
    *,
    target: Any = "balanced",
    bounds: Any = None,
    label_scale: str = "linear",
    output: str = "mean",
    floor: float = FLOOR,
) -> Any:
    """The noise that `adjust(..., calibration=(pred, y))` uses, to be reused for many batches."""
    _check_output(output)
    adjuster = Adjuster.of(prior, target, bounds, label_scale, floor)
    return adjuster.best_noise(*_pairs((pred, y), prior.dim), output)[()]


def _check_output(output: str) -> None:
    if output not in OUTPUTS:
        raise ValueError(f"output must be one of {OUTPUTS}, not {output!r}")


def _rows(values: np.ndarray, dim: int, name: str) -> np.ndarray:
    if not values.size or not np.isfinite(values).all():
        raise ValueError(
            f"{name} is empty or holds NaN or infinity: select the valid entries first"
        )
    if dim == 1:
        return values.ravel()
    if values.shape[1:2] != (dim,):
        raise ValueError(
            f"the prior has {dim} dimensions, so {name} needs shape [n, {dim}, ...], "
            f"not {values.shape}"
        )
    return np.moveaxis(values, 1, -1).reshape(-1, dim)


def _pairs(calibration: tuple[Any, Any], dim: int) -> tuple[np.ndarray, np.ndarray]:
    if len(calibration) != 2:
        raise ValueError("calibration must be a pair (validation predictions, their labels)")
    pred, y = map(to_numpy, calibration)
    if pred.shape != y.shape:
        raise ValueError(
            f"the calibration predictions have shape {pred.shape}, but their labels {y.shape}"
        )
    return _rows(pred, dim, "the calibration prediction"), _rows(y, dim, "the calibration label")


def _like(template: Any, values: np.ndarray) -> Any:
    if isinstance(template, pd.Series):
        return pd.Series(values, template.index, name=template.name)
    if isinstance(template, pd.DataFrame):
        return pd.DataFrame(values, template.index, template.columns)
    if is_tensor(template):
        return (template if template.is_floating_point() else template.float()).new_tensor(values)
    return values


@dataclass(frozen=True, eq=False)
class Adjuster:
    """A training prior, with its `targets`, and the `target=` argument to swap it for."""

    targets: Target
    spec: Any
    floor: float

    @classmethod
    def of(cls, prior: Any, target: Any, bounds: Any, label_scale: str, floor: float) -> Self:
        if not isinstance(prior, LabelPrior):
            raise TypeError(
                "prior must be the training labels' distribution, such as "
                f"bp.priors.GaussianMixture.fit(y_train), not a {type(prior).__name__}"
            )
        if prior.dim > 1:
            grid_size(prior.dim)
        targets = Target.of(prior, bounds=bounds, label_scale=label_scale)
        targets.resolve(target)
        return cls(targets, target, floor)

    def distribution(self, pred: np.ndarray, noise: np.ndarray, index: pd.Index) -> Predictive:
        """For predictions [n] or [n, D] and a noise, both in the label's units."""
        labels, adjustment = self.targets.labels, self._adjustment(noise)
        unchanged = partial(_unadjusted, noise / labels.scale)
        likelihood = unchanged if adjustment is None else adjustment.likelihood
        block = partial(_of_rows, likelihood, labels.standardise(pred))
        ends = self.targets.default_bounds(self.spec)
        return Predictive(
            block, index, labels.shift, labels.scale, (), ends, target=target_name(self.spec)
        )

    def point(self, pred: np.ndarray, noise: np.ndarray, output: str) -> np.ndarray:
        """The mean, median or mode of `distribution`."""
        labels, adjustment = self.targets.labels, self._adjustment(noise)
        if adjustment is None:
            return pred.copy()

        def of(z: np.ndarray, *units: Any) -> Predictive:
            return Predictive(
                partial(_of_rows, adjustment.likelihood, z), pd.RangeIndex(len(z)), *units
            )

        def exact(z: np.ndarray) -> np.ndarray:
            return of(z).mean() if output == "mean" else of(z).median()

        z = labels.standardise(pred)
        if output == "mode":
            moved = adjustment.mode(z)
        else:
            moved = adjustment.tabulated(exact, z) if z.ndim == 1 else exact(z)
        return of(z, labels.shift, labels.scale).restore(moved)

    def best_noise(self, pred: np.ndarray, y: np.ndarray, output: str) -> np.ndarray:
        """The noise with the least loss on validation pairs that are weighted to the target.

        The loss is the one that `output` minimises: squared error for the mean, the negative log
        density for the distribution, and otherwise absolute error.
        """
        scale = self.targets.labels.scale
        error = np.maximum(np.sqrt(np.mean((y - pred) ** 2, axis=0)), 1e-6 * scale)
        if self.targets.is_train(self.spec):
            return np.asarray(error)
        weights = target_weights(y, self.targets.proper(self.spec))
        if not weights.any():
            raise ValueError("the target gives no calibration label any weight: check the bounds")
        rows, weights = _weighted_rows(pred, y, weights)
        pred, y = pred[rows], y[rows]

        def loss(noise: np.ndarray) -> float:
            if output == "distribution":
                return -weights @ self.distribution(pred, noise, pd.RangeIndex(len(y))).log_prob(y)
            misses = np.abs(self.point(pred, noise, output) - y) / scale
            return np.sum(weights @ misses ** (2 if output == "mean" else 1))

        return min((np.asarray(factor * error) for factor in _NOISE_FACTORS), key=loss)

    def _adjustment(self, noise: np.ndarray) -> Any:
        """What adjusts standardised predictions, or None if nothing is to change."""
        targets, labels, floor = self.targets, self.targets.labels, self.floor
        noise, as_trained = np.asarray(noise / labels.scale), targets.is_train(self.spec)
        assert targets.train is not None
        train = targets.train.with_density().standardised(labels.shift, labels.scale)
        aims: tuple[LabelPrior | None, ...]
        wanted: Any = None if as_trained else targets.standardised(self.spec)
        if train.dim == 1 or as_trained:
            if (ratio := targets.ratio(self.spec, noise, floor)) is None:
                return None
            if isinstance(ratio, Binned):
                return ScalarAdjustment(ratio, wanted, train, noise, floor)
            ratios, aims = ratio.marginals, (None,) * train.dim
        elif isinstance(train, Independent) and isinstance(wanted, Independent):
            aims = wanted.marginals
            ratios = tuple(map(partial(density_ratio, floor=floor), aims, train.marginals, noise))
        else:
            if isinstance(wanted, Independent):
                wanted = Independent(tuple(p.to_binned().spread() for p in wanted.marginals))
            return VectorAdjustment(wanted, train, noise, floor)
        columns: Any = zip(
            ratios,
            aims,
            train.marginals,
            map(np.asarray, noise),
            [floor] * train.dim,
            strict=True,
        )
        return ColumnAdjustment(tuple(ScalarAdjustment(*each) for each in columns))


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


def _of_rows(likelihood: Any, pred: np.ndarray, rows: slice) -> Any:
    return likelihood(pred[rows])


def _unadjusted(noise: np.ndarray, pred: np.ndarray) -> Shifted:
    return Shifted(NUMPY, pred[None], noise)
