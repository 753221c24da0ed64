"""The distributions of counted labels, against SciPy's and against enumeration."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.totals import (
    BetaBinomialTotal,
    NegativeBinomialTotal,
    beta_binomial_cdf,
)

TRIALS = np.array([1.0, 7.0, 300.0, 20_000.0])
RATES = np.array([0.3, 0.9, 0.02, 0.6])
DISPERSIONS = np.array([0.2, 0.05, 0.5, 0.001])
SHIFT, SCALE = np.asarray(2.0), np.asarray(3.0)


def sums(kind):
    fields = RATES[None, :, None], DISPERSIONS[None, :, None], TRIALS[:, None], TRIALS[:, None]
    return kind(NUMPY, *fields, SHIFT, SCALE)


@pytest.mark.parametrize(
    ("total", "exact"),
    [
        (
            sums(BetaBinomialTotal),
            stats.betabinom(TRIALS, RATES / DISPERSIONS, (1 - RATES) / DISPERSIONS),
        ),
        (
            sums(NegativeBinomialTotal),
            stats.nbinom(1 / DISPERSIONS, 1 / (1 + TRIALS * RATES * DISPERSIONS)),
        ),
    ],
    ids=["binomial", "poisson"],
)
def test_counts_agree_with_scipy(total, exact):
    k = np.array([1.0, 5.0, 0.0, 12_100.0])
    z = (k - SHIFT) / SCALE
    np.testing.assert_allclose(total.log_prob(z)[0] - np.log(SCALE), exact.logpmf(k), atol=1e-8)
    np.testing.assert_allclose(total.marginals[0].cdf(z), exact.cdf(k), atol=1e-4)
    mean, variance = total.moments()
    np.testing.assert_allclose(SHIFT + SCALE * mean[0], exact.mean())
    np.testing.assert_allclose(SCALE**2 * variance[0], exact.var())
    for level in (0.05, 0.5, 0.99):
        found = SHIFT + SCALE * total.marginals[0].quantiles([level], 0.0)[0]
        np.testing.assert_allclose(found, exact.ppf(level), rtol=1e-4, atol=1e-9)
    assert np.all(total.log_prob(np.full(4, -1.0)) == -np.inf)


@pytest.mark.parametrize("n", [5, 70, 400, 5000])
@pytest.mark.parametrize("mean", [0.008, 0.1, 0.5, 0.97])
def test_the_beta_binomial_cdf_is_as_accurate_as_it_says(n, mean):
    k = np.arange(-1.0, n + 2)
    for correlation in (1e-7, 1e-3, 0.03, 0.6):
        size = 1 / correlation - 1
        exact = np.cumsum(stats.betabinom(n, mean * size, (1 - mean) * size).pmf(k))
        found = beta_binomial_cdf(float(n), mean, correlation, k)
        np.testing.assert_allclose(found, exact, atol=0.003)


def test_a_chain_of_classes_is_a_distribution_with_the_stated_moments():
    counts = np.array([c for c in product(range(7), repeat=3) if sum(c) == 6], dtype=float)
    six, units = np.full((len(counts), 1), 6.0), (np.zeros(3), np.ones(3))
    rate, dispersion = (np.tile(pair, (1, len(counts), 1)) for pair in ([0.2, 0.6], [0.3, 0.05]))
    total = BetaBinomialTotal(NUMPY, rate, dispersion, six, six, *units, (2, 0, 1))
    masses = np.exp(total.log_prob(counts))[0]
    mean, variance = (moment[0, 0] for moment in total.moments())
    assert masses.sum() == pytest.approx(1)
    np.testing.assert_allclose(mean, [6 * 0.48, 6 * 0.32, 6 * 0.2])
    np.testing.assert_allclose(masses @ counts, mean)
    np.testing.assert_allclose(masses @ counts**2, variance + mean**2)
    rng = np.random.default_rng(0)
    drawn = np.concatenate([total.sample(rng)[0] for _ in range(200)])
    observed = [np.all(drawn == each, axis=1).sum() for each in counts]
    assert stats.chisquare(observed, masses * len(drawn)).pvalue > 0.001
