"""The Pareto tails of fitted priors, the rule for a typo, and the tame scale."""

import numpy as np
import pytest
from scipy import stats

from bpd_models.priors import Binned, Empirical, GaussianMixture
from bpd_models.priors.tails import ParetoTail, impossible_label
from bpd_models.priors.tally import Tally
from bpd_models.tame import TameScale

HEAVY = stats.genpareto(0.5)


@pytest.mark.parametrize("shape", [-0.5, 0.0, 0.5])
def test_the_posterior_is_that_of_the_dense_likelihood(shape):
    y = stats.genpareto(shape).rvs(400, random_state=0)
    tail = ParetoTail.fit(Tally.of(y), 0.0)
    excess = y[y > tail.threshold] - tail.threshold
    shapes, scales = np.meshgrid(np.arange(-0.99, 0.9, 0.02), np.geomspace(0.02, 20, 300))
    laws = stats.genpareto(shapes, scale=scales)
    weights = np.exp(laws.logpdf(excess[:, None, None]).sum(axis=0)) * stats.norm.pdf(
        shapes, 0.1, 0.4
    )
    assert len(excess) == 60
    assert tail.shape() == pytest.approx(np.average(shapes, weights=weights), abs=0.02)
    at = np.quantile(excess, 0.9)
    expected = np.average(laws.sf(at), weights=weights)
    assert np.exp(tail.log_survival(np.array([tail.threshold + at]))) == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.parametrize("kind", [Binned, GaussianMixture, Empirical])
@pytest.mark.parametrize("side", [1, -1])
def test_far_quantiles_are_exceeded_about_as_often_as_they_promise(kind, side):
    chances, samples = np.array([1e-3, 1e-4]), HEAVY.rvs((20, 500), random_state=0)
    priors = (kind.fit(side * y).with_density() for y in samples)
    limits = [side * prior.quantile(1 - chances if side > 0 else chances) for prior in priors]
    ratios = HEAVY.sf(limits) / chances
    assert np.all(np.abs(ratios.mean(axis=0) - 1) < 3 * stats.sem(ratios) + 0.1)


@pytest.mark.parametrize("truth", [HEAVY, stats.lognorm(1.2), stats.gamma(2)])
def test_the_mean_is_right_and_no_wilder_than_the_labels_own(truth):
    samples = truth.rvs((40, 500), random_state=1)
    means = np.array([Binned.fit(y).mean for y in samples])
    assert 0.95 < np.median(means) / truth.mean() < 1.12
    assert stats.iqr(means) < 1.6 * stats.iqr(samples.mean(axis=1))
    assert np.all(np.abs(np.log(means / samples.mean(axis=1))) < 0.4)


@pytest.mark.parametrize("kind", [Binned, GaussianMixture])
def test_many_light_tailed_labels_keep_their_variance(kind):
    y = np.random.default_rng(0).normal(size=5000)
    assert kind.fit(y).std == pytest.approx(y.std(), rel=0.015)


@pytest.mark.parametrize("smoothing", ["histogram", "kde", "lds"])
def test_the_textbook_estimates_get_the_same_tail(smoothing):
    y = HEAVY.rvs(1000, random_state=2)
    at = y.max() * np.array([1.5, 10])
    found, expected = (1 - Binned.fit(y, smoothing=s).cdf(at) for s in (smoothing, "adaptive"))
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_each_coordinate_of_a_vector_mixture_reaches_as_far_as_its_tail():
    rng = np.random.default_rng(0)
    y = np.c_[rng.normal(size=1000), HEAVY.rvs(1000, random_state=rng)]
    light, heavy = GaussianMixture.fit(y).marginals
    assert 1 - heavy.cdf(5 * y[:, 1].max()) > 0.1 * HEAVY.sf(5 * y[:, 1].max())
    assert 1 - light.cdf(5 * y[:, 0].max()) < 1e-5


def test_labels_beyond_a_far_cluster_stay_possible_and_it_keeps_its_share():
    rng = np.random.default_rng(0)
    prior = Binned.fit(np.r_[rng.uniform(5000, 10_000, 10), rng.gamma(4, 25, 1990)])
    beyond = 2000 * (1 - prior.cdf([3000, 20_000]))
    assert beyond[0] == pytest.approx(10.5, abs=1.5)
    assert 0.05 < beyond[1] < 2


@pytest.mark.parametrize("n", [12, 60, 2000])
@pytest.mark.parametrize("truth", [stats.genpareto(0.8), stats.lognorm(2), stats.uniform()])
def test_no_label_of_a_clean_sample_is_impossible(truth, n):
    for y in truth.rvs((60, n), random_state=n):
        assert impossible_label(y, np.ones(n)) is None


@pytest.mark.parametrize("truth", [stats.norm(), stats.poisson(2), stats.uniform()])
@pytest.mark.parametrize("n", [30, 1000])
def test_a_lone_label_far_beyond_light_tails_is_impossible_and_a_pair_is_not(truth, n):
    y = np.r_[900.0, truth.rvs(n, random_state=0)]
    assert impossible_label(y, np.ones(n + 1)) == 0
    assert impossible_label(np.r_[y, 700.0], np.ones(n + 2)) is None


def test_the_tame_scale_inverts_and_turns_a_power_law_into_an_exponential_one():
    y = HEAVY.rvs(20_000, random_state=0)
    tame, at = TameScale.fit(y, np.ones(len(y)), Binned.fit(y)), np.geomspace(0.1, 1e5, 9)
    np.testing.assert_allclose(tame.inverse(tame(at)), at)
    np.testing.assert_allclose(
        tame.slope(tame(at)), 1e-6 * at / (tame(at * 1.000001) - tame(at)), rtol=1e-3
    )
    assert tame.rates[0] == 0
    assert abs(ParetoTail.fit(Tally.of(tame(y)), 0.0).shape()) < 0.35
