import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpd_prob as bp
from bpd_models.backend import NUMPY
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
    np.testing.assert_allclose(parts["label_noise"], 0.3**2, rtol=0.45)
    np.testing.assert_allclose(parts["bag_sampling"], 1 / (1 + parts.index), rtol=0.45)


@pytest.mark.parametrize("name", ["BagRegressor", "BayesianPD", "DebiasedRegressor"])
def test_weights_agree_with_labels_simulated_from_each_draw(fitted, name):
    model, X, _ = fitted(name)
    dist, rng = model.predict_dist(X[:2]), np.random.default_rng(0)
    likelihood, found = dist.likelihood(slice(0, 2)), analysis.decompose(model, X[:2])
    y = dist.scale * np.stack([likelihood.sample(rng) for _ in range(4000)])
    within = y.var(axis=0).mean(axis=0)
    between = y.mean(axis=0).var(axis=0) - within / 4000
    np.testing.assert_allclose(found["total"] - found["weights"], within, rtol=0.03)
    np.testing.assert_allclose(found["weights"], between, rtol=0.25)


def test_bag_regressor_agrees_with_simulating_endless_bags_and_then_small_ones(fitted):
    model, X, _ = fitted("BagRegressor")
    model, rng = model.refit("map"), np.random.default_rng(0)
    draws, data = (
        model.posterior_.thinned(1),
        model.fitted_.constants | model.fitted_.rows(X[:6], "cpu"),
    )
    seen = model.program.likelihood(NUMPY, draws, data)
    endless = model.program.likelihood(NUMPY, draws, data | {"inverse_size": np.zeros(6)})
    noise, both = (each.scale[0] ** 2 * each.evidence.family.variance for each in (endless, seen))
    y = model.train_prior_.sample(400_000, 0)
    truth = seen.evidence.warp(NUMPY, model.labels_.standardise(y), seen.bends[0])
    for i, found in enumerate(analysis.decompose(model, X[:6])["label_noise"]):
        score = rng.normal(truth, np.sqrt(noise[i]))
        left = pd.Series(y).groupby(np.round(score / 0.02)).transform("var").fillna(0)
        weights = stats.norm.pdf(seen.loc[0, i], score, np.sqrt(both[i] - noise[i]))
        assert found == pytest.approx(np.average(left, weights=weights), rel=0.15)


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
