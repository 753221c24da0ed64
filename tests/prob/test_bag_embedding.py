"""`BagEmbedding`, and the textbook models that stand on it."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from numpyro.infer.util import log_density
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bpd_prob as bp
from bpd_models import textbook
from bpd_models.backend import numpyro_backend
from bpd_models.shrinkage.embeddings import ShrunkEmbeddings

X, Y = bp.datasets.make_gamma_bags(120, random_state=0)


@pytest.fixture(scope="module")
def embedding():
    return bp.BagEmbedding(n_landmarks=6, random_state=0).fit(X)


def test_transform_is_the_mean_of_the_kernel(embedding):
    design = embedding.design_
    for i in (0, 7):
        x = design.encoder.transform(X.samples(i))
        gaps = (x[:, None] - design.landmarks.points) / design.landmarks.length_scale
        expected = np.exp(-0.5 * np.sum(gaps**2, axis=-1)).mean(axis=0)
        np.testing.assert_allclose(embedding.transform(X)[i], expected, atol=1e-5)


def test_the_posterior_covers_what_an_endless_bag_would_give():
    rng = np.random.default_rng(0)
    whole = [rng.normal(centre, 1, (2000, 1)) for centre in rng.normal(0, 0.5, 600)]
    some = [bag[: rng.choice([5, 20, 80])] for bag in whole]
    embedding = bp.BagEmbedding(n_landmarks=6, random_state=0).fit(some)
    shrunk, weights = embedding.posterior(some), rng.normal(size=6)
    truth = embedding.transform(whole) @ weights
    scores = (shrunk.mean @ weights - truth) / np.sqrt(shrunk.variance(weights))
    for size in (5, 20, 80):
        inside = np.abs(scores[shrunk.size == size]) < 1.645
        assert inside.mean() == pytest.approx(0.9, abs=3.5 * np.sqrt(0.09 / len(inside)))
    raw = embedding.transform(some) @ weights
    assert np.mean((shrunk.mean @ weights - truth) ** 2) < 0.8 * np.mean((raw - truth) ** 2)


def test_the_variance_follows_the_weights_library_and_draws(embedding):
    shrunk, weights = embedding.posterior(X)[:9], np.random.default_rng(0).normal(size=(2, 6))
    expected = shrunk.variance(weights)
    assert expected.shape == (2, len(shrunk)) == (2, 9)
    tensor = torch.tensor(weights[0], dtype=torch.float32, requires_grad=True)
    np.testing.assert_allclose(shrunk.variance(tensor).detach(), expected[0], 1e-3)
    assert shrunk.variance(tensor).requires_grad
    np.testing.assert_allclose(jax.jit(jax.vmap(shrunk.variance))(weights), expected, 1e-3)
    with pytest.raises(ValueError, match="each of the 6 features"):
        shrunk.variance(np.ones(5))


@pytest.mark.parametrize(
    "options",
    [{}, {"representers": 4, "use_bag_size": True}, {"kernel": kernels.MaternKernel(1.5)}],
    ids=["default", "representers", "kernel"],
)
def test_with_labels_it_has_the_features_of_bdr(options):
    options = {"n_landmarks": 6, "random_state": 0} | options
    own, model = bp.BagEmbedding(**options).fit(X, Y), bp.Shrinkage(**options).fit(X, Y)
    features = model.problem_.data["features"] + model.fitted_.initial.basis.centre
    np.testing.assert_allclose(own.posterior(X).mean, features, atol=1e-10)
    assert own.transform(X).shape == (120, len(own.get_feature_names_out())) == features.shape


def test_counts_streams_and_dask_give_what_plain_samples_do(tmp_path):
    import dask.dataframe as dd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"bag": np.arange(300) // 10, "x": rng.normal(size=300), "n": rng.integers(1, 4, 300)}
    )
    plain = table.loc[table.index.repeat(table["n"]), ["bag", "x"]]
    plain.to_parquet(tmp_path / "plain.parquet", index=False)
    embedding = bp.BagEmbedding(n_landmarks=5, random_state=0)
    expected = embedding.fit(bags := bp.read_bags(plain, bag="bag")[0]).posterior(bags)
    for other, _ in (
        bp.read_bags(table, bag="bag", counts="n"),
        bp.read_bags(tmp_path / "plain.parquet", bag="bag", stream=True),
        bp.read_bags(dd.from_pandas(plain, 3), bag="bag"),
    ):
        np.testing.assert_allclose(embedding.posterior(other).mean, expected.mean, atol=1e-5)
        assert bp.BagEmbedding(n_landmarks=5).fit_transform(other).shape == (30, 5)
    weighted = embedding.posterior(bp.read_bags(table, bag="bag", weight="n")[0])
    assert weighted.size.max() <= 10 <= expected.size.min()


def test_it_is_a_step_of_a_pipeline():
    pipeline = make_pipeline(bp.BagEmbedding(n_landmarks=10, random_state=0), Ridge(1e-3))
    assert cross_val_score(pipeline, X, Y, cv=3).mean() > 0.3
    with pytest.raises(ValueError, match="pass y"):
        bp.BagEmbedding(learn=True).fit(X)


def test_a_model_of_ones_own_on_bags_is_explained_and_saved(tmp_path):
    features = bp.BagEmbedding(n_landmarks=6)
    model = bp.ModelRegressor(textbook.bdr, features, inference="laplace").fit(X, Y)
    parts = bp.analysis.decompose(model, X)
    assert (
        parts["bag_sampling"][X.sizes == 5].min()
        > 10 * parts["bag_sampling"][X.sizes == 1000].max()
    )
    np.testing.assert_allclose(parts["total"], model.predict_dist(X).std() ** 2)
    assert bp.analysis.influential_samples(model, X, int(np.argmin(X.sizes)))["influence"].any()
    assert np.ptp(bp.analysis.sample_function(model, X, points=4)["mean"]) > 1
    model.save(tmp_path / "own.bpd")
    np.testing.assert_array_equal(
        bp.load(tmp_path / "own.bpd", model=textbook.bdr).predict(X), model.predict(X)
    )


def test_a_pipeline_gives_a_model_the_empirical_embeddings_and_is_saved(tmp_path):
    features = make_pipeline(bp.BagEmbedding(n_landmarks=4, random_state=0), StandardScaler())
    model = bp.ModelRegressor(textbook.blr, features, inference="map").fit(X, Y)
    model.save(tmp_path / "blr.bpd")
    again = bp.load(tmp_path / "blr.bpd", model=textbook.blr)
    np.testing.assert_array_equal(again.predict(X), model.predict(X))


@pytest.mark.parametrize("name", ["blr", "bdr", "bayesian_pd"])
def test_a_textbook_model_has_its_fast_programs_log_density(name):
    rows = np.random.default_rng(0).normal(size=(120, 2)) + Y.to_numpy()[:, None]
    model = {
        "blr": lambda: bp.BLR(n_landmarks=5).fit(X, Y),
        "bdr": lambda: bp.BDR(n_landmarks=5, inference="laplace").fit(X, Y),
        "bayesian_pd": lambda: bp.BayesianPD().fit(rows, Y),
    }[name]()
    data, prefix = model.problem_.data, "train_" * (name == "bayesian_pd")
    inputs, plain = data["features"], partial(getattr(textbook, name), priors=data["priors"])
    if name == "bdr":
        inputs = ShrunkEmbeddings(inputs, data["size"], data["loadings"], data["spectrum"])
    elif name == "bayesian_pd":
        plain = partial(plain, label_prior=data["label_prior"])

    def both(draw):
        raw = {
            site: draw[site]
            for site in ("noise", "weight_scale", f"{prefix}intercept", f"{prefix}weights_raw")
        }
        gain = 1 + draw["noise"] ** 2 * bool(prefix)
        named = {site: draw[site] / gain for site in ("intercept", "weights")}
        fast = log_density(model.program, (numpyro_backend(), data), {}, raw)[0]
        return fast, log_density(plain, (inputs, data["y"]), {}, draw | named)[0]

    draws = model.posterior_.thinned(4)
    with jax.enable_x64():
        fast, slow = map(np.asarray, jax.jit(jax.vmap(both))(draws))
    # The fast program samples z = Qᵀ w √(e + 1/ρ²), which has this Jacobian.
    precision = (
        data["basis"].values + data["priors"].weights_std(draws["weight_scale"])[:, None] ** -2
    )
    np.testing.assert_allclose(fast + np.log(precision).sum(axis=1) / 2, slow, atol=1e-3)
