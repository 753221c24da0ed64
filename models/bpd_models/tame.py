"""A scale on which a label with a heavy tail is tame."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bpd_models.priors import LabelPrior
from bpd_models.priors.tails import ParetoTail
from bpd_models.priors.tally import Tally

# With these the evidence changes little enough across a tail to keep its far quantiles calibrated.
_GAIN, _SHAPE_SDS = 4.0, 1.5
# No label is e¹⁵ scales out, and squares must stay finite.
_FURTHEST = 15.0


@dataclass(frozen=True, eq=False)
class TameScale:
    """The identity between two `thresholds`, and log(1 + a x) / a at a distance x beyond each.

    The `rates` a are a multiple of ξ / σ in each side's Pareto law, for the heaviest plausible ξ,
    so a power law becomes an exponential one. A side with a limit or a light tail is left alone.

    >>> tame = TameScale(np.array([0.0, 1.0]), np.array([0.0, 1.0]))
    >>> tame(np.array([-50.0, 0.5, np.e**2])).round(6)
    array([-50. ,   0.5,   3. ])
    """

    thresholds: np.ndarray = field(default_factory=lambda: np.zeros(2))
    rates: np.ndarray = field(default_factory=lambda: np.zeros(2))

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray, prior: LabelPrior) -> Self:
        """To labels [n] whose `prior` says on which sides they have a tail."""
        tally, thresholds, rates = Tally.of(y, weights=weights), np.zeros(2), np.zeros(2)
        assert prior.limits is not None
        for side in np.flatnonzero(np.isinf(prior.limits)):
            step = prior.atoms.spacing if prior.atoms else 0.0
            tail = ParetoTail.fit(tally if side else tally.mirrored(), step)
            thresholds[side] = (2 * side - 1) * tail.threshold
            rates[side] = _GAIN * max(tail.shape(_SHAPE_SDS), 0.0) / tail.scale
        return cls(thresholds, rates)

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return self._beyond(y, np.log1p)

    def inverse(self, g: np.ndarray) -> np.ndarray:
        return self._beyond(g, lambda x: np.expm1(np.minimum(x, _FURTHEST)))

    def slope(self, g: np.ndarray) -> np.ndarray:
        """The derivative of `inverse`."""
        excess = self.rates * np.maximum((g[..., None] - self.thresholds) * [-1, 1], 0.0)
        return np.exp(np.minimum(excess.sum(axis=-1), _FURTHEST))

    def _beyond(self, y: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        for sign, threshold, rate in zip((-1, 1), self.thresholds, self.rates, strict=True):
            if rate:
                excess = np.maximum(sign * (y - threshold), 0.0)
                y = np.where(excess > 0, threshold + sign * function(rate * excess) / rate, y)
        return y
