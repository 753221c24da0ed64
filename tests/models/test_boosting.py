import lightgbm
import numpy as np
import pytest

from bpd_models.features.boosting import BoostedTrees


@pytest.mark.parametrize("leaves", [2, 16, 32])
def test_the_arrays_predict_as_lightgbm_does(leaves):
    rng = np.random.default_rng(leaves)
    x = np.c_[rng.normal(size=(900, 3)), rng.integers(-1, 2, 900)]
    y = np.sin(3 * x[:, 0]) * x[:, 3] + x[:, 1] + rng.normal(size=900)
    options = {"num_leaves": leaves, "min_data_in_leaf": 3, "num_iterations": 30, "verbosity": -1}
    booster = lightgbm.train(options | {"use_missing": False}, lightgbm.Dataset(x[:600], y[:600]))
    found = BoostedTrees._parse(booster.model_to_string()).predict(x)
    np.testing.assert_allclose(found, booster.predict(x), atol=1e-6)


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_without_a_split_it_predicts_the_mean(spread):
    x, y = spread * np.arange(6.0)[:, None], np.arange(6.0)
    trees = BoostedTrees.fit(x, y, np.ones(6), min_data_in_leaf=5, num_iterations=3)
    np.testing.assert_allclose(trees.predict(x), 2.5)
