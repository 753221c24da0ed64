"""The priors on `BayesianPD`'s parameters, from constructor arguments in the label's units."""

from typing import Any

import numpy as np

from bpd_models.programs.linear import LinearPriors
from bpd_prob.estimators.linear_priors import describe_priors, linear_priors, positive
from bpd_prob.labels import LabelSummary
from bpd_prob.targets import label_noise


def parameter_priors(
    model: Any, labels: LabelSummary, features: np.ndarray
) -> tuple[LinearPriors, np.ndarray | None]:
    """The priors for standardised labels, and the program's "noise_units"."""
    noise = None if model.noise is None else label_noise(model.noise, np.size(labels.scale))
    given = {"noise": noise, "weight_scale": positive("weight_scale", model.weight_scale)}
    # Constant labels would drive both scales to zero. Their unit is then itself minute.
    unset = 1.0 if np.all(labels.low == labels.high) else None
    fixed = {name: unset if v is None else v / labels.scale for name, v in given.items()}
    priors = linear_priors(model, labels, features, fixed)
    shared = model.shared_noise and np.ndim(labels.scale)
    return priors, np.mean(labels.scale) / labels.scale if shared else None


def describe_parameters(priors: LinearPriors, labels: LabelSummary) -> dict[str, str]:
    """The priors in the label's units, under the names of the program's sites."""
    names = {"intercept": "train_intercept", "weights": "train_weights"}
    lines = describe_priors(priors, labels, by_evidence=False)
    return {names.get(name, name): line for name, line in lines.items()} | {
        "intercept, weights": "the train_ ones times 1 + noise² / variance of the labels"
    }
