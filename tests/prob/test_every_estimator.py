"""Properties that hold for all seven estimators, on seeded random problems."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from threadpoolctl import threadpool_info, threadpool_limits

import bpd_prob as bp

BAG_MODELS = [
    bp.RBFNetwork(n_landmarks=8),
    bp.BLR(n_landmarks=8),
    bp.Shrinkage(n_landmarks=8),
    bp.BDR(n_landmarks=8, inference="laplace"),
    bp.BagRegressor(n_landmarks=8),
]
TABLE_MODELS = [bp.BayesianPD(), bp.DebiasedRegressor(Ridge())]


@pytest.fixture(scope="module", params=BAG_MODELS + TABLE_MODELS, ids=lambda m: type(m).__name__)
def case(request):
    rng = np.random.default_rng(len(repr(request.param)))
    y = rng.gamma(3.0, size=90)
    X = [rng.normal([label, 0.0], 1.0, (rng.integers(1, 12), 2)) for label in y]
    X = bp.Bags(X) if request.param in BAG_MODELS else np.array([x.mean(axis=0) for x in X])
    return clone(request.param).set_params(random_state=0).fit(X, y), X, y


TARGETS = ["train", "balanced", bp.priors.GaussianMixture([0.5, 0.5], [1.0, 5.0], [0.5, 2.0])]


@pytest.mark.parametrize("target", TARGETS, ids=["train", "balanced", "mixture"])
def test_density_cdf_quantiles_and_moments_agree(case, target):
    model, X, _ = case
    one = model.predict_dist(X[[3]], target)
    edges = np.linspace(*one.quantile([1e-5, 1 - 1e-5]).ravel(), 1001)
    grid = (edges[1:] + edges[:-1]) / 2
    mass = np.exp(model.predict_dist(X[[3] * 1000], target).log_prob(grid)) * np.diff(edges)
    assert mass.sum() == pytest.approx(1, abs=5e-3)
    assert mass[:400].sum() == pytest.approx(one.cdf(edges[400]).item(), abs=5e-3)
    assert np.average(grid, weights=mass) == pytest.approx(one.mean().item(), abs=5e-3)
    assert np.cov(grid, aweights=mass, ddof=0) == pytest.approx(one.std().item() ** 2, rel=0.02)
    dist = model.predict_dist(X[:20], target)
    for q in (0.01, 0.5, 0.9):
        assert dist.cdf(dist.quantile(q)) == pytest.approx(q, abs=1e-6)


def test_the_same_seed_gives_the_same_result(case):
    model, X, y = case
    assert np.array_equal(clone(model).fit(X, y).predict(X), model.predict(X))


def test_threads_that_predict_at_once_agree_and_leave_blas_alone(case):
    model, X, _ = case
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        before, alone = threadpool_info(), model.predict(X)
        assert all(np.array_equal(found, alone) for found in pool.map(model.predict, [X] * 8))
        assert threadpool_info() == before


@pytest.mark.parametrize("model", [*BAG_MODELS, bp.BayesianPD(kernel="rbf")], ids=repr)
def test_too_many_landmarks_are_refused_with_the_limit(model):
    X = np.random.default_rng(0).normal(size=(30, 4, 2))
    X, y = list(X) if model in BAG_MODELS else X[:, 0], X.mean(axis=(1, 2))
    with pytest.raises(ValueError, match="limit of 10,000"):
        clone(model).set_params(n_landmarks=10**5).fit(X, y)


@pytest.mark.parametrize("model", [*BAG_MODELS, *TABLE_MODELS, bp.AggregateRegressor()], ids=repr)
@pytest.mark.parametrize("inference", ["laplace", "svi", "nuts"])
@pytest.mark.parametrize("missing", ["torch", "JAX"])
def test_a_missing_device_is_found_before_the_data_are_read(model, inference, missing, monkeypatch):
    import jax

    gpus = {"torch": ("cuda", int(missing != "torch")), "JAX": jax.devices()[: missing != "JAX"]}
    monkeypatch.setattr("bpd_models.backend.arrays._torch_gpus", lambda: gpus["torch"])
    monkeypatch.setattr("bpd_inference.jax_runtime.gpus", lambda: gpus["JAX"])
    monkeypatch.setattr(type(model), "inputs", Mock(side_effect=ValueError("the data were read")))
    needed = {"JAX" if inference == "nuts" else "torch"} | (
        {"torch"} if model in BAG_MODELS else set()
    )
    with pytest.raises(
        ValueError, match=f"{missing}.* sees no" if missing in needed else "were read"
    ):
        clone(model).set_params(inference=inference, device="cuda").fit(None, None)


def test_a_gpu_fit_predicts_the_same_and_its_file_opens(case, cuda, tmp_path):
    model, X, y = case
    there = clone(model).set_params(device=cuda).fit(X, y)
    there.save(tmp_path / "model.bpd")
    mean, std = model.predict(X, return_std=True)
    assert np.all(np.abs(there.predict(X) - mean) < 0.2 * std)
    assert np.all(np.abs(bp.load(tmp_path / "model.bpd").predict(X) - mean) < 0.2 * std)


def test_predictions_do_not_follow_a_later_fit(case):
    model, X, y = case
    reused = clone(model).fit(X, y)
    dist = reused.predict_dist(X[:5])
    reused.fit(X[:60], -(y[:60] ** 2))
    assert dist.to_frame().equals(model.predict_dist(X[:5]).to_frame())


def test_a_saved_model_predicts_identically(case, tmp_path):
    model, X, _ = case
    model.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    assert loaded.predict_dist(X[:9]).to_frame().equals(model.predict_dist(X[:9]).to_frame())
    assert repr(loaded.summary()) == repr(model.summary())


def test_it_works_with_model_selection(case):
    model, X, y = case
    quick = clone(model).set_params(inference="map", target="train")
    assert cross_val_score(quick, X, y, cv=2).min() > 0.5
    search = GridSearchCV(quick, {"target": [bp.priors.Uniform(6, 8), "train"]}, cv=2, refit=False)
    assert search.fit(X, y).best_params_ == {"target": "train"}


def test_bad_input_is_named_and_loses_nothing(case):
    model, X, y = case
    before = model.predict(X[:3])
    with pytest.raises(NotFittedError):
        clone(model).predict(X)
    with pytest.raises(ValueError, match="89"):
        model.fit(X, y[1:])
    with pytest.raises(ValueError, match=r"NaN|nan|finite"):
        model.fit(X, np.r_[np.nan, y[1:]])
    assert np.array_equal(model.predict(X[:3]), before)
