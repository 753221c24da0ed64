"""The generalised Pareto law of the greatest labels, averaged over the posterior of its shape.

    P(label > u + x | label > u)  =  (1 + ξ x / σ)^(−1/ξ),        ξ ~ Normal(0.1, 0.4²),  p(σ) ∝ 1/σ

The labels end where ξ < 0, fall off exponentially at 0, and as a power above it. Every shape is
below one, so the mean is finite.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from bpd_models.priors.tally import Tally

_SHAPES = np.arange(-0.95, 0.9, 0.1)
_SHAPE_MEAN, _SHAPE_SD = 0.1, 0.4
# The scale's excess over the least that reaches the last label, in median excesses.
_SCALES = np.geomspace(1e-3, 30.0, 128)
# More labels than this would pin the law down more finely than the grid of scales.
_MOST_LABELS = 200
# Labels are grouped at these ranks, counted from the last one.
_RANKS = np.unique(np.geomspace(1, _MOST_LABELS, 24).round().astype(int))
# A label is a typo if it is less probable than this for each range of the others that it is away.
_TYPO, _FEWEST_OTHERS = 3e-6, 9


@dataclass(frozen=True, eq=False)
class ParetoTail:
    """Pairs of `shapes` and `scales` [m] with their posterior `weights`, above a `threshold`.

    `last` is the greatest label, plus half of the step between labels.

    >>> tail = ParetoTail.fit(Tally.of(np.random.default_rng(0).pareto(2.0, 5000)), step=0.0)
    >>> round(tail.shape(), 1)
    0.5
    """

    threshold: float
    last: float
    shapes: np.ndarray
    scales: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, tally: Tally, step: float) -> Self:
        """To the greatest 3√n of n labels, or the upper half. `step` is their lattice's, or 0."""
        count = min(3 * np.sqrt(tally.total), tally.total / 2, _MOST_LABELS)
        half, values = (step or tally.resolution) / 2, tally.values
        before = min(int(tally.positions(np.array(1 - count / tally.total))), len(values) - 2)
        threshold = values[0] - half if before < 0 else values[before] + step / 2
        excess, counts = values[before + 1 :][::-1] - threshold, tally.counts[before + 1 :][::-1]
        # Each group of labels is known to lie in an interval, which for one label is its step.
        starts = np.r_[0, _RANKS[len(excess) > _RANKS]]
        high = excess[starts] + half
        low = np.maximum(np.minimum.reduceat(excess, starts) - half, 0.0)
        offsets = _SCALES * np.quantile(excess, 0.5, weights=counts, method="inverted_cdf")
        scales = np.maximum(-_SHAPES, 0.0)[:, None] * high[0] + offsets
        log_prior = (
            np.log(offsets / scales) - ((_SHAPES[:, None] - _SHAPE_MEAN) / _SHAPE_SD) ** 2 / 2
        )
        shapes, scales = np.repeat(_SHAPES, len(offsets)), scales.ravel()
        near, far = (_log_survival(each, shapes, scales) for each in (low, high))
        log_masses = near + np.log(np.maximum(-np.expm1(far - near), 1e-300))
        weights = special.softmax(log_prior.ravel() + np.add.reduceat(counts, starts) @ log_masses)
        kept = weights > 1e-12
        return cls(threshold, values[-1] + step / 2, shapes[kept], scales[kept], weights[kept])

    def shape(self, sds: float = 0.0) -> float:
        """The posterior mean of ξ, plus some of its standard deviations."""
        mean = self.weights @ self.shapes
        return float(mean + sds * np.sqrt(self.weights @ (self.shapes - mean) ** 2))

    @property
    def scale(self) -> float:
        """One over the law's density at the threshold."""
        return float(1 / (self.weights @ (1 / self.scales)))

    def log_survival(self, y: np.ndarray) -> np.ndarray:
        """log P(label > y | label > threshold), for y [k]."""
        each = _log_survival(np.maximum(y - self.threshold, 0.0), self.shapes, self.scales)
        return special.logsumexp(each, axis=1, b=self.weights)

    def beyond(self, shares: np.ndarray) -> np.ndarray:
        """The labels that these `shares` of the mass beyond the `last` label exceed."""
        distances = (self.last - self.threshold) * np.geomspace(1e-4, 1e6, 81)
        logs = self.log_survival(self.last + np.r_[0.0, distances])
        return self.last + np.exp(np.interp(-np.log(shares), logs[0] - logs[1:], np.log(distances)))


def impossible_label(y: np.ndarray, weights: np.ndarray) -> int | None:
    """The position of the greatest label [n], if the tail of all the others rules it out.

    It has to lie beyond them by over twice their range. The further it lies, the likelier a typo is
    to have put it there, so the bar on its probability rises in proportion.
    """
    at = int(np.argmax(y))
    others, counts = np.delete(y, at), np.delete(weights, at)
    if len(others) < _FEWEST_OTHERS or not 0 < 2 * np.ptp(others) < y[at] - others.max():
        return None
    step = float(np.all(others % 1 == 0))
    tail = ParetoTail.fit(Tally.of(others, weights=counts), step)
    last, own = tail.log_survival(np.array([tail.last, y[at]]))
    return at if np.exp(own - last) < _TYPO * (y[at] - others.max()) / np.ptp(others) else None


def tail_shares(count: float, n_parts: int) -> np.ndarray:
    """Ever smaller shares [n_parts + 1] of the mass beyond the last of `count` labels.

    A prior's tail ends at the least. Few labels say nothing of rarer events, which would
    nevertheless be all that the prior's variance reflects.
    """
    return np.geomspace(1.0, max(0.1 / count, 1e-4), n_parts + 1)


def _log_survival(excess: np.ndarray, shapes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """[k, m]. Past the end of the labels it is very small, and finite."""
    return -np.log(np.maximum(1 + excess[:, None] * (shapes / scales), 1e-300)) / shapes
