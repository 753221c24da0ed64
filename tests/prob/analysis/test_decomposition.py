import re

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob import analysis


def test_the_parts_add_up_to_the_predictive_variance(each):
    model, X, _ = each
    parts = analysis.decompose(model, X[:30])
    assert (parts >= 0).all().all()
    np.testing.assert_allclose(parts.drop(columns="total").sum(axis=1), parts["total"])
    np.testing.assert_allclose(parts["total"], model.predict_dist(X[:30]).std() ** 2, rtol=1e-6)


def test_bdr_agrees_with_monte_carlo_over_weights_embeddings_and_labels(fitted):
    model, X, _ = fitted("BDR")
    rng, draws, posterior = (
        np.random.default_rng(0),
        model.posterior_.thinned(200),
        model.fitted_.design.shrinkage,
    )
    rows, found = model.fitted_.rows(X[:3], "cpu"), analysis.decompose(model, X[:3])
    for i, size in enumerate(rows["size"]):
        covariance = posterior.loadings / (1 + size * posterior.spectrum) @ posterior.loadings.T
        embeddings = rng.multivariate_normal(rows["features"][i], covariance, (200, 4000))
        given = draws["intercept"][:, None] + np.einsum("sed,sd->se", embeddings, draws["weights"])
        y = rng.normal(given, draws["noise"][:, None])
        parts = [np.var(y - given), given.mean(axis=1).var(), given.var(axis=1).mean(), y.var()]
        np.testing.assert_allclose(
            found.iloc[i], model.labels_.scale**2 * np.array(parts), rtol=0.06
        )


@pytest.mark.parametrize("name", ["BDR", "BagRegressor"])
def test_the_parts_are_near_those_of_the_process_that_made_the_data(fitted, name):
    model, X, _ = fitted(name)
    parts = analysis.decompose(model, X[:90]).groupby(X.sizes[:90]).mean()
    # A variance from 80 bags has a standard error of 16%, and the first stage adds a little.
    np.testing.assert_allclose(parts["label_noise"], 0.3**2, rtol=0.6)
    np.testing.assert_allclose(parts["bag_sampling"], 1 / (1 + parts.index), rtol=0.45)


def test_weights_agree_with_labels_simulated_from_each_draw(fitted):
    model, X, _ = fitted("BayesianPD")
    dist, rng = model.predict_dist(X[:2]), np.random.default_rng(0)
    likelihood, found = dist.likelihood(slice(0, 2)), analysis.decompose(model, X[:2])
    y = dist.scale * np.stack([likelihood.sample(rng) for _ in range(4000)])
    within = y.var(axis=0).mean(axis=0)
    between = y.mean(axis=0).var(axis=0) - within / 4000
    np.testing.assert_allclose(found["total"] - found["weights"], within, rtol=0.03)
    np.testing.assert_allclose(found["weights"], between, rtol=0.25)


def many_features(kind, n, seed):
    """Rows, or bags of 20 samples, with a label that depends on each of five features."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 5))
    y = X.sum(axis=1) / 2 + 0.3 * rng.normal(size=n)
    if kind is bp.DebiasedRegressor:
        return X, y + np.sin(2 * X[:, 0])
    return bp.Bags.from_rows(rng.normal(X.repeat(20, axis=0), 0.5), np.full(n, 20)), y


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
@pytest.mark.parametrize("kind", [bp.BLR, bp.BagRegressor, bp.DebiasedRegressor])
def test_more_examples_help_when_that_is_said(kind):
    X, y = many_features(kind, 300, 0)

    def fit(n):
        model = kind(target="train", random_state=0).fit(*many_features(kind, n, n))
        dist = model.predict_dist(X)
        sd, error = np.sqrt(np.mean(dist.std() ** 2)), bp.metrics.rmse(y, dist.mean())
        return analysis.decompose(model, X), np.array([sd, error])

    most = fit(1500)[1]
    for n in (30, 400):
        parts, now = fit(n)
        said, (sd_cut, error_cut) = (
            1 - np.sqrt(1 - parts.attrs["shares"]["weights"]),
            1 - most / now,
        )
        assert said < max(sd_cut, error_cut) + 0.15
        # The notes warn that a first stage's error is underestimated from few examples.
        if n > 100 or kind is bp.BLR:
            assert said > min(sd_cut, error_cut) - 0.15
        if re.search("more (bags|rows) could cut", parts.notes[-1]):
            assert min(sd_cut, error_cut) > 0.03
        else:
            assert n == 400
            assert error_cut < 0.1


def test_bigger_bags_help_as_much_as_is_said(fitted, make_bags):
    for name in ("BDR", "BagRegressor"):
        model, (small, y), (large, z) = fitted(name)[0], make_bags(400, 1, 2), make_bags(400, 1, 50)
        said = 1 - np.sqrt(1 - analysis.decompose(model, small).attrs["shares"]["bag_sampling"])
        errors = bp.metrics.rmse(z, model.predict(large)), bp.metrics.rmse(y, model.predict(small))
        assert said == pytest.approx(1 - errors[0] / errors[1], abs=0.12)


def test_the_advice_follows_the_data(fitted, make_bags):
    model = fitted("BDR")[0]
    small, large = (analysis.decompose(model, make_bags(20, 1, size)[0]) for size in (2, 3000))
    assert "bigger bags could cut" in small.notes[-1]
    assert "bigger bags would change little" in large.notes[-1]
    X, y = make_bags(8, 0, 200)
    assert "more bags could cut" in repr(analysis.decompose(bp.BLR(random_state=0).fit(X, y), X))


def test_a_model_gives_no_advice_on_what_it_cannot_see(fitted):
    model, X, _ = fitted("RBFNetwork")
    *caveats, verdict = analysis.decompose(model, X).notes
    assert len(caveats) == 2
    assert "bags" not in verdict


@pytest.mark.parametrize(
    "model",
    [bp.BLR(n_landmarks=5), bp.BagRegressor(nonlinear=False), bp.BayesianPD(n_components=1)],
)
def test_vector_labels(model, make_bags):
    X, y = make_bags(60, 0, 10)
    X = np.array([X[i].mean() for i in range(60)]) if isinstance(model, bp.BayesianPD) else X
    noise = np.random.default_rng(0).normal(size=60)
    model.set_params(random_state=0, target="train")
    model.fit(X, pd.DataFrame({"up": y, "down": 5 * noise - 10 * y}))
    total = analysis.decompose(model, X[:5])["total"]
    assert total.columns.tolist() == ["up", "down"]
    np.testing.assert_allclose(total, model.predict_dist(X[:5]).std() ** 2, rtol=1e-6)
    slopes = analysis.sample_function(model, X, points=5).groupby("label")["mean"].nth(3)
    assert slopes.iloc[0] > 0 > slopes.iloc[1]
    assert "down sd" in analysis.posterior_predictive(model, 20).table.index
