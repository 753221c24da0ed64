"""What `target=`, `bounds=` and `label_scale=` mean: the label prior that predictions assume."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bpd_models.backend import Array
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.reweighted import FLOOR, density_ratio
from bpd_models.priors import Binned, GaussianMixture, Independent, LabelPrior, Uniform
from bpd_models.priors.checks import as_bounds, require_within
from bpd_models.priors.support import NATURAL_LIMITS
from bpd_models.target_priors import (
    OPEN,
    balanced_prior,
    cut_to_bounds,
    finite_ends,
    narrowed_ends,
    with_atoms_of,
)

# A prior that was written down, and not fitted, is trusted like one fitted to this many labels.
_NOMINAL_COUNT = 10_000


@dataclass(frozen=True, eq=False)
class Target:
    """The label priors that a model can predict under, in the label's units.

    `train` is the training labels' prior, if the model has one, and `marginals` that of each
    coordinate of a vector. `balanced` is None where it is flat everywhere. `bounds` are the stated
    ones, [2] or [2, D], and `unbounded` says that both were stated to be infinite. `default_range`
    is where `balanced` ends only because the labels do, and `description` says what it is.
    `predicted` holds cell edges, and how many training labels the model expects in each cell, for
    `estimate_shift` on a model without its training data.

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
    marginals: Independent | None = None
    unbounded: bool = False
    label_scale: str = "linear"
    extrapolates: Any = False
    predicted: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(
        cls,
        train_prior: LabelPrior | None,
        labels: LabelSummary | None = None,
        *,
        bounds: Any = None,
        label_scale: str = "linear",
        extrapolates: Any = False,
        marginals: Independent | None = None,
    ) -> Self:
        """The targets of a model. Without `labels`, their units are read from `train_prior`.

        "balanced" is flat (in log y, if `label_scale` is "log") between two finite `bounds`, which
        default to the prior's. Otherwise it is min(c, training prior): flat wherever there are
        labels to learn from. For a model that `extrapolates` (one flag, or one for each label
        dimension) it stays flat where the labels thin out, and ends only where they pile up;
        `bounds=(-inf, inf)` then makes it flat everywhere.

        `marginals` give vector labels the atoms and limits that a joint `train_prior` lacks.
        """
        if label_scale not in ("linear", "log"):
            raise ValueError(f"label_scale must be 'linear' or 'log', not {label_scale!r}")
        if labels is None:
            if train_prior is None:
                raise ValueError("a target needs the training labels' prior or their summary")
            labels = _summary_of(train_prior.with_density())
        dim, ends = np.size(labels.scale), label_bounds(bounds, np.size(labels.scale))
        unbounded = _is_unbounded(bounds)
        options = marginals, unbounded, label_scale, np.asarray(extrapolates)
        target = cls(train_prior, None, ends, labels, None, {}, *options)
        if ends is None and not unbounded and train_prior is not None:
            ends = label_bounds(train_prior.bounds, dim)
        ends = _each_dimension(ends, dim)
        is_open = np.broadcast_to(extrapolates, dim) & (label_scale == "linear")
        parts = []
        for d, train in enumerate(target._scalar_priors):
            if is_open[d] and unbounded:
                train = None
            parts.append(balanced_prior(train, labels.column(d), ends[d], label_scale, is_open[d]))
        priors, ranges, words = zip(*parts, strict=True)
        default_range = np.transpose(ranges).reshape(2, *np.shape(labels.scale))
        balanced = priors[0] if dim == 1 else Independent(priors)
        description = {"target": "balanced: " + "; ".join(dict.fromkeys(words))}
        return replace(
            target,
            balanced=None if set(words) == {"flat everywhere"} else balanced,
            default_range=None if np.isinf(default_range).all() else default_range,
            description=description,
        )

    def restated(self, bounds: Any, label_scale: str) -> Self:
        """The targets of the same model under other arguments, or this object under its own."""
        dim = np.size(self.labels.scale)
        new, own = (_each_dimension(ends, dim) for ends in (label_bounds(bounds, dim), self.bounds))
        same = _is_unbounded(bounds) == self.unbounded and label_scale == self.label_scale
        if same and np.array_equal(new, own):
            return self
        kept = {"extrapolates": self.extrapolates, "marginals": self.marginals}
        target = self.of(self.train, self.labels, bounds=bounds, label_scale=label_scale, **kept)
        return replace(target, predicted=self.predicted)

    def proper(self, spec: Any) -> LabelPrior:
        """`resolve(spec)`, or `flat()` in place of None."""
        return self.resolve(spec) or self.flat()

    def flat(self) -> Uniform:
        """Flat within the bounds, with open ends further than any evidence reaches."""
        ends = np.multiply.outer(OPEN, self.labels.scale) if self.bounds is None else self.bounds
        return Uniform(*finite_ends(ends, self.labels))

    def resolve(self, spec: Any) -> LabelPrior | None:
        """The prior for "train", "balanced", a prior or an estimated shift. None means flat.

        A prior is cut to the bounds, and one without atoms gets those of the training labels.
        """
        if _is(spec, "balanced"):
            return self.balanced
        prior, dim = getattr(spec, "prior", spec), np.size(self.labels.scale)
        if _is(spec, "train") and (prior := self.train) is None:
            raise ValueError("target='train' needs a prior of the training labels")
        if not isinstance(prior, LabelPrior):
            raise ValueError(
                "target must be 'train', 'balanced', a continuous prior from bp.priors or the "
                f"result of bp.estimate_shift, not {spec!r}"
            )
        if prior.dim != dim:
            raise ValueError(
                f"the target prior has {prior.dim} dimensions, but the labels have {dim}"
            )
        is_train, prior = prior is self.train, prior.with_density()
        if dim > 1 and isinstance(prior, GaussianMixture):
            # The training labels respect the bounds already.
            if self.bounds is None or is_train:
                return prior
            raise ValueError(
                "a mixture on vector labels cannot be cut to bounds: leave bounds= out, or use a "
                "Uniform or Independent target"
            )
        columns = prior.marginals, _each_dimension(self.bounds, dim), self._scalar_priors
        parts = tuple(
            with_atoms_of(train, cut_to_bounds(part, ends, not self.unbounded))
            for part, ends, train in zip(*columns, strict=True)
        )
        return parts[0] if dim == 1 else Independent(parts)

    def standardised(self, spec: Any) -> LabelPrior | None:
        """`resolve(spec)` as a prior of the standardised labels."""
        prior = self.resolve(spec)
        return None if prior is None else prior.standardised(self.labels.shift, self.labels.scale)

    def ratio(self, spec: Any, noise: Any, floor: float = FLOOR) -> Binned | Independent | None:
        """target / train on standardised labels, or None where that is one everywhere.

        It reweights a normal predictive, with a standardised sd of about `noise`, that already
        describes the labels under the training prior. Such a predictive knows nothing of atoms, or
        that amounts end at zero, so for those labels even "train" has a ratio.
        """
        as_trained, dim = self.is_train(spec), np.size(self.labels.scale)
        trains: list[Any] = [
            None if self.unbounded and as_trained else p for p in self._scalar_priors
        ]
        if as_trained and self.bounds is None and not any(map(_is_restricted, trains)):
            return None
        if (None in trains and not as_trained) or (dim > 1 and not as_trained):
            raise ValueError("this model takes target= only for scalar labels: use BagRegressor")
        ratios, noises = [], np.broadcast_to(noise, dim)
        for d, ends in enumerate(_each_dimension(self.bounds, dim)):
            labels, train = self.labels.column(d), trains[d]
            units = labels.shift, labels.scale
            if as_trained and not _is_restricted(train):
                ratios.append(Uniform(*finite_ends(ends, labels)).standardised(*units).to_binned())
                continue
            wanted, floored = cut_to_bounds(train, ends, True), None
            if not as_trained:
                wanted = self.proper(spec)
            elif not wanted.atoms or wanted.atoms.rest or np.isinf(wanted.limits).any():
                floored = labels.standardise(finite_ends(narrowed_ends(ends, train), labels))
            priors = wanted.standardised(*units), train.standardised(*units)
            ratios.append(density_ratio(*priors, noises[d], floor, floored))
        return ratios[0] if dim == 1 else Independent(tuple(ratios))

    def open_ends(self, spec: Any) -> np.ndarray | None:
        """The standardised ends [D, 2] to which a learner's extrapolation is followed.

        They are the bounds and the hard edges. None stands for a target that the user has stated,
        by a prior or by both bounds, and that no learner overrules.
        """
        ends = _each_dimension(self.bounds, np.size(self.labels.scale))
        if not (self.is_train(spec) or (_is(spec, "balanced") and np.isinf(ends).any())):
            return None
        found = []
        for d, train in enumerate(self._scalar_priors):
            assert train is not None
            labels = self.labels.column(d)
            own = ends[d] if train.bounds is None else np.clip(ends[d], *train.bounds)
            found.append(labels.standardise(finite_ends(np.clip(hard_edges(train), *own), labels)))
        return np.array(found)

    def is_train(self, spec: Any) -> bool:
        """Whether `spec` names the training prior, by its word or by being it."""
        return _is(spec, "train") or (spec is not None and spec is self.train)

    def default_bounds(self, spec: Any) -> tuple[Array, Array] | None:
        """Where `spec` holds predictions back though the user did not ask, and elsewhere ±inf."""
        if self.default_range is None or not _is(spec, "balanced"):
            return None
        return self.default_range[0], self.default_range[1]

    def describe(self, spec: Any) -> dict[str, str]:
        """Lines for a summary: the target in use."""
        if _is(spec, "train"):
            return {"target": "train: labels are distributed as in the training data"}
        if _is(spec, "balanced"):
            return dict(self.description)
        return {"target": target_name(spec)}

    @property
    def _scalar_priors(self) -> tuple[LabelPrior | None, ...]:
        """The training prior of each label dimension, or None."""
        known = self.marginals or self.train
        return (
            (None,) * np.size(self.labels.scale)
            if known is None
            else known.with_density().marginals
        )


