"""What `target=`, `bounds=` and `label_scale=` mean: the label prior that predictions assume."""

from typing import Any

import numpy as np

from bpd_models.likelihoods.shifted import with_density
from bpd_models.priors import Binned, Independent, LabelPrior, Uniform
from bpd_models.priors.histograms import with_wide_component
from bpd_models.priors.interface import as_bounds, require_within
from bpd_prob.labels import LabelSummary

_OPEN = np.array([-np.inf, np.inf])
_LOG_CELLS = 48


def resolve_target(
    target: Any,
    train_prior: LabelPrior,
    labels: LabelSummary,
    bounds: Any = None,
    label_scale: str = "linear",
) -> LabelPrior:
    """The prior, in the label's units, for "train", "balanced", a prior or an estimated shift.

    "balanced" is flat (in log y, if `label_scale` is "log") between the `bounds`, and where none
    is stated up to the end of the training range, beyond which a wide component takes over.
    """
    bounds = label_bounds(bounds, train_prior.dim)
    if label_scale not in ("linear", "log"):
        raise ValueError(f"label_scale must be 'linear' or 'log', not {label_scale!r}")
    if isinstance(target, str) and target == "balanced":
        return _balanced(labels, bounds, label_scale)
    if isinstance(target, str) and target == "train":
        # The training labels respect the bounds already, and a vector mixture cannot be cut.
        prior = with_density(train_prior)
        return _truncated(prior, bounds) if prior.dim == 1 else prior
    prior = getattr(target, "prior", target)
    if not isinstance(prior, LabelPrior):
        raise ValueError(
            "target must be 'train', 'balanced', a continuous prior from bp.priors or the result "
            f"of bp.estimate_shift, not {target!r}"
        )
    if prior.dim != train_prior.dim:
        raise ValueError(
            f"the target prior has {prior.dim} dimensions, but the labels have {train_prior.dim}"
        )
    return _truncated(with_density(prior), bounds)


def label_bounds(bounds: Any, dim: int, y: np.ndarray | None = None) -> np.ndarray | None:
    """A `bounds=` argument as an array [2], or [2, dim] for vectors. Labels `y` must obey it."""
    ends = as_bounds(bounds)
    if ends is None or np.isinf(ends).all():
        return None
    if ends.size not in (2, 2 * dim):
        raise ValueError(f"bounds have {ends.size // 2} dimensions, but the labels have {dim}")
    ends = ends.reshape(2) if dim == 1 else np.broadcast_to(ends.reshape(2, -1), (2, dim))
    if y is not None:
        require_within(y, ends)
    return ends


def label_noise(noise: Any, dim: int) -> np.ndarray:
    """A `noise=` argument as a scalar array, or [dim] for vectors."""
    values = np.asarray(noise)
    valid = values.dtype.kind in "fiu" and values.shape in ((), (1,), (dim,))
    if not (valid and np.all((values > 0) & np.isfinite(values))):
        raise ValueError(
            "noise is a positive standard deviation in the label's units, one number or one for "
            f"each of the {dim} label dimensions, not {noise!r}"
        )
    return values.reshape(()).astype(float) if dim == 1 else values * np.ones(dim)


def describe_target(
    target: Any, labels: LabelSummary, bounds: Any = None, label_scale: str = "linear"
) -> dict[str, str]:
    """Lines for a summary: the target in use, and a hint if the labels have a heavy tail."""
    if not isinstance(target, str):
        return {"target": repr(getattr(target, "prior", target))}
    if target == "train":
        return {"target": "train: labels are distributed as in the training data"}
    extent = "the training range" if bounds is None else f"the bounds {bounds}"
    scale = " in log y" if label_scale == "log" else ""
    lines = {"target": f"balanced: flat{scale} over {extent}"}
    # Half of a flat target then lies more than 4 sd above the mean, where few labels are.
    heavy = (labels.low > 0) & (labels.high - labels.shift > 8 * labels.scale)
    if label_scale == "linear" and np.any(heavy):
        lines["heavy tail"] = "few labels reach most of this range: consider label_scale='log'"
    return lines


def _balanced(labels: LabelSummary, bounds: np.ndarray | None, label_scale: str) -> LabelPrior:
    if np.ndim(labels.low) == 0:
        return _flat(labels.low, labels.high, labels.scale, labels.count, bounds, label_scale)
    ends = [None] * len(labels.low) if bounds is None else bounds.T
    columns = zip(labels.low, labels.high, labels.scale, ends, strict=True)
    return Independent(
        tuple(_flat(a, b, s, labels.count, e, label_scale) for a, b, s, e in columns)
    )


def _flat(
    low: float, high: float, scale: float, count: int, bounds: np.ndarray | None, label_scale: str
) -> LabelPrior:
    stated = _OPEN if bounds is None else bounds
    # The range is widened by half a gap, so that its end labels lie inside it.
    margin = (high - low) / (2 * count) or scale
    lowest = max(low - margin, low / 2) if low > 0 else low - margin
    ends = np.where(np.isfinite(stated), stated, [lowest, high + margin])
    if label_scale == "log" and ends[0] <= 0:
        if low <= 0:
            raise ValueError(
                f"label_scale='log' needs positive labels, but the least is {low:g}: add a "
                "constant to the labels, or use label_scale='linear'"
            )
        ends[0] = lowest
    if not ends[0] < ends[1]:
        raise ValueError(f"bounds={tuple(stated.tolist())} exclude every training label")
    if label_scale == "linear" and np.isfinite(stated).all():
        return Uniform(*ends)
    edges = np.geomspace(ends[0], ends[1], _LOG_CELLS + 1) if label_scale == "log" else ends
    mass = np.ones(len(edges) - 1)
    return Binned(*with_wide_component(edges, mass, count, tuple(ends), bounds), bounds)


def _truncated(prior: LabelPrior, bounds: np.ndarray | None) -> LabelPrior:
    own = prior.bounds
    if bounds is None or (
        own is not None and np.all((own[0] >= bounds[0]) & (own[1] <= bounds[1]))
    ):
        return prior
    if isinstance(prior, Uniform) and prior.dim > 1:
        prior = Independent(tuple(map(Uniform, prior.low, prior.high)))
    if isinstance(prior, Independent):
        return Independent(tuple(map(_truncated, prior.marginals, bounds.T)))
    if prior.dim > 1:
        raise ValueError(
            "a mixture on vector labels cannot be cut to bounds: leave bounds= out, or use a "
            "Uniform or Independent target"
        )
    edges = np.unique(np.clip(prior.to_binned().edges, *bounds))
    if len(edges) < 2:
        raise ValueError(f"the target prior has no mass inside bounds={tuple(bounds.tolist())}")
    if np.isfinite(bounds).all() and len(edges) < 32:
        edges = np.interp(np.arange(4 * len(edges) - 3) / 4, np.arange(len(edges)), edges)
    cells = prior.to_binned(edges)
    return Binned(cells.edges, cells.log_density, bounds)
