"""Priors that only count: the labels themselves, which BMC averages over, and classes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import Array, Ops, beside, ops_of
from bpd_models.priors.atoms import Atoms
from bpd_models.priors.binned import Binned
from bpd_models.priors.checks import PlainPickle, as_probabilities, set_fields
from bpd_models.priors.cumulative import Cumulative
from bpd_models.priors.interface import LabelPrior, Seed
from bpd_models.priors.mixture import GaussianMixture
from bpd_models.priors.tally import Tally, to_numpy


@dataclass(frozen=True, eq=False, repr=False)
class Empirical(LabelPrior):
    """Point masses at `values`, [B] or [B, D], with `weights` [B] that are equal by default.

    The normaliser, moments, quantiles and samples are those of the points. For `log_prob`,
    `to_binned`, and as a target, `smooth` stands in: by default an estimate
    fitted to the points.

    >>> float(Empirical([1, 2, 6]).mean)
    3.0
    """

    values: np.ndarray
    weights: Array = None
    smooth: Binned | GaussianMixture = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        values = to_numpy(self.values)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
            raise ValueError("values must be finite labels of shape [B] or [B, D], at least one")
        weights = np.ones(len(values)) if self.weights is None else self.weights
        weights = as_probabilities(weights, "weights")
        if len(weights) != len(values):
            raise ValueError(f"there are {len(values)} values but {len(weights)} weights")
        order = np.lexsort(values.reshape(len(values), -1).T[::-1])
        order = order[weights[order] > 0]
        set_fields(self, values=values[order], weights=weights[order])
        if self.smooth is None:
            # Equal weights become exactly one each, which counts as repeats.
            counts = np.round(self.weights / self.weights.mean(), 9)
            set_fields(self, smooth=_density(Tally.of(self.values, weights=counts), None))

    @classmethod
    def fit(
        cls,
        y: Any,
        *,
        weights: Any = None,
        max_size: int = 4096,
        bounds: Any = None,
        mask: Any = None,
    ) -> "Empirical":
        """Keep labels, given as an array or as a stream of batches.

        More than `max_size` distinct ones are thinned to that many, at even steps of probability.
        """
        if max_size < 1:
            raise ValueError(f"max_size must be at least 1, not {max_size}")
        tally = Tally.of(y, mask, weights=weights)
        kept = tally.thinned(max_size)
        return cls(kept.values, kept.counts, _density(tally, bounds))

    def __repr__(self) -> str:
        labels = f"mean {self.mean:.4g}, sd {self.std:.4g}" if self.dim == 1 else f"dim {self.dim}"
        return f"Empirical({len(self.weights)} values, {labels})"

    @property
    def dim(self) -> int:
        return self.smooth.dim

    @property
    def bounds(self) -> np.ndarray | None:  # type: ignore[override]
        return self.smooth.bounds

    @property
    def atoms(self) -> Atoms | None:  # type: ignore[override]
        return self.smooth.atoms

    @cached_property
    def cumulative(self) -> Cumulative:
        # Each point is a piece of no width, and an empty piece lies between two points.
        return Cumulative(np.repeat(self.values, 2), np.outer(self.weights, [1, 0]).ravel()[:-1])

    def with_density(self) -> Binned | GaussianMixture:
        return self.smooth

    def _log_prob(self, y: Array, ops: Ops) -> Array:
        return self.smooth.log_prob(y, ops)

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        values, scale = self.values, ops.xp.ones_like(self.weights[0]) * scale
        if self.dim == 1:
            loc, scale, values = loc[..., None], scale[..., None], values[:, None]
        return log_batch_integral(ops, loc, scale, values, ops.xp.log(self.weights))

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        return np.random.default_rng(random_state).choice(self.values, n, p=self.weights)

    def standardised(self, shift: Array, scale: Array) -> "Empirical":
        smooth = self.smooth.standardised(shift, scale)
        return Empirical((self.values - shift) / scale, self.weights, smooth)

    def to_binned(self, edges: ArrayLike | None = None) -> Binned:
        return self.smooth.to_binned(edges)

    def _marginal(self, d: int) -> "Empirical":
        return Empirical(self.values[:, d], self.weights, self.smooth._marginal(d))  # type: ignore[arg-type]


def _density(tally: Tally, bounds: Any) -> Binned | GaussianMixture:
    return (Binned if tally.dim == 1 else GaussianMixture).fit(tally, bounds=bounds)


def log_batch_integral(
    ops: Ops, loc: Array, scale: Array, labels: Array, log_weights: Array
) -> Array:
    """BMC: log Σ_j w_j Normal(y_j; loc, diag(scale²)), as matrix products.

    `loc` is [..., D], `scale` broadcasts against it, `labels` is [B, D] and `log_weights` [B].
    """
    xp = ops.xp
    # Expanding the square cancels badly unless the labels are near the origin.
    centre = xp.mean(labels, axis=0)
    loc, labels = loc - centre, labels - centre
    precision = xp.ones_like(centre) / scale**2
    logits = (loc * precision) @ labels.T + (log_weights - 0.5 * precision @ (labels**2).T)
    constant = xp.sum(xp.log(precision) - math.log(2 * math.pi) - precision * loc**2, axis=-1)
    return ops.logsumexp(logits, -1) + 0.5 * constant


@dataclass(frozen=True, eq=False)
class Categorical(PlainPickle):
    """Classes 0 to K − 1 with probabilities `probs` [K]; counts are rescaled to sum to one.

    >>> Categorical([30, 10]).probs
    array([0.75, 0.25])
    """

    probs: np.ndarray

    def __post_init__(self) -> None:
        set_fields(self, probs=as_probabilities(self.probs, "probs"))

    @classmethod
    def fit(cls, y: Any, *, n_classes: int | None = None, mask: Any = None) -> "Categorical":
        """Count class indices, given as an array or as a stream of batches.

        A mass of 1/(n + 1) is shared by all classes, so that an unseen one stays possible.
        """
        tally = Tally.of(y, mask)
        classes = tally.values.astype(int)
        if tally.dim != 1 or (classes != tally.values).any() or classes[0] < 0:
            raise ValueError(
                "class labels must be indices 0, 1, 2, ..., one for each example or pixel: encode "
                "names or one-hot rows first, and mask out an ignore index"
            )
        size = classes[-1] + 1 if n_classes is None else n_classes
        if classes[-1] >= size:
            raise ValueError(f"class {classes[-1]} occurs, but n_classes is {size}")
        return cls(np.bincount(classes, tally.counts, minlength=size) + 1 / size)

    @property
    def n_classes(self) -> int:
        return self.probs.shape[0]

    def log_prob(self, y: Array, ops: Ops | None = None) -> Array:
        """The log probability of class indices `y`, in their own array library."""
        ops = ops or ops_of(y)
        with np.errstate(divide="ignore"):
            return ops.xp.log(beside(ops, self.probs, y)[y])

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        """Class indices [n]."""
        return np.random.default_rng(random_state).choice(self.n_classes, n, p=self.probs)
