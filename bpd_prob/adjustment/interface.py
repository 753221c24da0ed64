"""`adjust` and `tune_noise`: arrays, tensors and frames of any shape, in and out."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_models.likelihoods.reweighted import FLOOR
from bpd_models.priors import LabelPrior, to_numpy
from bpd_models.targets import label_noise
from bpd_prob.adjustment.swap import OUTPUTS, Swap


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
        of the prior or else to the range that it was fitted to. Any label prior may be given.
    output : "mean", "median" or "mode" (the paper's TTA) come back with the type and shape of
        `pred`, without gradients. "distribution" gives a `Predictive` with a row for each label.
    floor : the least training density, as a share of the peak of a normal with the prior's sd.

    >>> from bpd_prob.priors import GaussianMixture
    >>> prior = GaussianMixture([1.0], [5.0], [1.0])
    >>> adjust([4.5, 6.0], prior, noise=0.5**0.5, bounds=(0, 10), output="mode").round(1)
    array([4., 7.])
    """
    if (noise is None) == (calibration is None):
        raise ValueError("give either noise= or calibration=(pred_val, y_val), and not both")
    swap = Swap.of(prior, target, bounds, label_scale, floor)
    _check_output(output)
    values = to_numpy(pred)
    rows = _rows(values, prior.dim, "pred")
    if calibration is not None:
        noise = swap.best_noise(*_pairs(calibration, prior.dim), output)
    noise = label_noise(to_numpy(noise) if hasattr(noise, "detach") else noise, prior.dim)
    if output == "distribution":
        indexed = isinstance(pred, pd.Series | pd.DataFrame) and len(pred) == len(rows)
        return swap.distribution(rows, noise, pred.index if indexed else pd.RangeIndex(len(rows)))
    moved = swap.point(rows, noise, output)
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
    swap = Swap.of(prior, target, bounds, label_scale, floor)
    return swap.best_noise(*_pairs((pred, y), prior.dim), output)[()]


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
    if hasattr(template, "detach"):
        return (template if template.is_floating_point() else template.float()).new_tensor(values)
    return values
