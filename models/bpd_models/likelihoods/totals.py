"""Totals of many outcomes whose common rate is uncertain: beta-binomial and negative binomial.

Both describe a label that is `unit` times a count divided by its `trials`, standardised by `shift`
and `scale`. `log_prob` is the count's probability divided by the step between possible labels. For
a label that is itself a count the step is one, and for a rate the result is a density.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.marginals import Marginal, invert, mixed_moments

# A label this close to a count, in counts, is that count.
_WHOLE = 1e-4
# The beta-binomial distribution function is summed exactly this far from either end.
_EXACT_TERMS = 32


@dataclass(frozen=True)
class _Counts:
    """`rate` and its relative variance `dispersion` are [..., n, K]; `trials` and `unit` [n, 1]."""

    ops: Ops
    rate: Array
    dispersion: Array
    trials: Array
    unit: Array
    shift: Array
    scale: Array

    row_fields: ClassVar[tuple[str, ...]] = ("rate", "dispersion", "trials", "unit")
    width: ClassVar[int] = 4

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.trials.shape[0], *self.scale.shape)

    def counts(self, y: Array) -> Array:
        """Standardised labels as counts [n, D]."""
        labels = self.shift + self.scale * y
        return (labels if self.scale.ndim else labels[..., None]) * self.trials / self.unit

    def labels(self, counts: Array) -> Array:
        """The inverse of `counts`."""
        return (self._like_labels(counts * self.unit / self.trials) - self.shift) / self.scale

    def moments(self) -> tuple[Array, Array]:
        raise NotImplementedError

    def _marginals(self, below: Callable[..., Array], *given: Array) -> tuple[Marginal, ...]:
        """From the cdf of a count, whose `given` first arguments broadcast to [draws, n, D]."""
        parameters = np.broadcast_arrays(*given)
        units = -self.shift / self.scale, self.unit / self.trials / self.scale
        means, variances = (each.reshape(parameters[0].shape) for each in self.moments())
        columns = np.stack(np.broadcast_arrays(*mixed_moments(means, variances), *units))
        return tuple(
            _Count(partial(below, *(each[..., d] for each in parameters)), *columns[..., d])
            for d in range(columns.shape[-1])
        )

    def _like_labels(self, values: Array) -> Array:
        return values if self.scale.ndim else values[..., 0]

    def _label_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        step = self._like_labels(self.unit / self.trials) / self.scale
        return self.labels(mean), self._like_labels(variance) * step**2

    def _density(self, log_masses: Array, possible: Array) -> Array:
        xp = self.ops.xp
        density = xp.sum(log_masses + xp.log(self.trials / self.unit), axis=-1)
        return xp.where(xp.all(possible, axis=-1), density + xp.sum(xp.log(self.scale)), -xp.inf)


@dataclass(frozen=True, eq=False)
class _Count(Marginal):
    """Labels `origin` + `step` · count [n], where `below(count)` is its cdf in each draw."""

    below: Callable[[Array], Array]
    mean: Array
    variance: Array
    origin: Array
    step: Array

    def cdf(self, y: Array) -> Array:
        return self.below(np.floor((y - self.origin) / self.step + _WHOLE)).mean(axis=0)

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.variance

    def quantiles(self, levels: Array, tolerance: float) -> Array:
        found = invert(self.cdf, levels, self.mean, self.variance, 0.0, self.step)
        return self.origin + self.step * np.rint((found - self.origin) / self.step)


@dataclass(frozen=True)
class NegativeBinomialTotal(_Counts):
    """count ~ Poisson(trials · λ), where λ is gamma with mean μ and variance dispersion · μ²."""

    def log_prob(self, y: Array) -> Array:
        xp, lgamma = self.ops.xp, self.ops.lgamma
        given = self.counts(y)
        k, shape, odds = xp.clip(given, 0.0, None), 1 / self.dispersion, self._odds
        ways = lgamma(k + shape) - lgamma(shape) - lgamma(k + 1)
        log_mass = ways + k * xp.log(odds) - (k + shape) * xp.log1p(odds)
        return self._density(log_mass, given > -_WHOLE)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return self._marginals(_negative_binomial_cdf, self.dispersion, self._odds)

    def moments(self) -> tuple[Array, Array]:
        mean = self.trials * self.rate
        return self._label_moments(mean, mean * (1 + self._odds))

    def sample(self, rng: np.random.Generator) -> Array:
        means = rng.gamma(1 / self.dispersion, self._odds)
        return self.labels(rng.poisson(np.minimum(means, 1e18)))

    @property
    def _odds(self) -> Array:
        return self.trials * self.rate * self.dispersion


@dataclass(frozen=True)
class BetaBinomialTotal(_Counts):
    """count ~ Binomial(trials, p), where p ~ Beta(μ / dispersion, (1 − μ) / dispersion).

    Labels with D = K + 1 classes are a chain of such counts. Class `order[k]` takes the k-th rate
    of the trials that the classes before it left, and the last class takes the rest.
    """

    order: tuple[int, ...] = (0,)

    def log_prob(self, y: Array) -> Array:
        xp, lgamma = self.ops.xp, self.ops.lgamma
        given, left, masses = self.counts(y), self.trials[:, 0], []
        for k in range(self.rate.shape[-1]):
            count = xp.minimum(xp.clip(given[..., self.order[k]], 0.0, None), left)
            rest, (a, b) = left - count, (shape[..., k] for shape in self._shapes)
            ways = lgamma(left + 1) - lgamma(count + 1) - lgamma(rest + 1)
            gained = lgamma(a + count) - lgamma(a) + lgamma(b + rest) - lgamma(b)
            masses.append(ways + gained - lgamma(a + b + left) + lgamma(a + b))
            left = rest
        possible = (given > -_WHOLE) & (given < self.trials + _WHOLE)
        return self._density(xp.stack(masses, axis=-1), possible)

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        """Each class's count is taken as the beta-binomial that has its mean and variance."""
        mean, variance = self._share_moments()
        correlation = np.clip(variance / (mean * (1 - mean)), 1e-10, 1 - 1e-10)
        return self._marginals(beta_binomial_cdf, self.trials, mean, correlation)

    def moments(self) -> tuple[Array, Array]:
        (mean, variance), n = self._share_moments(), self.trials
        return self._label_moments(n * mean, n * mean * (1 - mean) + n * (n - 1) * variance)

    def sample(self, rng: np.random.Generator) -> Array:
        left, counts = self.trials[:, 0].astype(np.int64), []
        for rate in np.moveaxis(np.asarray(rng.beta(*self._shapes)), -1, 0):
            counts.append(rng.binomial(left, rate))
            left = left - counts[-1]
        return self.labels(np.stack([*counts, left], axis=-1)[..., np.argsort(self.order)])

    @property
    def _shapes(self) -> tuple[Array, Array]:
        return self.rate / self.dispersion, (1 - self.rate) / self.dispersion

    def _share_moments(self) -> tuple[Array, Array]:
        """The mean and variance of each class's probability, [..., n, D]."""
        rate = self.rate
        variance = rate * (1 - rate) * self.dispersion / (1 + self.dispersion)
        mean = class_shares(rate, self.order)
        square = class_shares(rate**2 + variance, self.order, (1 - rate) ** 2 + variance)
        return mean, np.maximum(square - mean**2, 0.0)


