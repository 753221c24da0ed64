import numpy as np
import pytest
from scipy import optimize, stats

from bpd_models.ridge import Ridge


@pytest.fixture(params=[(40, 4), (12, 20)], ids=["tall", "wide"])
def problem(request):
    rng = np.random.default_rng(0)
    n, d = request.param
    x, precision = rng.normal(1.0, 1.0, (n, d)), rng.uniform(0.5, 2.0, n)
    return x, 1.0 + x[:, 0] + rng.normal(size=n) / np.sqrt(precision), precision


def dense_posterior(x, y, precision, noise, scale):
    design = np.column_stack([np.ones(len(x)), x])
    prior = np.diag([0.0] + [scale**-2] * x.shape[1])
    covariance = np.linalg.inv(design.T * precision @ design / noise**2 + prior)
    return covariance @ (design.T * precision) @ y / noise**2, covariance


def dense_log_evidence(x, y, precision, noise, scale, wide=1e4):
    covariance = wide**2 + scale**2 * x @ x.T + np.diag(noise**2 / precision)
    return stats.multivariate_normal(cov=covariance).logpdf(y) - stats.norm(0, wide).logpdf(0)


def test_posterior_and_evidence_equal_the_dense_formulas(problem):
    x, y, precision = problem
    ridge = Ridge.fit(x, y, precision, noise=0.8, weight_scale=0.5)
    mean, covariance = dense_posterior(*problem, 0.8, 0.5)
    new = np.column_stack([np.ones(3), 2 * x[:3]])
    np.testing.assert_allclose(ridge.predict(new[:, 1:]), new @ mean)
    np.testing.assert_allclose(ridge.variance(new[:, 1:]), np.diag(new @ covariance @ new.T))
    expected = dense_log_evidence(*problem, 0.8, 0.5, wide=1e3)
    assert ridge.log_evidence == pytest.approx(expected, abs=1e-4)

    _, weights = ridge.sample(20_000, np.random.default_rng(1))
    np.testing.assert_allclose(np.cov(weights.T), covariance[1:, 1:], atol=0.05 * 0.5**2)


@pytest.mark.parametrize("fixed", [{}, {"noise": 0.7}, {"weight_scale": 0.3}])
def test_free_scales_maximise_the_evidence(problem, fixed):
    def loss(logs):
        scales = dict(zip(("noise", "weight_scale"), np.exp(logs), strict=True)) | fixed
        return -Ridge.fit(*problem, **scales).log_evidence

    best = optimize.minimize(loss, np.zeros(2), method="Nelder-Mead")
    assert Ridge.fit(*problem, **fixed).log_evidence >= -best.fun - 1e-4


def test_held_out_residuals_equal_refitting(problem):
    x, y, precision = problem
    scales = {"noise": 0.8, "weight_scale": 0.5}
    residuals, inflation = Ridge.fit(*problem, **scales).held_out_residuals(*problem)
    for i in range(5):
        refitted = Ridge.fit(*(np.delete(part, i, axis=0) for part in problem), **scales)
        assert residuals[i] == pytest.approx(y[i] - refitted.predict(x[[i]])[0])
        assert inflation[i] == pytest.approx(
            1 + precision[i] * refitted.variance(x[[i]])[0] / 0.8**2
        )


def test_scores_of_useless_features_do_not_leak_the_label():
    y = np.random.default_rng(0).normal(size=30)
    x = np.ones((30, 2))
    np.testing.assert_allclose(Ridge.fit(x, y).leave_one_out(x, y), y.mean())


def test_label_columns_are_separate_regressions(problem):
    x, y, precision = problem
    labels = np.column_stack([y, np.sin(y)])
    both = Ridge.fit(x, labels, precision)
    for column, label in enumerate(labels.T):
        alone = Ridge.fit(x, label, precision)
        np.testing.assert_allclose(
            both.leave_one_out(x, labels, precision)[:, column],
            alone.leave_one_out(x, label, precision),
            atol=1e-5,
        )
