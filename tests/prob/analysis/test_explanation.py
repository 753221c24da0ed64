import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import bpd_prob as bp
from bpd_prob import analysis
from bpd_prob.analysis import influence


def test_the_function_rises_with_the_feature_that_matters(each):
    model, X, _ = each
    table = analysis.sample_function(model, X, points=9)
    assert table.columns.tolist() == ["feature", "value", "mean", "lower", "upper"]
    assert np.all(
        (table["lower"] <= table["mean"] + 1e-9) & (table["mean"] <= table["upper"] + 1e-9)
    )
    curves = dict(tuple(table.groupby("feature")["mean"]))
    assert curves["x"].iloc[1:-1].is_monotonic_increasing
    if "idle" in curves:
        assert np.ptp(curves["idle"].iloc[1:-1]) < 0.25 * np.ptp(curves["x"])


def test_bands_hold_the_true_effects_of_numbers_and_categories(fitted):
    model, X, _ = fitted("BayesianPD")
    kind = analysis.sample_function(model, X, features="KIND").set_index("value")["mean"]
    x = analysis.sample_function(model, X, features=["x"], level=0.999)
    assert kind["b"] - kind["a"] == pytest.approx(3 * 1.15, abs=0.5)
    centre = np.interp(0, x["mean"], x["value"])
    slope = model.predict(X[:1].assign(x=1.0)) - model.predict(X[:1].assign(x=0.0))
    # Bands average more draws than predictions do.
    np.testing.assert_allclose(x["mean"], slope * (x["value"] - centre), rtol=1e-3, atol=1e-8)
    assert np.all(np.diff(x["upper"] - x["lower"])[[0, -1]] * [-1, 1] > 0)


@pytest.mark.parametrize("name", ["RBFNetwork", "BDR", "BagRegressor", "AggregateRegressor"])
@pytest.mark.parametrize("weighted", [False, True])
def test_influence_is_what_leaving_each_sample_out_does(fitted, monkeypatch, name, weighted):
    monkeypatch.setattr(influence, "_BLOCK_SAMPLES", 3)
    model, X, _ = fitted(name)
    bag, weights = X[1], 1 + weighted * np.arange(8.0)
    whole = bp.Bags([bag], weights=[weights] if weighted else None)
    rest = ~np.eye(8, dtype=bool)
    without = bp.Bags([bag[keep] for keep in rest], weights=[weights[keep] for keep in rest])
    found = analysis.influential_samples(model, whole, 0, top=None)
    assert found["influence"].abs().is_monotonic_decreasing
    expected = bag.assign(influence=model.predict(whole) - model.predict(without))
    pd.testing.assert_frame_equal(
        found.sort_index(), expected[found.columns], check_names=False, check_index_type=False
    )


@pytest.mark.parametrize("name", ["BDR", "BagRegressor"])
def test_a_row_with_a_count_loses_one_sample(fitted, name):
    model, X, _ = fitted(name)
    bag, counts = X[1], np.resize([1, 3], 8)
    counted = analysis.influential_samples(model, bp.Bags([bag], counts=[counts]), 0, top=None)
    spelled = analysis.influential_samples(model, [bag.loc[bag.index.repeat(counts)]], 0, top=None)
    expected = spelled["influence"].sort_index().iloc[np.cumsum(counts) - 1]
    np.testing.assert_allclose(counted["influence"].sort_index(), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["bags", "rows"])
def test_the_band_of_a_weakly_determined_effect_covers_it(kind):
    rng, inside, size = np.random.default_rng(0), [], 20 if kind == "bags" else 1
    for _ in range(30):
        X = np.c_[rng.normal(size=40).repeat(size), rng.random(40 * size) < 0.3]
        y = rng.normal(X @ [1.0, 0.5], 0.5).reshape(40, size).mean(axis=1)
        truth = 0.5 * (1 - X[:, 1].mean())
        if kind == "bags":
            model, X = bp.BagRegressor(nonlinear=False), bp.Bags.from_rows(X, np.full(40, size))
        else:
            model = bp.DebiasedRegressor(LinearRegression(), target="train")
        model.set_params(random_state=0).fit(X, y)
        band = analysis.sample_function(model, X, features=[1]).iloc[-1]
        inside.append(band["lower"] <= truth <= band["upper"])
    assert np.mean(inside) > 0.9 - 2.5 * np.sqrt(0.09 / 30)


def test_a_rare_yes_is_measured_from_the_average_sample():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=3000), "rare": rng.random(3000) < 0.006})
    y = X["x"] + 2 * X["rare"] + 0.01 * rng.normal(size=3000)
    model = bp.BayesianPD(n_components=1).fit(X, y)
    table = analysis.sample_function(model, X, features="rare")
    assert table["value"].tolist() == [0, 1]
    np.testing.assert_allclose(table["mean"], 2 * (table["value"] - X["rare"].mean()), atol=0.01)


def test_influence_with_covariates_and_categories():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(600) // 10, "vote": rng.choice(["yes", "no"], 600)})
    frame["region"] = np.where(frame["id"] % 2, "north", "south")
    frame["y"] = (frame["vote"] == "yes").groupby(frame["id"]).transform("mean")
    frame["y"] += 0.02 * rng.normal(size=60).repeat(10)
    X, y = bp.read_bags(frame, bag="id", label="y", covariates="region")
    model = bp.BLR(n_landmarks=2, random_state=0).fit(X, y)
    found = analysis.influential_samples(model, X, 3)
    assert ((found["influence"] > 0) == (found["vote"] == "yes")).all()
    effect = analysis.sample_function(model, X).set_index("value")["mean"]
    assert effect["yes"] - effect["no"] == pytest.approx(1, abs=0.05)


def test_bad_arguments_are_named(fitted):
    model, X, _ = fitted("BLR")
    with pytest.raises(ValueError, match="get_loc"):
        analysis.influential_samples(model, X, "school 4")
    with pytest.raises(ValueError, match="one sample"):
        analysis.influential_samples(model, [X[0][:1]], 0)
    with pytest.raises(TypeError, match="rows, not bags"):
        analysis.influential_samples(*fitted("BayesianPD")[:2], 0)
    with pytest.raises(ValueError, match="'age' is missing"):
        analysis.sample_function(model, X, features="age")
