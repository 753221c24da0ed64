import numpy as np
import pytest
from scipy import optimize, stats

from bpd_models.basis import RowSpace
from bpd_models.initial_fit import WeightedLabels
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


def dense_log_marginal(x, y, precision, noise, scale, wide=1e4):
    covariance = wide**2 + scale**2 * x @ x.T + np.diag(noise**2 / precision)
    return stats.multivariate_normal(cov=covariance).logpdf(y) - stats.norm(0, wide).logpdf(0)


def test_posterior_and_marginal_likelihood_equal_the_dense_formulas(problem):
    x, y, precision = problem
    ridge = Ridge.fit(x, y, precision, noise=0.8, weight_scale=0.5)
    mean, covariance = dense_posterior(*problem, 0.8, 0.5)
    new = np.column_stack([np.ones(3), 2 * x[:3]])
    np.testing.assert_allclose(ridge.predict(new[:, 1:]), new @ mean)
    np.testing.assert_allclose(ridge.variance(new[:, 1:]), np.diag(new @ covariance @ new.T))
    expected = dense_log_marginal(*problem, 0.8, 0.5, wide=1e3)
    assert ridge.log_marginal_likelihood == pytest.approx(expected, abs=1e-4)

    _, weights = ridge.sample(20_000, np.random.default_rng(1))
    np.testing.assert_allclose(np.cov(weights.T), covariance[1:, 1:], atol=0.05 * 0.5**2)


@pytest.mark.parametrize("fixed", [{}, {"noise": 0.7}, {"weight_scale": 0.3}])
def test_free_scales_maximise_the_marginal_likelihood(problem, fixed):
    def loss(logs):
        scales = dict(zip(("noise", "weight_scale"), np.exp(logs), strict=True)) | fixed
        return -Ridge.fit(*problem, **scales).log_marginal_likelihood

    best = optimize.minimize(loss, np.zeros(2), method="Nelder-Mead")
    assert Ridge.fit(*problem, **fixed).log_marginal_likelihood >= -best.fun - 1e-4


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


def test_label_columns_are_separate_regressions(problem):
    x, y, precision = problem
    labels = np.column_stack([y, np.sin(y)])
    both = Ridge.fit(x, labels, precision)
    for column, label in enumerate(labels.T):
        alone = Ridge.fit(x, label, precision)
        np.testing.assert_allclose(
            both.held_out_residuals(x, labels, precision)[0][:, column],
            alone.held_out_residuals(x, label, precision)[0],
            atol=1e-5,
        )


def test_a_whole_weight_is_the_row_repeated(problem):
    counts = np.arange(len(problem[1])) % 3 + 1
    # With more features than rows, repeats would have the marginal likelihood choose no noise.
    fixed = {} if len(counts) > problem[0].shape[1] else {"noise": 0.8}
    weighted = Ridge.fit(*problem, row_weights=counts, **fixed)
    repeated = Ridge.fit(*(np.repeat(part, counts, axis=0) for part in problem), **fixed)
    for name in ("intercept", "weights", "noise", "spectrum", "log_marginal_likelihood"):
        np.testing.assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-4)


@pytest.mark.parametrize("sizes", [(1, 2, 3), (9, 2, 1), None])
def test_residuals_of_weighted_groups_equal_refitting(problem, sizes):
    x, y, precision = problem
    n, scales = len(y), {"noise": 0.8, "weight_scale": 0.5}
    y, weights = np.column_stack([y, np.sin(y)]), np.linspace(0.5, 2, n)
    groups = np.repeat(np.arange(n), np.resize(sizes or 1, n))[:n][np.arange(n) * 7 % n]
    residuals, inflation = Ridge.fit(
        x, y, precision, row_weights=weights, **scales
    ).held_out_residuals(x, y, precision, row_weights=weights, groups=sizes and groups)
    for group in range(3):
        out = groups == group
        rest = Ridge.fit(x[~out], y[~out], precision[~out], row_weights=weights[~out], **scales)
        np.testing.assert_allclose(residuals[out], y[out] - rest.predict(x[out]))
        expected = 1 + precision[out, None] * rest.variance(x[out]) / 0.8**2
        np.testing.assert_allclose(inflation[out], expected)


@pytest.mark.parametrize("correlation", [0.0, 0.3, 0.9])
def test_groups_are_discounted_by_their_design_effect(correlation):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(400), 6)
    x = rng.normal(size=(400, 3))[groups] + rng.normal(size=(2400, 3))
    shared, own = rng.normal(size=400)[groups], rng.normal(size=2400)
    y = x[:, 0] + correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    weights = WeightedLabels(y, np.ones(2400), groups).discounted(x).weights
    # The correlation's standard error is at most 0.025.
    np.testing.assert_allclose((1 / weights - 1) / 5, correlation, atol=0.06)


def test_the_row_space_gives_the_posterior_of_all_the_columns():
    rng = np.random.default_rng(0)
    x, new, y = rng.normal(size=(30, 520)), rng.normal(size=(5, 520)), rng.normal(size=30)
    space, scales = RowSpace.fit(x), {"noise": 0.8, "weight_scale": 0.1}
    ridge = Ridge.fit(space.transform(x), y, **scales)
    mean, covariance = dense_posterior(x, y, np.ones(30), 0.8, 0.1)
    design, few = np.column_stack([np.ones(5), new]), space.transform(new)
    assert few.shape[1] < 70
    np.testing.assert_allclose(ridge.predict(few), design @ mean)
    np.testing.assert_allclose(ridge.variance(few), np.diag(design @ covariance @ design.T))


def test_leaving_rows_out_equals_the_dense_fit_to_the_others(problem):
    x, y, precision = problem
    ridge = Ridge.fit(x, y, precision, noise=0.8, weight_scale=1.3)
    expected = dense_posterior(x[5:], y[5:], precision[5:], 0.8, 1.3)[0]
    intercept, weights = ridge.without(x[:5], y[:5], precision[:5])
    np.testing.assert_allclose(np.r_[intercept - ridge.basis.centre @ weights, weights], expected)
