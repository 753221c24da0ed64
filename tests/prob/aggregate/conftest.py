"""Areas of three groups whose outcomes are known."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bpd_prob as bp


class Areas(NamedTuple):
    """`truth` and `people` have a row for each subgroup, in the order of `X.split("group")`."""

    X: bp.Bags
    y: np.ndarray
    truth: np.ndarray
    people: np.ndarray


def _simulate(family, n=80, size=300, seed=0, shift=0.0, concentration=1.5):
    """Area and area-by-group effects are normal on the link's scale. `shift` [n] adds to them."""
    rng, classes = np.random.default_rng(seed), 3 if family == "multinomial" else 1
    people = 1 + rng.multinomial(size, rng.dirichlet(np.full(3, concentration), n))
    score = np.array([[0.9, 0.0, -0.5], [-0.6, 0.4, 0.0], [0.1, -0.3, 0.6]])[:, :classes]
    score = score + 0.25 * (rng.normal(size=(n, 1, classes)) + rng.normal(size=(n, 3, classes)))
    score = score + np.reshape(shift, (-1, 1, 1))
    if family == "multinomial":
        totals = rng.multinomial(people, special.softmax(score, axis=-1))
    elif family == "binomial":
        totals = rng.binomial(people, special.expit(score[..., 0]))
    elif family == "poisson":
        totals = rng.poisson(people * np.exp(score[..., 0] - 3))
    else:
        totals = rng.normal(people * (10 + score[..., 0]), np.sqrt(people))
    sizes = people.reshape(n, 3, *[1] * (totals.ndim - 2))
    rows, ids = pd.DataFrame({"group": list("abc") * n}), [f"area {i}" for i in range(n)]
    X = bp.Bags.from_rows(rows, [3] * n, ids=pd.Index(ids, name="area"), counts=people.ravel())
    truth = (totals / sizes).reshape(3 * n, *totals.shape[2:])
    return Areas(X, totals.sum(axis=1) / sizes.sum(axis=1), truth, people.ravel())


@pytest.fixture(scope="session")
def simulate():
    return _simulate


@pytest.fixture(scope="session")
def binomial():
    areas = _simulate("binomial")
    return areas, bp.AggregateRegressor(random_state=0).fit(areas.X, areas.y)


@pytest.fixture(scope="session", params=["normal", "binomial", "poisson", "multinomial"])
def each_family(request):
    areas = _simulate(request.param)
    return areas, bp.AggregateRegressor(request.param, random_state=0).fit(areas.X, areas.y)
