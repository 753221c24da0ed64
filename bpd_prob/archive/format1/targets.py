"""What "balanced" meant in format 1, as a stored `Target`.

It was flat, in y or in log y, between the bounds. Where none was stated it ended with the training
range, beyond which 1/(n + 1) of the mass went to a wide Laplace distribution. `BayesianPD` stayed
flat there instead, if its features had a signal.
"""

from typing import Any

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.labels import show
from bpd_models.likelihoods.families import LAPLACE
from bpd_models.priors import Binned, Independent, Uniform
from bpd_models.targets import label_bounds
from bpd_prob.archive.records import build

# In standard deviations of the labels, this is as good as infinite.
_OPEN_END = 1e6
_LOG_CELLS = 48
# The outer cells' edges, as distances from the flat part in multiples of its width.
_TAIL_EDGES = np.array([1 / 64, 1 / 16, 0.25, 0.5, 1, 2, 4, 16, 1e3, 1e12])


def stored_target(
    train: Any, labels: Any, bounds: Any, label_scale: str, extrapolates: Any = False
) -> Any:
    """The target of a model with this training prior, label summary and arguments."""
    given, bounds = bounds, label_bounds(bounds, np.size(labels.scale))
    is_open = np.asarray(extrapolates) & (label_scale == "linear")
    balanced, default_range, description = None, None, "balanced: flat everywhere"
    if bounds is not None or not is_open.all():
        stated = np.multiply.outer([-np.inf, np.inf], labels.scale) if bounds is None else bounds
        distant = labels.shift + np.multiply.outer([-_OPEN_END, _OPEN_END], labels.scale)
        ends = np.where(is_open & np.isinf(stated), distant, stated).reshape(2, -1).T
        parts = tuple(_flat(labels.column(d), each, label_scale) for d, each in enumerate(ends))
        balanced = parts[0] if len(parts) == 1 else Independent(parts)
        extent = f"the bounds ({show(stated[0])}, {show(stated[1])})"
        if bounds is None:
            default_range, extent = np.array([labels.low, labels.high]), "the training range"
        description = f"balanced: flat{' in log y' * (label_scale == 'log')} over {extent}"
    fields = {
        "train": train,
        "balanced": balanced,
        "bounds": bounds,
        "labels": labels,
        "default_range": default_range,
        "description": {"target": description},
        "marginals": None,
        "unbounded": bounds is None and given is not None and all(e is not None for e in given),
        "label_scale": label_scale,
        "extrapolates": np.asarray(extrapolates),
        "predicted": None,
    }
    return build("target/1", fields)


def _flat(labels: Any, bounds: np.ndarray, label_scale: str) -> Any:
    """The prior of one label, whose `bounds` are infinite where none was stated."""
    low, high = labels.low, labels.high
    margin = (high - low) / (2 * labels.count) or labels.scale
    lowest = max(low - margin, low / 2) if low > 0 else low - margin
    ends = np.where(np.isfinite(bounds), bounds, [lowest, high + margin])
    if label_scale == "log" and low > 0:
        edges = np.geomspace(ends[0] if ends[0] > 0 else lowest, ends[1], _LOG_CELLS + 1)
    elif np.isfinite(bounds).all():
        return Uniform(*ends)
    else:
        edges = ends
    span, centre = edges[-1] - edges[0], (edges[0] + edges[-1]) / 2
    tails = span * _TAIL_EDGES
    extended = np.unique(np.clip(np.r_[edges[0] - tails, edges, edges[-1] + tails], *bounds))
    log_mass = special.log_softmax(LAPLACE.log_masses(NUMPY, (extended - centre) / (span / 3)))
    inner = np.searchsorted(extended, edges[:-1])
    log_mass[inner] = np.logaddexp(log_mass[inner], np.log(labels.count / len(inner)))
    log_density = log_mass - np.log(np.diff(extended))
    return Binned(extended, log_density, None if np.isinf(bounds).all() else bounds)
