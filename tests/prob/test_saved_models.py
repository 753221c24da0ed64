"""Files that earlier versions saved open whole. If a test here fails, write a migration."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp

FILES = sorted((Path(__file__).parent / "saved").glob("*/*.bpd"))


def test_every_estimator_has_a_saved_model():
    estimators = {name for name in bp.__all__ if hasattr(getattr(bp, name), "predict_dist")}
    assert {path.stem for path in FILES} == estimators


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_predicts_summarises_and_refits_as_when_saved(path):
    model, samples = bp.load(path), path.with_name("samples.csv")
    if path.stem in ("BayesianPD", "DebiasedRegressor"):
        X, y = bp.read_table(samples, label="y", drop=["bag"])
    else:
        X, y = bp.read_bags(samples, bag="bag", label="y")
    saved = pd.read_csv(path.with_name("predictions.csv"), index_col=[0, 1]).loc[path.stem]
    found = model.predict_dist(X[:5]).to_frame()[saved.columns]
    np.testing.assert_allclose(found.to_numpy(float), saved.to_numpy(float), rtol=1e-4, atol=1e-5)
    assert "kind" in model.summary()
    assert model.to_arviz(draws=4)["log_likelihood"]["y"].shape[-1] == len(y)
    moved = model.refit("map").predict(X[:5]) - saved["mean"]
    assert np.all(np.abs(moved) < 0.5 * saved["std"])
