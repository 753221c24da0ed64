import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, LeaveOneOut, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpd_prob as bp
from bpd_prob.estimators.score.learners import fit_copy


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    kind, size = rng.choice(["flat", "house", None], 200), rng.exponential(size=200)
    y = pd.Series(size + 2 * (kind == "house") + 0.3 * rng.normal(size=200), name="price")
    size[::9] = np.nan
    return pd.DataFrame({"kind": kind, "size": size, "blank": np.nan}), y


@pytest.fixture(scope="module")
def boosted(table):
    return bp.DebiasedRegressor(cv=3, random_state=0).fit(*table)


def test_default_takes_text_and_blanks_and_matches_columns_by_name(boosted, table):
    X, y = table
    assert np.corrcoef(boosted.predict(X), y)[0, 1] > 0.85
    np.testing.assert_array_equal(boosted.predict(X.iloc[:9, ::-1]), boosted.predict(X[:9]))
    with pytest.warns(bp.DataNotice, match="3 of 3 rows hold a level"):
        assert np.isfinite(boosted.predict(X[:3].assign(kind="castle", size=1e12))).all()


def test_row_order_and_units_do_not_matter(boosted, table):
    X, y = table
    other = clone(boosted).fit(X[::-1], 1e-9 * y[::-1] + 1e-6)
    np.testing.assert_allclose(
        1e9 * other.predict(X[:50]) - 1e3, boosted.predict(X[:50]), atol=1e-3
    )


def test_saved_model_predicts_the_same(boosted, table, tmp_path):
    boosted.save(tmp_path / "model.bpd")
    loaded, X = bp.load(tmp_path / "model.bpd"), table[0][:20]
    np.testing.assert_array_equal(loaded.predict(X), boosted.predict(X))
    assert repr(loaded.summary()) == repr(boosted.summary())


def test_refit_keeps_the_first_stage(boosted, table):
    other, X = boosted.refit("map"), table[0][:20]
    assert other.estimator_ is boosted.estimator_
    assert boosted.posterior_.diagnostics.engine == "laplace"
    np.testing.assert_allclose(other.predict(X), boosted.predict(X), atol=0.2)


def test_a_pipeline_gets_raw_text():
    y = np.random.default_rng(0).poisson(3, 80)
    reviews = ["film " + "good " * count for count in y]
    learner = make_pipeline(CountVectorizer(), KNeighborsRegressor(3))
    model = bp.DebiasedRegressor(learner, random_state=0).fit(reviews, y)
    np.testing.assert_allclose(model.predict(["good film good"]), 2, atol=0.3)


def test_unseeded_learners_are_seeded(data):
    X, y = data[0][:80], data[1][:80]
    learner = make_pipeline(ExtraTreesRegressor(3))
    first, second = (bp.DebiasedRegressor(learner, random_state=4).fit(X, y) for _ in range(2))
    np.testing.assert_array_equal(first.predict(X + 0.1), second.predict(X + 0.1))
    assert learner[0].random_state is None


def test_groups_stop_a_learner_from_recognising_them():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 4)
    X, y = rng.normal(size=(30, 3))[groups], rng.normal(size=30)[groups]
    model = bp.DebiasedRegressor(KNeighborsRegressor(1), random_state=0)
    assert "no signal" in model.fit(X, y, groups=groups).summary()


def test_temporal_splits_cost_neither_stage_any_rows(data):
    X, y = data[0][:200], data[1][:200]
    model = bp.DebiasedRegressor(Ridge(), cv=TimeSeriesSplit(3)).fit(X, y)
    assert list(model.to_arviz(4)["log_likelihood"]["row"].values) == list(range(200))
    np.testing.assert_allclose(model.estimator_.coef_, Ridge().fit(X, y).coef_)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_fitted_model_is_corrected_and_never_refitted(data, frozen, tmp_path):
    X, y = data
    biased = LinearRegression().fit(X[500:], 0.5 * y[500:] + 20)
    options = (
        {"estimator": FrozenEstimator(biased)} if frozen else {"estimator": biased, "cv": "prefit"}
    )
    model = bp.DebiasedRegressor(**options, random_state=0).fit(X[:500], y[:500])
    np.testing.assert_array_equal(model.estimator_.coef_, biased.coef_)
    np.testing.assert_allclose(model.predict([[4.0], [6.0]]), [4, 6], atol=0.3)
    model.save(tmp_path / "model.bpd")
    np.testing.assert_array_equal(
        bp.load(tmp_path / "model.bpd").predict(X[:5]), model.predict(X[:5])
    )


