"""The Gaussian models' labels and priors, from examples and arguments in the label's units."""

from typing import Any

import numpy as np

from bpd_models.initial_fit import WeightedLabels
from bpd_models.label_errors import true_labels
from bpd_models.labels import LabelSummary, show
from bpd_models.priors.checks import positive
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD, LinearPriors
from bpd_models.targets import label_bounds
from bpd_prob.data.repeats import effective_count
from bpd_prob.estimators.examples import Examples

# In standard deviations of the labels. The features are centred, so this is wide.
_INTERCEPT_STD = 5.0
# n examples cannot rule out effects that explain this many n-ths of the labels' variance.
_UNDETECTABLE = 4.0


def weighted_labels(examples: Examples, labels: LabelSummary) -> WeightedLabels:
    """The labels that a program is fitted to, standardised."""
    weights, groups = examples.weights, examples.groups
    if len(weights) > 2 and (count := effective_count(weights)) < 2:
        raise ValueError(
            f"sample_weight puts nearly all the weight on one {examples.noun}, which leaves the "
            f"worth of {count:.2f} of them and no way to tell the noise: cap the largest weights"
        )
    # Nothing is left to fit if the only group is held out.
    groups = None if groups is None or len(np.unique(groups)) < 2 else groups
    errors = None if examples.label_std is None else examples.label_std / labels.scale
    return WeightedLabels(labels.standardise(examples.y), weights, groups, errors)


def prior_labels(examples: Examples, bounds: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """The labels that the training prior describes, and the options of that prior's `fit`."""
    y, errors = examples.y, examples.label_std
    exact = slice(None) if errors is None else ~errors.reshape(len(y), -1).any(axis=1)
    ends = label_bounds(bounds, y[0].size, y[exact])
    y, weights = true_labels(y, errors, examples.weights, ends)
    return y, {"weights": weights, "bounds": ends}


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
    model: Any, labels: LabelSummary, features: np.ndarray, count: float, scales: dict[str, Any]
) -> LinearPriors:
    """By default σ ~ HalfNormal(sd of y), and ρ's median lets the features explain that sd.

    `count` is the examples' total weight. A prior that the user gives ρ is taken as it is.
    """
    ones = np.ones_like(labels.scale)

    def standardised(name: str, value: Any, default: float) -> np.ndarray:
        return np.asarray(default * ones if positive(name, value) is None else value / labels.scale)

    intercept = getattr(model, "intercept_prior", None)
    if intercept is not None and np.shape(intercept) != (2,):
        raise ValueError(f"intercept_prior must be a pair (mean, sd), not {intercept!r}")
    mean, std = (labels.shift, None) if intercept is None else intercept
    spread = np.sqrt(features.var(axis=0).sum())
    median = 1.0 / spread if spread > 1e-10 else 1.0
    stated = getattr(model, "weight_scale_prior", None)
    is_default = stated is None and scales["weight_scale"] is None
    least = np.asarray(median * np.sqrt(_UNDETECTABLE / count) * ones) if is_default else None
    return LinearPriors(
        np.asarray(labels.standardise(mean)),
        standardised("the sd of intercept_prior", std, _INTERCEPT_STD),
        standardised("noise_prior", getattr(model, "noise_prior", None), 1.0),
        standardised("weight_scale_prior", stated, median),
        least_weight_scale=least,
        **{
            name: value if value is None else np.asarray(value * ones)
            for name, value in scales.items()
        },
    )


def describe_priors(priors: LinearPriors, labels: LabelSummary) -> dict[str, str]:
    """The priors in the label's units."""

    def units(value: np.ndarray) -> str:
        return show(value * labels.scale)

    mean = show(labels.shift + labels.scale * priors.intercept_mean)
    lines = {
        "intercept": f"Normal(mean {mean}, sd {units(priors.intercept_std)})",
        "noise": f"HalfNormal(scale {units(priors.noise_scale)})",
        "weight_scale": f"LogNormal(median {units(priors.weight_scale_median)}, "
        f"sd of the log {WEIGHT_SCALE_SPREAD})",
    }
    for name in ("noise", "weight_scale"):
        if (value := getattr(priors, name)) is not None:
            lines[name] = f"fixed at {units(value)}"
    least = priors.least_weight_scale
    std = "weight_scale" if least is None else f"√(weight_scale² + {units(least)}²)"
    return lines | {"weights": f"Normal(mean 0, sd {std})"}


def describe_groups(given: WeightedLabels, discounted: WeightedLabels) -> dict[str, str]:
    """A line on what the examples are worth, if they come in groups."""
    if given.groups is None:
        return {}
    worth = f"worth {discounted.weights.sum():,.0f} independent examples"
    return {"groups": f"{len(np.unique(given.groups)):,}, {worth}"}
