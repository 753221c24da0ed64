import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, RepeatedKFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bpd_prob.estimators.score.cross_fitting import Folds
from bpd_prob.estimators.score.learners import Task

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 2)), RNG.normal(size=60)


@pytest.mark.parametrize("cv", [None, 3, RepeatedKFold(n_repeats=2, random_state=0)], ids=repr)
def test_every_row_is_scored_once_by_a_model_that_never_saw_it(cv):
    folds = Folds.make(cv, X, Y, None, 0)
    assert sorted(folds.scored) == list(range(60))
    assert not any(np.isin(test, train).any() for train, test in folds.splits)


def test_groups_stay_together():
    groups = np.array(list("abcdef") * 10)
    for train, test in Folds.make(None, X, Y, groups, 0).splits:
        assert not set(groups[train]) & set(groups[test])


def test_equal_rows_are_spread_over_the_folds():
    X = np.repeat([[0.0], [1.0]], 30, axis=0)
    assert all(len(np.unique(X[test])) == 2 for _, test in Folds.make(None, X, Y, None, 0).splits)


def test_a_large_table_needs_fewer_folds():
    y = np.arange(100_000.0)
    folds = Folds.make(None, y[:, None], y, None, 0)
    assert (len(folds.splits), len(folds.order), folds.interchangeable) == (1, 100_000, False)


def test_fold_means_do_not_leak_the_label():
    scores, _ = Folds.make(LeaveOneOut(), X, Y, None, 0).cross_fit(Task(DummyRegressor(), X, Y))
    np.testing.assert_allclose(scores, Y.mean())


def test_repeating_rows_keeps_the_weighted_fit():
    weights, rows = RNG.exponential(3, 60), np.arange(60)
    learner = make_pipeline(StandardScaler(with_mean=False, with_std=False), Ridge())
    found = Task(learner, X, Y, weights).fit(rows).predict(X)
    np.testing.assert_allclose(found, Ridge().fit(X, Y, weights).predict(X))


def test_a_learner_without_weights_gets_copies():
    weights = np.r_[4.0, np.ones(59)]
    assert Task(KNeighborsRegressor(), X, Y, weights).fit(np.arange(60)).n_samples_fit_ == 63


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "at least 2 folds"),
        (None, np.zeros(60), "one group"),
        (None, np.arange(7), "groups has 7 entries"),
        ([(np.arange(60), np.arange(10))], None, "also trains on"),
        ([(np.arange(2, 60), np.arange(2))], None, "tests 2 rows"),
    ],
)
def test_bad_splits_are_refused(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        Folds.make(cv, X, Y, groups, 0)
