"""What `target=`, `bounds=` and `label_scale=` mean: the label prior that predictions assume."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.backend import Array
from bpd_models.labels import LabelSummary, show
from bpd_models.likelihoods.reweighted import density_ratio
from bpd_models.likelihoods.shifted import with_density
from bpd_models.priors import Binned, Independent, LabelPrior, Uniform
from bpd_models.priors.histograms import with_wide_component
from bpd_models.priors.interface import as_bounds, require_within

_OPEN = np.array([-np.inf, np.inf])
# An open end of a flat prior lies this many label scales away. That is as good as infinite, and
# cells keep their precision.
_OPEN_END = 1e6
_LOG_CELLS = 48
# A prior does not say how many labels it was fitted to, which sizes the target's wide component.
_NOMINAL_COUNT = 10_000


@dataclass(frozen=True, eq=False)
class Target:
    """The label priors that a model can predict under, in the label's units.

    `train` is the training labels' prior, if the model has one. `balanced` is None where it is flat
    everywhere. `bounds` are the stated ones, [2] or [2, D]. `default_range` is the range that
    `balanced` is confined to if the user stated none, and `description` says what it is.

    >>> target = Target.of(Uniform(0, 10), bounds=(0, 4))
    >>> float(target.resolve("balanced").mean), float(target.resolve(Uniform(2, 8)).mean)
    (2.0, 3.0)
    """

    train: LabelPrior | None
    balanced: LabelPrior | None
    bounds: np.ndarray | None
    labels: LabelSummary
    default_range: np.ndarray | None
    description: dict[str, str]

    @classmethod
    def of(
        cls,
        train_prior: LabelPrior | None,
        labels: LabelSummary | None = None,
        *,
        bounds: Any = None,
        label_scale: str = "linear",
        extrapolates: Any = False,
    ) -> Self:
        """The targets of a model. Without `labels`, their units are read from `train_prior`.

        "balanced" is flat (in log y, if `label_scale` is "log") between the `bounds`, which default
        to the prior's. Where none is stated it ends with the training range, unless the model
        `extrapolates`, which is one flag or one for each label dimension.
        """
        if label_scale not in ("linear", "log"):
            raise ValueError(f"label_scale must be 'linear' or 'log', not {label_scale!r}")
        if labels is None:
            if train_prior is None:
                raise ValueError("a target needs the training labels' prior or their summary")
            labels = _summary_of(with_density(train_prior))
        bounds = label_bounds(bounds, np.size(labels.scale))
        stated = bounds
        if stated is None and train_prior is not None:
            stated = label_bounds(train_prior.bounds, train_prior.dim)
        is_open = np.asarray(extrapolates) & (label_scale == "linear")
        if stated is None and is_open.all():
            return cls(
                train_prior, None, None, labels, None, {"target": "balanced: flat everywhere"}
            )
        ends = np.where(is_open, _closed(stated, labels), _ends(stated, labels))
        default_range = np.array([labels.low, labels.high]) if stated is None else None
        balanced = _balanced(labels, None if np.isinf(ends).all() else ends, label_scale)
        description = _describe_balanced(labels, stated, label_scale)
        return cls(train_prior, balanced, bounds, labels, default_range, description)

    @property
    def flat(self) -> Uniform:
        """Flat between the bounds, with an open end so far away that no evidence reaches it."""
        return Uniform(*_closed(self.bounds, self.labels))

    def resolve(self, spec: Any) -> LabelPrior | None:
        """The prior for "train", "balanced", a prior or an estimated shift. None means flat."""
        if _is(spec, "balanced"):
            return self.balanced
        if _is(spec, "train"):
            if self.train is None:
                raise ValueError("target='train' needs a prior of the training labels")
            # The training labels respect the bounds already, and a vector mixture cannot be cut.
            prior = with_density(self.train)
            return _truncated(prior, self.bounds) if prior.dim == 1 else prior
        prior, dim = getattr(spec, "prior", spec), np.size(self.labels.scale)
        if not isinstance(prior, LabelPrior):
            raise ValueError(
                "target must be 'train', 'balanced', a continuous prior from bp.priors or the "
                f"result of bp.estimate_shift, not {spec!r}"
            )
        if prior.dim != dim:
            raise ValueError(
                f"the target prior has {prior.dim} dimensions, but the labels have {dim}"
            )
        return _truncated(with_density(prior), self.bounds)

    def standardised(self, spec: Any) -> LabelPrior | None:
        """`resolve(spec)` as a prior of the standardised labels."""
        prior = self.resolve(spec)
        return None if prior is None else prior.standardised(self.labels.shift, self.labels.scale)

    def ratio(self, spec: Any, noise: float) -> Binned | None:
        """target / train on standardised labels, or None where that is one everywhere.

        It reweights a normal predictive, with a standardised sd of about `noise`, that already
        describes the labels under the training prior.
        """
        units = self.labels.shift, self.labels.scale
        if _is(spec, "train") and self.bounds is None:
            return None
        if self.train is None or self.train.dim > 1:
            raise ValueError(
                "this model takes target= and bounds= only for scalar labels: use BagRegressor"
            )
        if _is(spec, "train"):
            return self.flat.standardised(*units).to_binned()
        wanted = self.resolve(spec) or self.flat
        return density_ratio(wanted.standardised(*units), self.train.standardised(*units), noise)

    def default_bounds(self, spec: Any) -> tuple[Array, Array] | None:
        """The range that `spec` confines predictions to, if the user did not state it."""
        if self.default_range is None or not _is(spec, "balanced"):
            return None
        return self.default_range[0], self.default_range[1]

    def describe(self, spec: Any) -> dict[str, str]:
        """Lines for a summary: the target in use, and a hint if the labels have a heavy tail."""
        if _is(spec, "train"):
            return {"target": "train: labels are distributed as in the training data"}
        if _is(spec, "balanced"):
            return dict(self.description)
        return {"target": repr(getattr(spec, "prior", spec))}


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


def _is(spec: Any, name: str) -> bool:
    return isinstance(spec, str) and spec == name


def _ends(bounds: np.ndarray | None, labels: LabelSummary) -> np.ndarray:
    """The bounds [2] or [2, D], infinite where none is stated."""
    return np.multiply.outer(_OPEN, labels.scale) if bounds is None else bounds


def _closed(bounds: np.ndarray | None, labels: LabelSummary) -> np.ndarray:
    """The bounds, with every open end replaced by a finite one that is out of reach."""
    ends = _ends(bounds, labels)
    far = labels.shift + np.multiply.outer([-_OPEN_END, _OPEN_END], labels.scale)
    return np.where(np.isinf(ends), far, ends)


def _summary_of(prior: LabelPrior) -> LabelSummary:
    """The range of the labels that the prior was fitted to, or else where nearly all of it is."""
    if (ends := getattr(prior, "extent", None)) is None:
        if prior.dim == 1:
            ends = prior.quantile([1e-3, 1 - 1e-3])
        else:
            ends = prior.mean + np.outer([-3.1, 3.1], prior.std)
            ends = ends if prior.bounds is None else np.clip(ends, *prior.bounds)
    low, high = ends
    return LabelSummary((low + high) / 2, (high - low) / 4, low, high, np.empty(0), _NOMINAL_COUNT)


def _describe_balanced(
    labels: LabelSummary, bounds: np.ndarray | None, label_scale: str
) -> dict[str, str]:
    extent = "the training range"
    if bounds is not None:
        extent = f"the bounds ({show(bounds[0])}, {show(bounds[1])})"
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