def test_grid_search_reaches_the_wrapped_learner(data):
    model = bp.DebiasedRegressor(KNeighborsRegressor(), target="train", inference="map")
    search = GridSearchCV(model, {"estimator__n_neighbors": [1, 10]}, cv=2, refit=False)
    assert search.fit(data[0][:160], data[1][:160]).best_params_ == {"estimator__n_neighbors": 10}


def test_a_torch_module_and_its_bare_predictions_are_corrected_alike(data):
    import torch

    X, y = torch.tensor(data[0][:200], dtype=torch.float32), data[1][:200]
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Softplus())
    bare = torch.nn.functional.softplus(X)
    wrapped = bp.DebiasedRegressor(module, cv="prefit", random_state=0).fit(X, y)
    plain = bp.DebiasedRegressor(cv="prefit", random_state=0).fit(bare, y)
    np.testing.assert_allclose(wrapped.predict(X), plain.predict(bare), atol=1e-4)
    assert module.training


def test_repeating_heavy_rows_keeps_the_weighted_fit_under_metadata_routing(data):
    X, y, weights = data[0][:60], data[1][:60], np.random.default_rng(0).exponential(size=60) ** 2
    learner = make_pipeline(StandardScaler(with_mean=False, with_std=False), LinearRegression())
    expected = LinearRegression().fit(X, y, weights).predict(X)
    for routing in (False, True):
        with config_context(enable_metadata_routing=routing):
            np.testing.assert_allclose(fit_copy(learner, X, y, weights).predict(X), expected, 1e-6)


def test_a_learner_without_weights_gets_copies(data):
    weights = np.r_[4.0, np.ones(59)]
    assert fit_copy(KNeighborsRegressor(), data[0][:60], data[1][:60], weights).n_samples_fit_ == 63


def test_leave_one_out_scores_of_noise_are_no_signal():
    rng = np.random.default_rng(0)
    model = bp.DebiasedRegressor(DummyRegressor(), cv=LeaveOneOut())
    assert model.fit(rng.normal(size=(40, 1)), rng.normal(size=40)).correction_ == 0


HARD = {
    "constant labels": lambda x: (x, np.full(len(x), 3.0)),
    "mostly zero labels": lambda x: (x, np.maximum(x - 1.3, 0)),
    "exact features": lambda x: (x, x),
    "offset labels": lambda x: (x, 1e9 + x + np.sin(99 * x)),
    "constant features": lambda x: (0 * x, x),
    "five rows": lambda x: (x[:5], x[:5] + 0.1 * x[5:10]),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_data_gives_answers_within_the_labels(case):
    x, y = HARD[case](np.random.default_rng(0).normal(size=120))
    model = bp.DebiasedRegressor(Ridge(1e-9), random_state=0).fit(np.c_[x, x], y)
    frame = model.predict_dist(np.c_[x, x][:20]).to_frame()
    assert np.isfinite(frame.to_numpy(float)).all()
    assert np.all(np.abs(frame["median"] - y[:20]) <= np.ptp(y) + 1e-4)
    with pytest.warns(bp.DataNotice, match="unlike all the training rows"):
        far = model.predict_dist([[1e6, 1e6]]).to_frame()
    assert np.isfinite(far.to_numpy(float)).all()
    assert far["far"].item()


def test_bounds_and_log_scale(data):
    X, y = data[0][:300], np.exp(data[1][:300] / 3)
    options = {"bounds": (0, None), "label_scale": "log", "point": "median", "random_state": 0}
    model = bp.DebiasedRegressor(KNeighborsRegressor(20), **options).fit(X, y)
    assert model.predict_dist(X[:20]).log_prob(-0.1).max() == -np.inf
    np.testing.assert_allclose(3 * np.log(model.predict([[4.0], [6.0]])), [4, 6], atol=0.7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimator": LogisticRegression()}, ValueError, "is a classifier"),
        ({"estimator": Ridge(), "cv": "prefit"}, NotFittedError, "needs a fitted Ridge"),
        ({"cv": [(np.arange(2, 60), np.arange(2))]}, ValueError, "tests 2 rows"),
        ({"target": "flat"}, ValueError, "target must be"),
        ({"bounds": (4, 6)}, ValueError, "bounds"),
    ],
)
def test_bad_arguments_are_refused(data, options, error, message):
    with pytest.raises(error, match=message):
        bp.DebiasedRegressor(**options).fit(*data)


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
@parametrize_with_checks([bp.DebiasedRegressor(Ridge(), inference="map", cv=2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
