"""The estimators with other libraries' tables, settings and tools."""

import arviz_stats
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bpd_prob as bp


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.normal(size=60), "site": rng.choice(["u", "v"], 60)})
    return X, pd.DataFrame({"up": rng.normal(X["dose"]), "down": rng.normal(-X["dose"])})


@pytest.fixture(scope="module")
def model(data):
    return bp.BayesianPD(random_state=0).fit(*data)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_polars_and_arrow_tables_give_the_fit_of_a_dataframe(data, model, convert):
    X, y = map(convert, data)
    found = bp.BayesianPD(random_state=0).fit(X, y)
    np.testing.assert_allclose(found.predict(X), model.predict(data[0]))
    assert found.labels_.names == ("up", "down")


def test_arviz_names_the_features_and_labels_and_finds_a_weak_prior_harmless(model):
    tree = model.to_arviz(400)
    assert list(tree.posterior["feature"].to_numpy()) == ["dose", "site=u", "site=v"]
    assert list(tree.posterior["output"].to_numpy()) == ["up", "down"]
    prior, likelihood = (
        arviz_stats.psense(tree, var_names="train_intercept", group=group)["train_intercept"]
        for group in ("prior", "likelihood")
    )
    assert (prior < likelihood).all()


def test_metadata_routing_does_not_change_a_weighted_fit_of_a_pipeline(data):
    X, y, weights = data[0][["dose"]], data[1]["up"], np.random.default_rng(1).exponential(size=60)
    model = bp.DebiasedRegressor(make_pipeline(StandardScaler(), Ridge()), cv=2, random_state=0)
    expected = model.fit(X, y, sample_weight=weights).predict(X)
    with config_context(enable_metadata_routing=True):
        np.testing.assert_allclose(model.fit(X, y, sample_weight=weights).predict(X), expected)
