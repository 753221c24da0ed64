import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit

import bpd_prob as bp
from bpd_prob import analysis

BLR = bp.BLR(n_landmarks=8, random_state=0)


def test_out_of_fold_predictions_are_those_of_refits_in_the_original_order(bags):
    X, y = bags
    cv = KFold(3, shuffle=True, random_state=1)
    dist = analysis.cross_predict(BLR, X, y, cv=cv).dist()
    frame, quantiles = dist.to_frame(), dist.quantile([0.1, 0.8])
    for train, test in cv.split(y):
        alone = clone(BLR).fit(X[train], y[train]).predict_dist(X[test])
        pd.testing.assert_frame_equal(frame.iloc[test], alone.to_frame(), check_index_type=False)
        np.testing.assert_allclose(quantiles[:, test], alone.quantile([0.1, 0.8]))
        np.testing.assert_allclose(dist.log_prob(y)[test], alone.log_prob(y[test]))
        np.testing.assert_allclose(dist.cdf(y)[test], alone.cdf(y[test]))
    assert np.all(np.abs(dist.sample(400, 0).mean(axis=0) - dist.mean()) < dist.std() / 4)


def test_labels_and_groups_are_matched_by_id(bags):
    X = bp.Bags([bags[0][i] for i in range(60)], ids=[f"bag {i}" for i in range(60)])
    y, groups = pd.Series(bags[1][:60], X.ids), pd.Series(np.arange(60) // 10, X.ids)
    found = analysis.cross_predict(BLR, X, y[::-1], cv=3, groups=groups.sample(60, random_state=0))
    np.testing.assert_array_equal(found.y, y)
    assert all(set(np.bincount(test // 10)) <= {0, 10} for test in found.tests)
    assert "6 groups" in found.split


def test_held_out_predictions_pickle(bags):
    dist = analysis.cross_predict(BLR, bags[0][:40], bags[1][:40], cv=2).dist()
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(dist)).to_frame(), dist.to_frame())


@pytest.mark.parametrize("kind", ["copies", "entities"])
def test_repeated_rows_are_held_out_together_without_being_asked(kind):
    rng, source = np.random.default_rng(0), np.tile(np.arange(60), 4)
    X, y = rng.normal(size=(60, 2))[source], rng.normal(size=60)[source]
    X += 0.01 * rng.normal(size=X.shape) * (kind == "entities")
    found = analysis.cross_predict(bp.BayesianPD(n_components=1), X, y, cv=3)
    assert all(set(np.bincount(source[test])) <= {0, 4} for test in found.tests)
    assert "60 groups of repeated rows" in found.split
    assert found.pit().effective_count == pytest.approx(60, rel=0.25)
    leaky = analysis.cross_predict(bp.BayesianPD(n_components=1), X, y, cv=KFold(2))
    assert "flattered by 240 rows" in leaky.split


def test_each_fit_gets_its_groups_weights_and_label_errors(make_bags):
    (X, y), rng = make_bags(60, 0), np.random.default_rng(1)
    given = {"groups": np.arange(60) // 3, "sample_weight": rng.uniform(0.2, 3, 60)}
    given["label_std"] = rng.uniform(0, 0.3, 60)
    found = analysis.cross_predict(BLR, X, y, cv=2, **given)
    train, test = found.tests
    alone = clone(BLR).fit(X[train], y[train], **{name: v[train] for name, v in given.items()})
    np.testing.assert_allclose(found.point()[test], alone.predict(X[test]), atol=1e-6)


def test_a_whole_weight_scores_like_repeating_the_row(fitted):
    model, X, y = fitted("BayesianPD")
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    at = np.repeat(np.arange(len(y)), weights)
    weighted = analysis.held_out(model, X, y, sample_weight=weights).metrics()
    repeated = analysis.held_out(model, X.iloc[at], y.iloc[at]).metrics()
    pd.testing.assert_frame_equal(weighted, repeated, rtol=0.02)


def test_coverage_allows_for_known_errors_of_the_labels(make_bags, fitted):
    X, y = make_bags(600, 1)
    errors = np.resize([0.0, 1.5], 600)
    measured = np.random.default_rng(2).normal(y, errors)
    blind, told = (
        analysis.held_out(fitted("BDR")[0], X, measured, label_std=std).value("coverage")
        for std in (None, errors)
    )
    assert blind < 0.75
    assert told == pytest.approx(0.9, abs=0.04)


def test_rows_that_are_never_held_out_are_left_out(bags):
    found = analysis.cross_predict(BLR, *bags, cv=TimeSeriesSplit(2))
    assert found.index.tolist() == list(range(80, 240))
    assert len(found.dist()) == len(found.y) == len(found.sizes) == 160
    assert "TimeSeriesSplit" in found.split


def test_vector_labels_keep_their_names(bags):
    X, y = bags
    found = analysis.cross_predict(BLR, X, pd.DataFrame({"up": y, "down": -2 * y}), cv=2)
    assert "down_mean" in found.dist().to_frame()
    assert np.isfinite(found.calibration().to_numpy()).all()
    assert found.value("rmse") < 1.5


def test_metrics_score_distributions_under_the_training_prior(fitted):
    model, X, y = fitted("BayesianPD")
    table = analysis.held_out(model, X, y).metrics()
    train, errors = model.predict_dist(X, "train"), np.abs(model.predict(X) - y)
    assert table.at["nll", "value"] == pytest.approx(bp.metrics.nll(y, train))
    assert table.at["mae", "value"] == pytest.approx(errors.mean())
    for name in ("rmse", "balanced_mae", "balanced_rmse"):
        expected = getattr(bp.metrics, name)(y, model.predict(X))
        assert table.at[name, "value"] == pytest.approx(expected)
    assert table.at["coverage", "value"] == pytest.approx(bp.metrics.coverage(y, train))
    assert table.at["mae", "std_error"] == pytest.approx(errors.sem(), rel=0.15)


def test_debiasing_trades_plain_error_for_balanced_error():
    rng = np.random.default_rng(0)
    y = rng.normal(size=9000)
    X = y[:, None] + 0.7 * rng.normal(size=(9000, 1))
    model = bp.BayesianPD(n_components=1).fit(X[:1000], y[:1000])
    table = analysis.held_out(model, X[1000:], y[1000:]).debiasing()
    assert table.at["balanced_mae", "change"] < 0 < table.at["mae", "change"]
    np.testing.assert_allclose(table["change"], table["balanced"] - table["train"])
    assert "Use it if" in repr(table)


def test_calibration_finds_the_sizes_where_a_model_is_overconfident(fitted, make_bags):
    test = make_bags(900, 1)
    blr, bdr = (analysis.held_out(fitted(n)[0], *test).calibration("size") for n in ("BLR", "BDR"))
    assert blr.index.tolist() == ["2", "8", "50", "all"]
    assert blr.at["2", "coverage"] < 0.83 < 0.95 < blr.at["50", "coverage"]
    assert "too narrow where the bag size is 2," in blr.notes[-1]
    assert np.all(np.abs(bdr["coverage"] - 0.9) < 4 * bdr["coverage_se"])


def test_notes_are_escaped_in_html():
    assert "<b>" not in analysis.Findings.of(pd.DataFrame({"<b>": [1]}), ["<b>"])._repr_html_()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cv": 1}, ValueError, "cv=1 folds"),
        ({"cv": 3, "groups": [0, 1] * 120}, ValueError, "of 2 groups"),
        ({"groups": [0, 1]}, ValueError, "needs 240"),
        ({"cv": RepeatedKFold()}, ValueError, "more than once"),
        ({"model": Ridge()}, TypeError, "DebiasedRegressor"),
    ],
)
def test_bad_arguments_are_named(bags, options, error, message):
    with pytest.raises(error, match=message):
        analysis.cross_predict(**{"model": BLR, "X": bags[0], "y": bags[1], **options})