def class_shares(taken: Array, order: tuple[int, ...], left: Array | None = None) -> Array:
    """Each class's share [..., D] of the whole, from the share [..., K] it takes of the remainder.

    >>> class_shares(np.array([0.2, 0.25]), order=(2, 0, 1)).round(2).tolist()
    [0.2, 0.6, 0.2]
    """
    ones = np.ones_like(taken[..., :1])
    remainder = np.cumprod(1 - taken if left is None else left, axis=-1)
    shares = np.concatenate([taken, ones], axis=-1) * np.concatenate([ones, remainder], axis=-1)
    return shares[..., np.argsort(order)]


def _negative_binomial_cdf(dispersion: Array, odds: Array, k: Array) -> Array:
    below = special.betainc(1 / dispersion, np.maximum(k, 0) + 1, 1 / (1 + odds))
    return np.where(k < 0, 0.0, below)


def beta_binomial_cdf(n: Array, mean: Array, correlation: Array, k: Array) -> Array:
    """P(count ≤ k) for n trials. It is exact near either end, and good to 0.003 between them.

    Between the ends it is a beta distribution that is stretched about its mean to match the count's
    variance and skewness.
    """
    k, n, mean, correlation = np.broadcast_arrays(k, n, mean, correlation)
    excess = (n - 1) * correlation
    stretch = 1 + 1 / (1 + 2 * excess)
    size = stretch**2 * n / (1 + excess) - 1
    position = np.clip(mean + ((k + 0.5) / n - mean) / stretch, 0, 1)
    cdf = special.betainc(mean * size, (1 - mean) * size, position)
    low = (k >= 0) & (k < np.minimum(_EXACT_TERMS, n))
    high = ~low & (k >= 0) & (k < n) & (n - k <= _EXACT_TERMS)
    cdf[low] = _first_terms(k[low], n[low], mean[low], correlation[low])
    cdf[high] = 1 - _first_terms((n - k - 1)[high], n[high], 1 - mean[high], correlation[high])
    return np.where(k < 0, 0.0, np.where(k >= n, 1.0, np.clip(cdf, 0, 1)))


def _first_terms(k: Array, n: Array, mean: Array, correlation: Array) -> Array:
    size, lgamma = 1 / correlation - 1, NUMPY.lgamma
    a, b = mean * size, (1 - mean) * size
    total = term = np.exp(lgamma(b + n) - lgamma(b) - lgamma(size + n) + lgamma(size))
    for j in range(int(k.max(initial=0))):
        ratio = (n - j) * (a + j) / ((j + 1) * (b + np.maximum(n - j - 1, 0)))
        term = np.where(j < k, term * ratio, 0.0)
        total = total + term
    return total
