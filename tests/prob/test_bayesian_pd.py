"""`BayesianPD` recovers the evidence from imbalanced labels, by every method and engine."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpd_prob as bp
from bpd_prob.datasets import make_imbalanced_linear, make_imbalanced_nonlinear

pytestmark = pytest.mark.filterwarnings("ignore:About .* are unlike")

METHODS = ("gai", "bmc", "bni")
X, Y = make_imbalanced_linear(distribution="exponential", skew="low", random_state=0)
OPEN = -np.inf, np.inf
ENDS = pd.DataFrame({"x": [0.0, 10.0]})


@pytest.fixture(scope="module")
def model():
    return bp.BayesianPD().fit(X, Y)


def noise_of(model):
    return model.labels_.scale * model.posterior_.draws["noise"].mean(axis=(0, 1))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_recovers_the_line_and_the_noise(method):
    # The slope's standard error is 0.014 here, and least squares gives half of it.
    X, y = make_imbalanced_linear(8000, distribution="exponential", skew="low", random_state=1)
    model = bp.BayesianPD(method, bounds=OPEN).fit(X, y)
    assert np.diff(model.predict(ENDS))[0] / 10 == pytest.approx(1, abs=0.05)
    assert noise_of(model) == pytest.approx(1, abs=0.05)


def test_the_optimum_is_that_of_the_papers_loss():
    model = bp.BayesianPD(noise=1.0, bounds=OPEN, inference="map").fit(X, Y)
    shift, scale, x = model.labels_.shift, model.labels_.scale, X["x"].to_numpy()
    prior = model.problem_.data["label_prior"].standardised(-shift / scale, 1 / scale)
    assert (prior.mean, prior.std) == pytest.approx((Y.mean(), Y.std(ddof=0)))

    def loss(line):
        pred = line[0] + line[1] * x
        overlaps = stats.norm.pdf(
            pred[:, None], prior.means[:, 0], np.sqrt(prior.variances[:, 0] + 1)
        )
        return np.sum(np.log(overlaps @ prior.weights) - stats.norm.logpdf(Y, pred))

    line = optimize.minimize(loss, [0, 1]).x
    np.testing.assert_allclose(model.predict(ENDS), line[0] + line[1] * ENDS["x"], atol=0.02)


@pytest.mark.parametrize("engine", ["map", "svi", bp.NUTS(draws=1500, chains=2)])
def test_the_engines_agree(model, engine):
    other = model.refit(engine)
    assert other.posterior_.diagnostics.converged
    np.testing.assert_allclose(other.predict(ENDS), model.predict(ENDS), atol=0.2)
    if engine != "map":
        spreads = [fit.posterior_.draws["weights"].std() for fit in (other, model)]
        assert spreads[0] == pytest.approx(spreads[1], rel=0.25)


def test_intervals_cover_under_each_target(model):
    rng = np.random.default_rng(0)
    targets = {
        "train": rng.exponential(size=1500),
        bp.priors.Uniform(2, 5): rng.uniform(2, 5, 1500),
    }
    for target, y in targets.items():
        dist = model.predict_dist(pd.DataFrame({"x": rng.normal(y)}), target)
        assert 0.86 < np.mean(np.abs(dist.cdf(y) - 0.5) < 0.45) < 0.94


@pytest.mark.parametrize("method", METHODS)
def test_vector_labels_in_unequal_units(method, tmp_path):
    X, y = make_imbalanced_linear(600, dim=2, skew="low", random_state=0)
    units, corners = np.array([1.0, 100.0]), np.array([[2.0, 2.0], [2.0, -2.0]])
    model = bp.BayesianPD(method).fit(X, y * units)
    np.testing.assert_allclose(model.predict(corners) / units, corners, atol=0.5)
    np.testing.assert_allclose(noise_of(model) / units, 1, atol=0.15)
    assert np.isfinite(model.predict_dist(X[:5], "train").to_frame()["y2_upper"]).all()
    model.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    np.testing.assert_array_equal(loaded.predict(corners), model.predict(corners))


def test_vector_noise_can_be_shared_or_fixed():
    X, y = make_imbalanced_linear(300, dim=2, skew="low", random_state=0)
    shared = noise_of(bp.BayesianPD(shared_noise=True).fit(X, y * [1, 2]))
    assert shared[0] == pytest.approx(shared[1])
    np.testing.assert_allclose(noise_of(bp.BayesianPD(noise=[1, 2]).fit(X, y * [1, 2])), [1, 2])


def test_kernel_features_follow_a_curve_that_a_line_cannot():
    X, y = make_imbalanced_nonlinear(function="log", random_state=0)
    test, truth = make_imbalanced_nonlinear(function="log", test=True, random_state=1)
    inside = truth.between(2.5, 7.5)
    curved, straight = (
        np.mean(
            (bp.BayesianPD(kernel=kernel, n_landmarks=20).fit(X, y).predict(test) - truth)[inside]
            ** 2
        )
        for kernel in ("rbf", None)
    )
    assert curved < min(0.08, straight / 2)


def test_a_gpytorch_kernel_gives_the_same_fit_as_the_stock_one():
    import gpytorch

    kernel = gpytorch.kernels.RBFKernel()
    kernel.lengthscale = 1.0
    options = {"n_landmarks": 8, "length_scale": 2.0, "inference": "map"}
    own, stock = (bp.BayesianPD(kernel=k, **options).fit(X[:300], Y[:300]) for k in (kernel, "rbf"))
    np.testing.assert_allclose(own.predict(X[:20]), stock.predict(X[:20]), atol=1e-3)


def test_bounds_and_the_log_scale_shape_the_predictions():
    model = bp.BayesianPD(bounds=(0, None)).fit(X, Y)
    far = pd.DataFrame({"x": [-30.0, 30.0]})
    low, high = model.predict(far)
    assert 0 < low < 0.1
    assert high == pytest.approx(30, rel=0.15)
    middle = X[:1] * 0 + 2
    flat = model.predict(middle)
    assert model.set_params(label_scale="log").predict(middle) < flat - 0.3


def test_tables_with_text_and_blanks():
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b"], len(Y))
    table = pd.DataFrame(
        {"x": X["x"].mask(rng.random(len(Y)) < 0.05) + 2 * (group == "b"), "g": group}
    )
    model = bp.BayesianPD().fit(table, Y)
    with pytest.warns(UserWarning, match="never saw"):
        pred = model.predict(pd.DataFrame({"g": ["a", "b", "new"], "x": [3.0, 5.0, None]}))
    np.testing.assert_allclose(pred[:2], 3, atol=0.4)
    assert np.isfinite(pred[2])
    with pytest.raises(ValueError, match="categories"):
        model.to_torch()


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_refitted_head_equals_the_model_and_leaves_torch_alone(outputs):
    import torch

    rng = np.random.default_rng(0)
    y = rng.normal(50, 10, (400, outputs))
    features = torch.tensor(y @ rng.normal(size=(outputs, 12)) + 20 * rng.normal(size=(400, 12)))
    model, state = bp.refit_head(features.float(), torch.tensor(y)), torch.get_rng_state()
    layer = model.to_torch()
    expected = model.predict(features.numpy()).reshape(y.shape)
    np.testing.assert_allclose(layer(features.float()).detach(), expected, rtol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


def test_summary_arviz_and_files(model, tmp_path):
    summary = model.summary()
    assert summary["Model"]["target"] == "balanced: flat from 0 to inf"
    assert "HalfNormal" in summary["Priors"]["noise"]
    pointwise = model.to_arviz()["log_likelihood"]["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(
        pointwise[:50], model.predict_dist(X[:50], "train").log_prob(Y[:50]), atol=0.05
    )
    model.save(tmp_path / "model.bpd")
    np.testing.assert_array_equal(bp.load(tmp_path / "model.bpd").predict(X), model.predict(X))


@parametrize_with_checks([bp.BayesianPD(inference="map")])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
