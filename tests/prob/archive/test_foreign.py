"""Other libraries' objects in a model file are restored if trusted, and otherwise named."""

import sys

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import bpd_prob as bp
from bpd_prob.archive import ModelFileError


class Constant(BaseEstimator):
    def __init__(self, value=1.0):
        self.value = value


class OwnKernel(gpytorch.kernels.RBFKernel):
    pass


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=200), "k": pd.Categorical(rng.choice([*"xyz"], 200))})
    return X, X["a"] + 3 * (X["k"] == "x")


def test_metadata_requests_are_kept(table, path):
    X, y = table[0][["a"]], table[1]
    with config_context(enable_metadata_routing=True):
        learner = Ridge().set_fit_request(sample_weight=True)
        model = bp.DebiasedRegressor(learner, inference="map").set_fit_request(groups="school")
        model.fit(X, y).save(path)
    loaded = bp.load(path)
    assert loaded.get_metadata_routing().fit.requests["groups"] == "school"
    assert loaded.estimator.get_metadata_routing().fit.requests["sample_weight"] is True
    assert learner.get_metadata_routing().fit.requests["sample_weight"] is True
    np.testing.assert_array_equal(loaded.predict(X[:5]), model.predict(X[:5]))


def test_an_object_that_refers_to_itself_is_named(file):
    learner = Constant()
    learner.value = [learner]
    with pytest.raises(ModelFileError, match=r"refers to itself.*Constant"):
        file.keep(learner)


def test_everyday_scikit_learn_needs_no_permission(table, file):
    encode = (OneHotEncoder(), make_column_selector(dtype_include="category"))
    models = [HistGradientBoostingRegressor(max_iter=3).fit(*table)] + [
        make_pipeline(make_column_transformer(encode, remainder="passthrough"), last).fit(*table)
        for last in (Ridge(), RandomForestRegressor(2))
    ]
    *restored, splitter = file.round_trip([*models, KFold(3)])
    for before, after in zip(models, restored, strict=True):
        np.testing.assert_array_equal(after.predict(table[0]), before.predict(table[0]))
    assert splitter.n_splits == 3


@pytest.mark.parametrize("field", ["left", "feature_idx"])
def test_a_boosted_tree_that_points_outside_itself_is_refused(field, table, file):
    model = HistGradientBoostingRegressor(max_iter=1).fit(*table)
    model._predictors[0][0].nodes[field][0] = 10**6
    with pytest.raises(ModelFileError, match="decision tree"):
        file.round_trip(model)


def test_a_forest_whose_tree_loops_is_refused(table, file):
    model = RandomForestRegressor(2).fit(table[0][["a"]], table[1])
    model.estimators_[1].tree_.children_right[0] = 0
    with pytest.raises(ModelFileError, match="decision tree"):
        file.round_trip(model)


def test_an_untrusted_type_is_named_and_can_be_allowed(path, file):
    with pytest.raises(ModelFileError, match=r"trusted=\['.*test_foreign.Constant'\]"):
        file.round_trip(Constant(2.0))
    assert bp.load(path, trusted=[Constant]).reading_.value == 2.0


def test_a_lambda_is_refused_when_saving(path, file):
    with pytest.raises(ModelFileError, match="lambda"):
        file.keep(FunctionTransformer(lambda x: x))
    assert not path.exists()


def test_an_object_that_this_version_cannot_restore_is_reported(path, monkeypatch, file):
    file.keep(Constant())
    file.claim_version("scikit-learn", "0.1")
    name = f"{Constant.__module__}.Constant"
    monkeypatch.delattr(sys.modules[Constant.__module__], "Constant")
    with pytest.raises(ModelFileError, match=r"saved with scikit-learn 0.1 \(installed: "):
        bp.load(path, trusted=[name])
    with pytest.raises(ModelFileError, match=r"trusted=.*saved with scikit-learn 0.1"):
        bp.load(path)


def test_stock_kernels_are_restored(file):
    kernels = gpytorch.kernels
    matern = kernels.MaternKernel(nu=1.5, ard_num_dims=2, active_dims=[0, 2])
    matern.lengthscale = torch.tensor([0.5, 2.0])
    matern.raw_lengthscale.requires_grad_(False)
    kernel = (kernels.ScaleKernel(matern) + kernels.PolynomialKernel(2)).double()
    restored = file.round_trip(kernel)
    x = torch.tensor(np.random.default_rng(0).normal(size=(4, 3)))
    torch.testing.assert_close(restored(x).to_dense(), kernel(x).to_dense(), rtol=0, atol=0)
    assert not restored.kernels[0].base_kernel.raw_lengthscale.requires_grad


@pytest.mark.parametrize(
    "kernel",
    [
        OwnKernel(),
        gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(1, 2)),
    ],
)
def test_any_other_kernel_is_passed_again(kernel, path, file):
    with pytest.raises(ModelFileError, match=rf"kernel={type(kernel).__name__}\("):
        file.round_trip(kernel)
    assert bp.load(path, kernel=kernel).reading_ is kernel
