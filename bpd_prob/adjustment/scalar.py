"""Adjusting scalar predictions. Each result is a function of one variable, and is tabulated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.reweighted import Reweighted, density_ratio, log_train_density
from bpd_models.priors import Binned, LabelPrior

_PROBES, _KNOTS = 2048, 1024


@dataclass(frozen=True, eq=False)
class ScalarAdjustment:
    """Normal(y; pred, noise²) · target(y) / train(y), for standardised labels."""

    target: LabelPrior
    train: LabelPrior
    noise: np.ndarray
    floor: float

    @cached_property
    def _ratio(self) -> Binned:
        return density_ratio(self.target, self.train, float(self.noise), self.floor)

    def likelihood(self, pred: np.ndarray) -> Reweighted:
        """The distributions of predictions [n], with batch shape [1, n]."""
        return Reweighted(NUMPY, pred[None], self.noise.reshape(1, 1), self._ratio)

    def mode(self, pred: np.ndarray) -> np.ndarray:
        """The paper's TTA (Eq. 2.15), without comparing every prediction with every probe.

        With r = log(target / train), the mode maximises pred·y − g(y) for g = y²/2 − noise² r. It
        is the point where the convex hull of g has slope `pred`, and the hull's slopes are the
        isotonic regression of g's.
        """
        cells = self.target.to_binned()
        low, high = cells.quantile([1e-3, 1 - 1e-3])
        # A pair of probes at each edge lets the target jump there.
        nudge = 1e-4 * np.minimum(np.diff(cells.edges), high - low)
        inside = np.r_[cells.edges[:-1] + nudge, cells.edges[1:] - nudge]
        reach = (high - low) * np.geomspace(1e-3, 1e6, _PROBES)
        spread = np.r_[low - reach, np.linspace(low, high, _PROBES), high + reach]
        probes = np.union1d(spread.clip(inside.min(), inside.max()), inside)
        log_ratio = np.maximum(self.target.log_prob(probes), -1e6)
        log_ratio -= log_train_density(self.train, probes, self.noise, self.floor)
        gaps, middles = np.diff(probes), (probes[1:] + probes[:-1]) / 2
        slopes = middles - self.noise**2 * np.diff(log_ratio) / gaps
        slopes = isotonic_regression(slopes, weights=gaps).x
        ends = slopes[[0, -1]] + gaps[[0, -1]] * [-0.5, 0.5]
        return np.interp(
            pred, np.r_[ends[0], slopes, ends[1]], np.r_[probes[0], middles, probes[-1]]
        )

    def tabulated(self, point: Callable[[np.ndarray], np.ndarray], pred: np.ndarray) -> np.ndarray:
        """`point(pred)`, interpolated between knots if there are many predictions."""
        if len(pred) <= 2 * _KNOTS:
            return point(pred)
        bulk = np.clip(self.target.quantile([1e-3, 1 - 1e-3]), pred.min(), pred.max())
        # The adjustment changes quickly near the labels, and ever more slowly away from them.
        reach = np.arcsinh(
            [(pred.min() - bulk[0]) / self.noise, (pred.max() - bulk[1]) / self.noise]
        )
        outside = bulk + self.noise * np.sinh(np.linspace(0, 1, _KNOTS // 2)[:, None] * reach)
        knots = np.union1d(np.linspace(bulk[0], bulk[1], _KNOTS), outside)
        return np.interp(pred, knots, point(knots))
