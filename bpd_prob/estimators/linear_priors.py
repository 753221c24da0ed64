"""The priors of the linear and shrinkage programs, from constructor arguments in label units."""

from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary, show
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD, LinearPriors

# In standard deviations of the labels. The features are centred, so this is wide.
_INTERCEPT_STD = 5.0


def positive(name: str, value: Any) -> float | None:
    """An argument that is None or one positive number."""
    if value is None:
        return None
    if not (isinstance(value, int | float | np.number) and 0 < value < np.inf):
        raise ValueError(f"{name} must be a positive number or None, not {value!r}")
    return float(value)


def fixed_scales(model: Any, labels: LabelSummary) -> dict[str, float | None]:
    """The model's `noise` and `weight_scale` for standardised labels, None where they are free."""
    given = {name: positive(name, getattr(model, name, None)) for name in ("noise", "weight_scale")}
    constant = labels.low == labels.high
    if np.ndim(labels.scale):
        if any(given.values()):
            raise ValueError("noise= and weight_scale= fix one number, so they need scalar labels")
        if np.any(constant) and not np.all(constant):
            raise ValueError(
                f"label column {int(np.argmax(constant))} is constant, so there is nothing to "
                "learn about it: leave it out of y"
            )
    scales = {name: value and value / float(labels.scale) for name, value in given.items()}
    if np.all(constant):
        # Both scales would run off to zero. The labels' unit is then itself minute.
        return {name: value or 1.0 for name, value in scales.items()}
    return scales


def linear_priors(
    model: Any, labels: LabelSummary, features: np.ndarray, scales: dict[str, Any]
) -> LinearPriors:
    """By default σ ~ HalfNormal(sd of y), and ρ's median lets the features explain that sd."""
    ones = np.ones_like(labels.scale)

    def standardised(name: str, value: Any, default: float) -> np.ndarray:
        return np.asarray(default * ones if positive(name, value) is None else value / labels.scale)

    intercept = getattr(model, "intercept_prior", None)
    if intercept is not None and np.shape(intercept) != (2,):
        raise ValueError(f"intercept_prior must be a pair (mean, sd), not {intercept!r}")
    mean, std = (labels.shift, None) if intercept is None else intercept
    spread = np.sqrt(features.var(axis=0).sum())
    median = 1.0 / spread if spread > 1e-10 else 1.0
    return LinearPriors(
        np.asarray(labels.standardise(mean)),
        standardised("the sd of intercept_prior", std, _INTERCEPT_STD),
        standardised("noise_prior", getattr(model, "noise_prior", None), 1.0),
        standardised("weight_scale_prior", getattr(model, "weight_scale_prior", None), median),
        **{
            name: value if value is None else np.asarray(value * ones)
            for name, value in scales.items()
        },
    )


def describe_priors(
    priors: LinearPriors, labels: LabelSummary, closed_form: bool
) -> dict[str, str]:
    """The priors in the label's units. The closed form has none on the intercept or the scales."""

    def units(value: np.ndarray) -> str:
        return show(value * labels.scale)

    mean = show(labels.shift + labels.scale * priors.intercept_mean)
    lines = {
        "intercept": f"Normal(mean {mean}, sd {units(priors.intercept_std)})",
        "noise": f"HalfNormal(scale {units(priors.noise_scale)})",
        "weight_scale": f"LogNormal(median {units(priors.weight_scale_median)}, "
        f"sd of the log {WEIGHT_SCALE_SPREAD})",
    }
    if closed_form:
        lines = dict.fromkeys(lines, "none: chosen by the evidence") | {"intercept": "flat"}
    for name in ("noise", "weight_scale"):
        if (value := getattr(priors, name)) is not None:
            lines[name] = f"fixed at {units(value)}"
    return lines | {"weights": "Normal(mean 0, sd weight_scale)"}
