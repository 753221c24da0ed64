"""Ecological inference with a known answer: counties' vote shares from a survey of voters."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from bpd_prob.data import Bags
from bpd_prob.data.names import Names, as_list
from bpd_prob.datasets.sizes import bag_sizes

PARTIES = ["left", "right", "other"]
_EDUCATION = ["college", "postgraduate", "school"]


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
    counts = bag_sizes(n_bags, sizes, rng, between=(30, 1000))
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
