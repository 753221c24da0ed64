import numpy as np
import pandas as pd
import pytest

from bpd_prob.data.folds import make_folds
from bpd_prob.data.repeats import design_effect, find_copies, find_entities

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 2)), RNG.normal(size=60)


def test_every_row_is_tested_once_whatever_the_order_of_the_rows():
    folds, backward = make_folds(4, X, Y, None, 0), make_folds(4, X[::-1], Y[::-1], None, 0)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(60))
    for (train, test), (_, other) in zip(folds, backward, strict=True):
        assert sorted([*train, *test]) == list(range(60))
        assert np.array_equal(test, 59 - other)


def test_groups_stay_together():
    groups = np.arange(60) % 6
    for train, test in make_folds(5, X, Y, groups, 0):
        assert not set(groups[train]) & set(groups[test])


def test_equal_rows_are_spread_over_the_folds():
    X = np.repeat([[0.0], [1.0]], 30, axis=0)
    assert all(len(np.unique(X[test])) == 2 for _, test in make_folds(5, X, Y, None, 0))


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "the least is 2"),
        (2, np.zeros(60), "1 group"),
        ([(np.arange(60), np.arange(10))], None, "also trains on"),
    ],
)
def test_bad_folds_are_refused(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        make_folds(cv, X, Y, groups, 0)


def test_copies_are_found_even_in_rounded_data_with_a_yes_no_label():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(np.c_[rng.normal(size=(200, 3)).round(2), rng.random(200) < 0.3])
    at = rng.integers(200, size=200)
    assert np.array_equal(at[find_copies(table.iloc[at])], at)
    assert len(np.unique(find_copies(table.iloc[at]))) == len(np.unique(at))


BY_CHANCE = {
    "a few levels": lambda rng: rng.integers(3, size=(1000, 3)),
    "sparse indicators": lambda rng: 1 * (rng.random((1000, 10)) < 0.05),
    "an exact function of a dose": lambda rng: rng.integers(8, size=(1000, 1)) * [1, 3],
    "half of the rows zero": lambda rng: rng.normal(size=(1000, 3)) * (rng.random((1000, 1)) < 0.5),
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_rows_that_repeat_by_chance_are_not_copies(name):
    table = pd.DataFrame(BY_CHANCE[name](np.random.default_rng(0)))
    assert np.array_equal(find_copies(table), np.arange(1000))


@pytest.mark.parametrize(("entities", "rows"), [(200, 10), (20, 3), (50, 2)])
def test_entities_are_found_by_their_shared_label(entities, rows):
    rng, at = np.random.default_rng(2), np.repeat(np.arange(entities), rows)
    traits = rng.normal(size=(entities, 2))[at] + 0.05 * rng.normal(size=(len(at), 2))
    features = pd.DataFrame(np.c_[traits, rng.normal(size=len(at))])
    found = find_entities(features, rng.normal(size=entities)[at])
    assert np.array_equal(pd.factorize(found)[0], at)


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize(
    "rounded", [np.round, lambda y: np.round(y, 1), lambda y: np.log1p(y // 1)]
)
def test_rounded_labels_are_not_entities(rounded, noise):
    rng = np.random.default_rng(3)
    x = rng.gamma(4.0, size=(1000, 2))
    assert find_entities(pd.DataFrame(x), rounded(x[:, 0] + noise * rng.random(1000))) is None


def test_the_design_effect_is_that_of_the_intraclass_correlation():
    rng, groups = np.random.default_rng(4), np.repeat(np.arange(2000), 5)
    residuals = rng.normal(size=2000)[groups] + rng.normal(size=10_000)
    # 1 + (5 − 1) / 2, with a relative error of √(2 / 2000).
    assert design_effect(residuals, groups) == pytest.approx(3, rel=0.1)
