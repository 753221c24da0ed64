"""The gamma problem of Law et al. (2018), "Bayesian Approaches to Distribution Regression".

The label y is uniform on [4, 8], and each coordinate of a sample is χ²(y) / y.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import gammaln

from bpd_models.predictive import Predictive
from bpd_prob.data import Bags, Chunk, as_bags
from bpd_prob.datasets.sizes import bag_sizes

LOW, HIGH = 4.0, 8.0


def make_gamma_bags(
    n_bags: int = 1000,
    *,
    small_share: float = 0.25,
    sizes: ArrayLike | None = None,
    noise: float = 0.0,
    n_features: int = 5,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Bags, pd.Series]:
    """Bags of 5, 20, 100 and 1,000 samples in shares s, ¼, ¼ and ½ − s, for s = `small_share`.

    `sizes` instead gives one size for all bags, or one for each. `noise` is the sd of normal
    noise on each coordinate: the paper's second experiment is `sizes=1000, noise=1`.

    >>> X, y = make_gamma_bags(8, random_state=0)
    >>> sorted(X.sizes.tolist())
    [5, 5, 20, 20, 100, 100, 1000, 1000]
    """
    rng = np.random.default_rng(random_state)
    if sizes is None:
        if not 0 <= small_share <= 0.5:
            raise ValueError(f"small_share is a fraction from 0 to 0.5, but is {small_share}")
        ends = np.round(n_bags * np.cumsum([0, small_share, 0.25, 0.25, 0.5 - small_share]))
        sizes = rng.permutation(np.repeat([5, 20, 100, 1000], np.diff(ends).astype(int)))
    counts = bag_sizes(n_bags, sizes, rng, between=(5, 1000))
    y = rng.uniform(LOW, HIGH, len(counts))
    freedom = np.repeat(y, counts)[:, None]
    rows = rng.chisquare(freedom, (len(freedom), n_features)) / freedom
    if noise:
        rows += rng.normal(0.0, noise, rows.shape)
    return Bags.from_rows(rows, counts), pd.Series(y, name="y")


def gamma_optimal(X: Any, *, noise: float = 0.0) -> Predictive:
    """The Bayes-optimal predictive: the true likelihood times the uniform prior, on a grid."""
    bags = as_bags(X)
    edges = np.linspace(LOW, HIGH, 801)
    y = (edges[1:] + edges[:-1]) / 2
    log_density = _noisy_log_likelihood(bags, y, noise) if noise else _log_likelihood(bags, y)
    return Predictive.from_grid(edges, log_density, index=bags.ids)


def _coefficients(y: np.ndarray) -> np.ndarray:
    """log p(x | y) is (1, log x, x) times these [3, G]: Gamma(shape y/2, rate y/2)."""
    half = y / 2
    return np.stack([half * np.log(half) - gammaln(half), half - 1, -half])


def _statistics(x: np.ndarray) -> np.ndarray:
    return np.stack([np.ones_like(x), np.log(x), x], axis=-1)


def _log_likelihood(bags: Bags, y: np.ndarray) -> np.ndarray:
    return bags.reduce(_sum_statistics) @ _coefficients(y)


def _sum_statistics(chunk: Chunk) -> np.ndarray:
    x = chunk.frame.to_numpy(np.float64)
    if np.any(x <= 0):
        raise ValueError("some samples are not positive; pass the noise= that they were made with")
    return chunk.sum(_statistics(x).sum(axis=1))


def _noisy_log_likelihood(bags: Bags, y: np.ndarray, noise: float) -> np.ndarray:
    """Tabulate ∫ p(x | y) Normal(t; x, noise²) dx over t, and interpolate it at the samples."""
    knots = np.linspace(-7 * noise, 14 + 7 * noise, 2000)
    step = min(noise / 4, 0.005)
    x = np.arange(step / 2, 20, step)
    blur = np.exp(-0.5 * ((knots[:, None] - x) / noise) ** 2)
    table = np.log(blur @ np.exp(_statistics(x) @ _coefficients(y)))
    return bags.reduce(partial(_knot_weights, knots)) @ table


def _knot_weights(knots: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Each bag's total weight on each knot under linear interpolation: [m, knots]."""
    m, k = len(chunk.sizes), len(knots)
    place = (chunk.frame.to_numpy(np.float64) - knots[0]) / (knots[1] - knots[0])
    left = np.clip(place.astype(np.int64), 0, k - 2)
    cell = (np.repeat(np.arange(m), chunk.sizes)[:, None] * k + left).ravel()
    share = (place - left).ravel()
    return (np.bincount(cell, 1 - share, m * k) + np.bincount(cell + 1, share, m * k)).reshape(m, k)
