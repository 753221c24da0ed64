"""Additive embeddings: each feature's own distribution in a bag, on a grid of quantiles."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

# Knots over all features, and at most for one; likewise for the smooth functions built on them.
_KNOTS, _MOST_KNOTS = 2048, 33
_FUNCTIONS, _MOST_FUNCTIONS = 384, 12
_REACH = 3.6


@dataclass(frozen=True, eq=False)
class Marginal:
    """One feature's `knots` [K], their normal `scores` [K], and smooth `functions` [K, r] on them.

    A sample splits its weight between the two nearest knots, so a bag's histogram gives the
    mean of any function that is linear between knots. The functions' products sum to a kernel
    that favours straight lines and parabolas, in the feature and in its normal score.
    """

    knots: np.ndarray
    scores: np.ndarray
    functions: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, n_features: int) -> Self:
        """From a subsample [n] of one among `n_features` features."""
        ordered = np.sort(x)
        n_knots = int(np.clip(_KNOTS // n_features, 2, _MOST_KNOTS))
        knots = np.unique(ordered)
        if len(knots) > n_knots:
            levels = special.ndtr(np.linspace(-_REACH, _REACH, n_knots))
            knots = np.unique(ordered[(levels * len(x)).astype(int)])
        if len(knots) == 1:
            knots = np.append(knots, knots + 1.0)
        ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")
        scores = special.ndtri((ranks + 1) / (2 * len(x) + 2))
        mass = np.diff(special.ndtr((scores[1:] + scores[:-1]) / 2), prepend=0.0, append=1.0)
        count = min(max(_FUNCTIONS // n_features, 1), _MOST_FUNCTIONS, len(knots) - 1)
        return cls(knots, scores, _smooth_functions(knots, scores, mass, count))

    def locate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The knot below each value, and the share of the way to the next."""
        position = np.interp(x, self.knots, np.arange(len(self.knots), dtype=float))
        below = np.minimum(position.astype(np.intp), len(self.knots) - 2)
        return below, position - below

    def normal_scores(self, below: np.ndarray, share: np.ndarray) -> np.ndarray:
        return self.scores[below] + share * np.diff(self.scores)[below]

    def histograms(
        self, below: np.ndarray, share: np.ndarray, bag: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        """Weight on each knot [bags, K], for rows sorted by their `bag`."""
        size = (bag[-1] + 1) * len(self.knots)
        cell = bag * len(self.knots) + below
        upper = np.bincount(cell, share if weights is None else share * weights, size)
        total = np.bincount(cell, weights, size) - upper
        total[1:] += upper[:-1]
        return total.reshape(-1, len(self.knots))

    def quantiles(self, histograms: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
        """[bags, levels], each a mean over the tenth of the bag around that level."""
        cumulative = np.cumsum(histograms, axis=1)
        windows = (np.clip((cumulative - level) / 0.1 + 0.5, 0.0, 1.0) for level in levels)
        steps = -np.diff(self.knots, append=0.0)
        return np.column_stack([window @ steps for window in windows])


def _smooth_functions(
    knots: np.ndarray, scores: np.ndarray, mass: np.ndarray, count: int
) -> np.ndarray:
    trends = np.column_stack([knots, scores, knots**2, scores**2])
    trends = trends - mass @ trends
    trends = trends / (np.sqrt(mass @ trends**2) + 1e-6) * [1.0, 0.7, 0.3, 0.3]
    gaps = (scores[:, None] - scores) ** 2
    kernel = trends @ trends.T + 0.3 * np.exp(-gaps / 4.5) + 0.05 * np.exp(-gaps / 0.5)
    centring = np.eye(len(knots)) - mass
    kernel, root = centring @ kernel @ centring.T, np.sqrt(mass)
    values, vectors = np.linalg.eigh(root[:, None] * kernel * root)
    values, vectors = values[-count:], vectors[:, -count:]
    return kernel @ (root[:, None] * vectors) / np.sqrt(np.maximum(values, 1e-12))
