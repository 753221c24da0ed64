import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor

from bpd_models.features.forest import Forest


@pytest.mark.parametrize("n", [1, 3000, 20_000])
def test_the_table_of_nodes_votes_as_scikit_learns_trees_do(n):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(400, 5)), rng.normal(size=(n, 5))
    trees = ExtraTreesRegressor(12, random_state=0).fit(x, x[:, 0] * x[:, 1]).estimators_
    votes = np.array([tree.predict(new) for tree in trees])
    mean, spread = Forest._gather([tree.tree_ for tree in trees]).predict(new)
    np.testing.assert_allclose(mean, votes.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(spread, votes.std(axis=0, ddof=1), atol=1e-6)