def target_name(spec: Any) -> str:
    """The word for a `target=` argument, or a description of its prior."""
    return spec if isinstance(spec, str) else repr(getattr(spec, "prior", spec))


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


def hard_edges(prior: LabelPrior) -> np.ndarray:
    """The limits [2] that no trend passes: a cap, the last of some steps, zero, one or a hundred.

    Other limits only say that the labels stopped abruptly, as they do at the end of a trend.
    """
    if prior.limits is None or prior.extent is None:
        return OPEN
    is_hard = np.isin(prior.limits, NATURAL_LIMITS) | prior.is_atom(prior.extent) & (
        prior.limits == prior.extent
    )
    return np.where(is_hard, prior.limits, OPEN)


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


def _is_unbounded(bounds: Any) -> bool:
    """Whether every end is stated to be infinite, which None is not."""
    return bounds is not None and all(np.isinf(np.array(end, dtype=float)).all() for end in bounds)


def _each_dimension(bounds: np.ndarray | None, dim: int) -> np.ndarray:
    """The bounds as [D, 2], infinite where none is stated."""
    return np.tile(OPEN, (dim, 1)) if bounds is None else bounds.reshape(2, dim).T


def _is_restricted(train: LabelPrior | None) -> bool:
    """Whether the labels have atoms, or stop where amounts and shares do."""
    if train is None or train.limits is None:
        return False
    return bool(train.atoms or np.isin(train.limits, NATURAL_LIMITS).any())


def _summary_of(prior: LabelPrior) -> LabelSummary:
    """Units, and the range of the labels that the prior was fitted to or of nearly all its mass."""
    rows = []
    for part in prior.marginals:
        low, first, middle, last, high = part.quantile([1e-3, 0.05, 0.5, 0.95, 1 - 1e-3])
        ends = (low, high) if part.extent is None else part.extent
        rows.append((middle, (last - first) / 3.3 or part.std or np.ptp(ends), *ends))
    count = prior.count or _NOMINAL_COUNT
    shift, scale, low, high = rows[0] if prior.dim == 1 else np.transpose(rows)
    return LabelSummary(shift, scale, low, high, int(count))
