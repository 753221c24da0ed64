import numpy as np
import pytest
from scipy import stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

import bpd_prob as bp
from bpd_prob import analysis
from bpd_prob.analysis.comparison import _likeness_to_nuts
from bpd_prob.analysis.shared_fits import engine_groups, named_models


def test_models_are_ranked_with_paired_errors(bags):
    models = {"blr": bp.BLR(n_landmarks=8), "shrinkage": bp.Shrinkage(n_landmarks=8)}
    table = bp.compare(models, *bags, cv=3)
    held = [analysis.cross_predict(models[name], *bags, cv=3) for name in table.index]
    best, other = (-each.dist().log_prob(bags[1]) for each in held)
    assert table.index.tolist() == ["shrinkage", "blr"]
    np.testing.assert_allclose(table["nll"], [best.mean(), other.mean()])
    np.testing.assert_allclose(table["nll_se"], [0, stats.sem(other - best)], rtol=0.15)
    assert table["loo_nll"].isna().tolist() == [True, False]
    assert table.at["blr", "loo_given"] == "kernel"
    assert "3-fold cross-validation over 240 bags" in repr(table)
    assert table.attrs["verdict"].startswith("The least held-out NLL is that of shrinkage")
    assert not any(hasattr(model, "posterior_") for model in models.values())


def test_engines_share_their_landmarks_and_are_measured_against_nuts(make_bags, monkeypatch):
    prepare, calls = bp.BLR._prepare, []
    monkeypatch.setattr(bp.BLR, "_prepare", lambda *given: calls.append(1) or prepare(*given))
    model, engines = bp.BLR(n_landmarks=12, length_scale=1.5), ["nuts", "map", "laplace"]
    table = bp.compare(model, *make_bags(40, 0, sizes=20), engines=engines, cv=2)
    assert len(calls) == 3
    assert table.at["nuts", "r_hat"] < 1.01
    assert table.at["map", "sd_ratio"] == 0
    assert table.at["map", "prediction_sd_ratio"] == pytest.approx(1, abs=0.08)
    assert table.at["laplace", "mean_shift"] < 0.5
    assert "Laplace is enough" in table.attrs["verdict"]
    assert "MAP is enough for predictions here, but its parameters" in table.attrs["verdict"]
    overconfident = table.loc["laplace"].to_dict() | {"prediction_sd_ratio": 0.8}
    assert _likeness_to_nuts(overconfident) == "not enough"


def test_table_models_with_groups(fitted):
    _, X, y = fitted("DebiasedRegressor")
    models = [bp.BayesianPD(n_components=1), bp.DebiasedRegressor(Ridge())]
    table = bp.compare(models, X, y, cv=2, groups=np.arange(300) // 10)
    assert np.all(np.abs(table["nll"] - stats.norm.entropy()) < 0.25)
    assert table.at["DebiasedRegressor", "loo_given"] == "first stage, label prior"
    assert "30 groups" in table.attrs["split"]


def test_only_models_that_differ_in_inference_alone_share_a_fit():
    frozen = [FrozenEstimator(Ridge().fit([[0], [1]], [0, end])) for end in (1, 2)]
    learners = [Ridge(), Ridge(), Ridge(alpha=2), *frozen]
    models = [bp.DebiasedRegressor(learner) for learner in learners]
    models[1].set_params(inference="map")
    assert sorted(map(len, engine_groups(named_models(models, None, 0)))) == [1, 1, 1, 2]


def test_point_estimates_are_fitted_only_in_the_folds(make_bags, monkeypatch):
    fit, sizes = bp.Shrinkage.fit, []

    def recorded(model, X, y, **options):
        sizes.append(len(y))
        return fit(model, X, y, **options)

    monkeypatch.setattr(bp.Shrinkage, "fit", recorded)
    bp.compare(bp.Shrinkage(n_landmarks=3), *make_bags(30, 0), cv=2)
    assert sizes == [15, 15]


def test_probabilities_are_not_ranked_against_densities():
    rng = np.random.default_rng(0)
    y = rng.poisson(2.0, 80) * 1000.0
    X = list(rng.normal(y[:, None, None], 2000, (80, 5, 1)))
    bounds = {"atoms": None, "density": (-np.inf, np.inf)}
    models = {name: bp.RBFNetwork(n_landmarks=4, bounds=ends) for name, ends in bounds.items()}
    table = bp.compare(models, X, y, cv=2)
    assert table.attrs["ranked_by"] == "crps"
    assert table["crps"].is_monotonic_increasing
    assert "cannot be compared" in table.notes[-2]


def test_the_aggregate_model_is_compared_like_any_other():
    X, y = bp.datasets.make_vote_shares(60, sizes=40, random_state=0)
    models = {"aggregate": bp.AggregateRegressor(), "blr": bp.BLR(n_landmarks=1)}
    table = bp.compare(models, X, y["left"], cv=2, groups=np.arange(60) // 5)
    assert table.index[0] == "aggregate"
    assert table.at["aggregate", "loo_nll"] == pytest.approx(table.at["aggregate", "nll"], abs=0.4)


def test_names():
    named = named_models([bp.BLR(), bp.BLR()], ["closed_form", bp.NUTS()], 0)
    assert list(named) == ["BLR (closed_form)", "BLR (nuts)", "BLR 2 (closed_form)", "BLR 2 (nuts)"]


def test_bad_arguments_fail_before_any_fit(bags):
    with pytest.raises(ValueError, match="nothing to compare"):
        bp.compare({}, *bags)
    with pytest.raises(ValueError, match="inference must be"):
        bp.compare(bp.BLR(), *bags, engines=["gibbs"])


def test_distances_need_shared_landmarks(fitted):
    with pytest.raises(ValueError, match="refit"):
        analysis.posterior_distance(fitted("BLR")[0], fitted("BDR")[0])
