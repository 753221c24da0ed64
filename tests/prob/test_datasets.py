import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from bpd_prob import datasets


def test_gamma_bags_have_the_stated_sizes_and_moments():
    X, y = datasets.make_gamma_bags(200, small_share=0.1, random_state=0)
    assert pd.Series(X.sizes).value_counts().to_dict() == {5: 20, 20: 50, 100: 50, 1000: 80}
    large = np.argmax(X.sizes)
    law = stats.chi2(y[large], scale=1 / y[large])
    assert stats.kstest(X[large].to_numpy().ravel(), law.cdf).pvalue > 0.001


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_the_optimal_predictor_equals_quadrature(noise):
    X, _ = datasets.make_gamma_bags(sizes=[4], noise=noise, random_state=0)
    values, y, x = X[0].to_numpy().ravel(), np.linspace(4, 8, 41), np.linspace(0, 15, 3001)
    law = stats.chi2(y[:, None], scale=1 / y[:, None])
    if noise:
        density = integrate.simpson(law.pdf(x)[:, None] * stats.norm.pdf(values[:, None] - x), x=x)
    else:
        density = law.pdf(values)
    posterior = density.prod(axis=1)
    expected = integrate.simpson(y * posterior, x=y) / integrate.simpson(posterior, x=y)
    assert datasets.gamma_optimal(X, noise=noise).mean()[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_the_optimal_predictor_is_calibrated(noise):
    X, y = datasets.make_gamma_bags(400, sizes=300, noise=noise, random_state=1)
    assert stats.kstest(datasets.gamma_optimal(X, noise=noise).cdf(y), "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("distribution", "skew", "law"),
    [("normal", "high", stats.norm(5, 0.5)), ("exponential", "moderate", stats.expon(0, 1 / 1.5))],
)
def test_imbalanced_labels_and_noise(distribution, skew, law):
    X, y = datasets.make_imbalanced_linear(distribution=distribution, skew=skew, random_state=0)
    assert stats.kstest(y, law.cdf).pvalue > 0.001
    assert stats.kstest(y - X["x"], "norm").pvalue > 0.001


def test_two_dimensional_labels_are_correlated_and_the_test_set_is_flat():
    _, y = datasets.make_imbalanced_linear(10_000, dim=2, skew="low", random_state=0)
    np.testing.assert_allclose(y.cov(), [[1, 0.5], [0.5, 1]], atol=4 * np.sqrt(2 / 10_000))
    X, y = datasets.make_imbalanced_linear(dim=2, test=True, random_state=0)
    np.testing.assert_array_equal(X, y)
    assert stats.kstest(y["y2"], stats.uniform(-5, 10).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("function", "f"),
    [
        ("tan", lambda x: 5 + 2 * np.tan(x)),
        ("square", lambda x: x * np.abs(x)),
        ("log", lambda x: 4 * np.log(x)),
        ("exp", lambda x: np.exp(x) - 5),
    ],
)
def test_nonlinear_cases_have_standard_normal_residuals(function, f):
    X, y = datasets.make_imbalanced_nonlinear(function=function, random_state=0)
    assert stats.kstest(y - f(X["x"]), "norm").pvalue > 0.001


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"skew is 'huge'.*'moderate'"):
        datasets.make_imbalanced_linear(skew="huge")


def test_entropy_labels_match_their_samples():
    X, y = datasets.make_entropy_bags(5, sizes=20_000, random_state=0)
    estimates = [stats.norm(0, bag[0].std()).entropy() for bag in X]
    np.testing.assert_allclose(estimates, y, atol=4 / np.sqrt(2 * 20_000))


def test_weighted_subgroup_truth_adds_up_to_the_vote():
    X, y, truth = datasets.make_vote_shares(20, sizes=4000, truth_by="education", random_state=0)
    groups, table = X.split("education")
    assert truth.index.equals(groups.ids)
    votes = (truth * groups.total_weights[:, None]).groupby(table["parent"].to_numpy()).sum()
    # Voters' probabilities have an sd under 0.25, and both sides are samples.
    errors = votes.to_numpy() / X.total_weights[:, None] - y.to_numpy()
    sd = 0.25 * np.sqrt(1 / 2000 + 1 / X.effective_sizes.min())
    assert np.abs(errors.mean(axis=0)).max() < 4 * sd / np.sqrt(20)
    np.testing.assert_allclose(y.sum(axis=1), 1)


def test_real_examples():
    X, y = datasets.load_aircraft()
    assert (list(X.columns), y["N10156"]) == (["distance", "air_time", "hour"], 55)
    X, y = datasets.load_delays()
    assert X.shape == (19_326, 12)
    assert 0.3 < X["delay_3h_before"].corr(y) < 0.9
