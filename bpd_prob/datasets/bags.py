"""Generated bags whose right answer is known: gamma samples, entropies and vote shares."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, gammaln, softmax

from bpd_models.predictive import Predictive
from bpd_prob.data import Bags, Chunk, as_bags
from bpd_prob.data.names import Names, as_list

LOW, HIGH = 4.0, 8.0  # The range of the gamma problem's labels.
PARTIES = ["left", "right", "other"]
_EDUCATION = ["college", "postgraduate", "school"]


def make_gamma_bags(
    n_bags: int = 1000,
    *,
    small_share: float = 0.25,
    sizes: ArrayLike | None = None,
    noise: float = 0.0,
    n_features: int = 5,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Bags, pd.Series]:
    """The gamma problem of Law et al. (2018), "Bayesian Approaches to Distribution Regression".

    The label y is uniform on [4, 8], and each coordinate of a sample is χ²(y) / y. Bags have 5, 20,
    100 and 1,000 samples in shares s, ¼, ¼ and ½ − s, for s = `small_share`.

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
    counts = _bag_sizes(n_bags, sizes, rng, between=(5, 1000))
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
    weight = 1.0 if chunk.weights is None else np.repeat(chunk.weights, place.shape[1])
    below, above = weight * (1 - share), weight * share
    return (np.bincount(cell, below, m * k) + np.bincount(cell + 1, above, m * k)).reshape(m, k)


def make_entropy_bags(
    n_bags: int = 500,
    *,
    sizes: ArrayLike | None = None,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Bags, pd.Series]:
    """Samples of a rotated 2-D normal; the label is the entropy of its first coordinate.

    Each bag is Normal(0, R S Rᵀ), with S = diag(2², ½²) and R a rotation by an angle uniform on
    [0, π], so y = ½ log(2πe (R S Rᵀ)₁₁). Every bag has mean zero: averaging the samples first
    loses the signal. `sizes` is one size or one for each bag; by default they run from 10 to 500.

    >>> X, y = make_entropy_bags(3, sizes=10, random_state=0)
    >>> X
    Bags(3 bags, 30 samples, 2 features)
    """
    rng = np.random.default_rng(random_state)
    counts = _bag_sizes(n_bags, sizes, rng, between=(10, 500))
    angle = rng.uniform(0.0, np.pi, len(counts))
    major, minor = 2.0, 0.5
    cos, sin = np.cos(angle), np.sin(angle)
    y = 0.5 * np.log(2 * np.pi * np.e * ((major * cos) ** 2 + (minor * sin) ** 2))
    along, across = rng.normal(0.0, [major, minor], (counts.sum(), 2)).T
    cos, sin = np.repeat(cos, counts), np.repeat(sin, counts)
    rows = np.column_stack([cos * along - sin * across, sin * along + cos * across])
    return Bags.from_rows(rows, counts), pd.Series(y, name="y")


def make_vote_shares(
    n_bags: int = 300,
    *,
    sizes: ArrayLike | None = None,
    truth_by: Names | None = None,
    random_state: int | np.random.Generator | None = None,
) -> tuple:
    """Counties of surveyed voters (age, income, sex, education), and three vote shares for each.

    A voter's probabilities depend on those features in the same way in every county, plus a small
    county effect. The survey reaches voters with a degree twice as often, and its weights undo
    that. The label is the share in the county's whole population, so small surveys are noisy.
    `sizes` is one size or one for each county; by default they run from 30 to 1,000.

    With `truth_by`, the result is `(X, y, truth)`: `truth` has the true shares among the surveyed
    voters of each subgroup of `X.split(truth_by)`, in the same order.

    >>> X, y, truth = make_vote_shares(4, truth_by="sex", random_state=0)
    >>> list(y), truth.shape
    (['left', 'right', 'other'], (8, 3))
    """
    rng = np.random.default_rng(random_state)
    counts = _bag_sizes(n_bags, sizes, rng, between=(30, 1000))
    n = len(counts)
    traits, effects = rng.normal(size=(n, 4)), rng.normal(0.0, 0.05, (n, 3))

    residents = 2000
    population = _voters(np.repeat(traits, residents, axis=0), 1.0, rng)
    shares = _preferences(population, np.repeat(effects, residents, axis=0))
    ids = pd.Index([f"county {i + 1}" for i in range(n)], name="county")
    y = pd.DataFrame(shares.reshape(n, residents, 3).mean(axis=1), ids, PARTIES)

    survey = _voters(np.repeat(traits, counts, axis=0), 2.0, rng)
    weights = np.where(survey["education"] == "school", 2.0, 1.0)
    X = Bags.from_rows(survey, counts, ids=ids, weights=weights)
    if truth_by is None:
        return X, y
    chances = pd.DataFrame(_preferences(survey, np.repeat(effects, counts, axis=0)), None, PARTIES)
    rows = survey[as_list(truth_by)].join(chances)
    groups, _ = Bags.from_rows(rows, counts, ids=ids, weights=weights).split(truth_by)
    sums = groups.reduce(lambda chunk: chunk.sum(chunk.frame[PARTIES].to_numpy()))
    return X, y, pd.DataFrame(sums / groups.total_weights[:, None], groups.ids, PARTIES)


def _voters(traits: np.ndarray, degree_odds: float, rng: np.random.Generator) -> pd.DataFrame:
    """A voter for each row of county traits, with the odds of a degree scaled by `degree_odds`."""
    older, richer, schooled, female = traits.T
    n = len(traits)
    degree = rng.random(n) < expit(-0.5 + 0.9 * schooled + np.log(degree_odds))
    education = np.where(degree, (rng.random(n) < 0.3).astype(int), 2)
    is_male = rng.random(n) > expit(0.6 * female)
    return pd.DataFrame(
        {
            "age": np.round(18 + 72 * expit(rng.normal(-0.4 + 0.4 * older, 0.9))),
            "income": np.round(np.exp(rng.normal(3.5 + 0.3 * richer + 0.4 * degree, 0.5)), 1),
            "sex": pd.Categorical.from_codes(is_male.astype(int), ["female", "male"]),
            "education": pd.Categorical.from_codes(education, _EDUCATION),
        }
    )


def _preferences(voters: pd.DataFrame, effects: np.ndarray) -> np.ndarray:
    """Each voter's probabilities of the three parties."""
    age, income = (voters["age"] - 48) / 15, np.log(voters["income"]) - 3.6
    education = np.array([0.7, 1.3, -0.3])[voters["education"].cat.codes]
    left = education + 0.8 * (voters["sex"] == "female") - 0.3 * age - 0.3
    right = 0.5 * np.tanh(age) + 0.7 * income + 0.2
    other = -0.5 - 0.5 * age - 0.6 * income
    return softmax(np.column_stack([left, right, other]) + effects, axis=1)


def _bag_sizes(
    n_bags: int, sizes: ArrayLike | None, rng: np.random.Generator, between: tuple[int, int]
) -> np.ndarray:
    """One size for all bags, one for each, or by default log-uniform `between` two sizes."""
    if sizes is None:
        low, high = np.log(between)
        return np.round(np.exp(rng.uniform(low, high, size=n_bags))).astype(np.int64)
    return np.full(n_bags, sizes) if np.ndim(sizes) == 0 else np.asarray(sizes)
