"""Fitted priors are good density estimates, whatever the labels' shape, units or source."""

import numpy as np
import pytest
from scipy import stats

from bpd_models.priors import Binned, Empirical, GaussianMixture

learned = pytest.mark.parametrize("kind", [GaussianMixture, Binned])


def skewed(n=1000):
    return np.random.default_rng(0).gamma(2.0, size=n)


@learned
@pytest.mark.parametrize("truth", [stats.norm(), stats.uniform(), stats.expon(), stats.lognorm(2)])
def test_held_out_density_is_close_to_the_truth(kind, truth):
    train, test = truth.rvs((2, 5000), random_state=0)
    assert np.mean(truth.logpdf(test) - kind.fit(train).log_prob(test)) < 0.025


@learned
@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (0, 1e9), (1e9, 1)])
def test_units_and_row_order_do_not_matter(kind, shift, scale):
    y, levels = 50.0 + skewed(), np.array([0.01, 0.3, 0.9])
    moved = kind.fit(shift + scale * y[::-1]).quantile(levels)
    np.testing.assert_allclose((moved - shift) / scale, kind.fit(y).quantile(levels), atol=1e-4)


@learned
def test_a_wild_outlier_leaves_the_rest_alone(kind):
    y = skewed()
    clean, spoilt = kind.fit(y), kind.fit(np.r_[y, 1e9])
    assert abs(np.mean(clean.log_prob(y) - spoilt.log_prob(y))) < 0.01
    assert spoilt.quantile(0.99) < y.max() < spoilt.extent[1] == 1e9


@learned
def test_a_rare_cluster_keeps_its_place_and_its_share(kind):
    rng = np.random.default_rng(0)
    prior = kind.fit(np.r_[rng.normal(12, 0.5, 18), rng.normal(size=3982)])
    assert 4000 * np.diff(prior.cdf([10, 14]))[0] == pytest.approx(18, abs=2)


def test_a_rare_cluster_of_vectors_keeps_its_place():
    y = np.random.default_rng(0).normal(size=(4000, 2))
    y[:18] += [100, 0]
    drawn = GaussianMixture.fit(y).sample(100_000, 0)
    assert 4000 * np.mean(np.abs(drawn[:, 0] - 100) < 6) == pytest.approx(18, abs=3)


@learned
@pytest.mark.parametrize("truth", [stats.norm(), stats.uniform(1, 2), stats.lognorm(1)])
def test_the_interval_from_eight_labels_covers_new_ones(kind, truth):
    samples = truth.rvs((100, 8), random_state=0)
    covered = [np.diff(truth.cdf(kind.fit(y).quantile([0.05, 0.95])))[0] for y in samples]
    # So few labels cannot rule out a long tail, so labels that have none are covered more often.
    assert 0.89 - 3 * stats.sem(covered) < np.mean(covered) < 0.99


@learned
@pytest.mark.parametrize(
    ("truth", "low", "high"),
    [
        (stats.norm(50), -np.inf, np.inf),
        (stats.t(3), -np.inf, np.inf),
        (stats.lognorm(1), 0, np.inf),
        (stats.poisson(6), 0, np.inf),
        (stats.expon(30), 30, np.inf),
        (stats.beta(0.8, 0.8), 0, 1),
        (stats.bernoulli(0.02), 0, 1),
        (stats.randint(1, 6), 1, 5),
    ],
)
def test_a_side_is_closed_where_the_labels_pile_up(kind, truth, low, high):
    prior = kind.fit(truth.rvs(500, random_state=0))
    # An edge that is no round number is closed at the end of a tail of some ten typical gaps.
    slack = 0.1 if low == 30 else 0
    np.testing.assert_allclose(prior.limits, [low, high], atol=slack)
    assert low - slack <= prior.to_binned().quantile(0.0)


@learned
@pytest.mark.parametrize("bounds", [None, (0, 4)])
def test_spikes_at_zero_and_at_a_cap_keep_their_mass(kind, bounds):
    y = np.minimum(skewed(4000), 4.0) * (np.arange(4000) % 10 >= 7)
    prior = kind.fit(y, bounds=bounds)
    for spike in (0.0, 4.0):
        near = np.diff(prior.cdf([spike - 0.005, spike + 0.005]))[0]
        assert near == pytest.approx(np.mean(y == spike), abs=0.004)


@learned
def test_whole_numbers_get_their_probabilities(kind):
    prior, y = kind.fit(np.random.default_rng(0).poisson(9, 5000)), np.arange(5, 14)
    np.testing.assert_allclose(prior.log_prob(y), stats.poisson(9).logpmf(y), atol=0.25)


@pytest.mark.parametrize("kind", [GaussianMixture, Binned, Empirical])
def test_only_stated_bounds_make_a_label_impossible(kind):
    assert np.isfinite(kind.fit(skewed()).to_binned().log_prob([-1e9, 1e9])).all()
    bounded = kind.fit(skewed(), bounds=(0, None))
    assert bounded.log_prob([-1e-9])[0] == -np.inf
    assert np.isfinite(bounded.log_prob([0.0, 1e6])).all()


@learned
@pytest.mark.parametrize("y", [[7.0] * 20, [0.0] * 20, [1.0, 2.0], [0.0] * 99 + [5.0]])
def test_degenerate_labels_give_a_proper_prior(kind, y):
    prior = kind.fit(y)
    assert np.isfinite(prior.log_prob(y)).all()
    assert min(y) - 1e-3 < prior.quantile(0.5) < max(y) + 1e-3


@learned
def test_one_label_gives_a_narrow_prior_round_it(kind):
    np.testing.assert_allclose(kind.fit([7.0]).quantile([0.1, 0.9]), 7.0, rtol=0.02)


def test_textbook_smoothers_match_their_definitions():
    y, edges = skewed(), np.linspace(-3, 15, 73)
    centres, counts = (edges[1:] + edges[:-1]) / 2, np.histogram(y, edges)[0]
    expected = {
        "histogram": (None, counts),
        "kde": (0.4, np.diff(stats.norm.cdf(edges, y[:, None], 0.4)).sum(axis=0)),
        "lds": (0.4, counts @ np.diff(stats.norm.cdf(edges, centres[:, None], 0.4))),
    }
    for smoothing, (bandwidth, mass) in expected.items():
        prior = Binned.fit(y, bins=edges, smoothing=smoothing, bandwidth=bandwidth)
        # Each tail adds about one label, part of which may fall in the outermost bins.
        among, found = (edges[:-1] > y.min()) & (edges[1:] < y.max()), np.diff(prior.cdf(edges))
        total = mass[among].sum() / found[among].sum()
        assert np.abs(total * found - mass)[among].max() < 0.05
        assert 1000.5 < total < 1004


def test_vector_mixture_finds_two_correlated_clusters_in_unequal_units():
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 3000)
    y[:1000] += [10, -10]
    y *= [1e-3, 1e3]
    prior = GaussianMixture.fit(y)
    np.testing.assert_allclose(np.sort(prior.weights), [0, 0, 0, 1 / 3, 2 / 3], atol=0.005)
    entropy = stats.multivariate_normal(cov=[[1, 0.8], [0.8, 1]]).entropy() + stats.entropy([1, 2])
    assert -prior.log_prob(y).mean() == pytest.approx(entropy, abs=0.06)
    np.testing.assert_array_equal(GaussianMixture.fit(y[::-1]).means, prior.means)


@learned
def test_a_stream_of_masked_pixels_equals_the_valid_labels(kind):
    import torch

    depth = torch.tensor(skewed(6 * 2 * 64).reshape(6, 2, 1, 8, 8))
    masks = depth < 5
    stream = ((d.where(m, torch.nan), m) for d, m in zip(depth, masks, strict=True))
    y = np.linspace(0, 6, 20)
    np.testing.assert_allclose(kind.fit(stream).cdf(y), kind.fit(depth[masks]).cdf(y))


def test_a_long_stream_is_thinned_without_moving_the_quantiles():
    y, levels = skewed(600_000), np.array([0.001, 0.5, 0.999])
    prior = Empirical.fit(iter(y.reshape(6, -1)))
    assert len(prior.values) <= 4096
    np.testing.assert_allclose(prior.cdf(np.quantile(y, levels)), levels, atol=3e-4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([], {}, "no labels"),
        ([1.0, np.nan], {}, "NaN"),
        ([1.0, 5.0], {"bounds": (0, 2)}, "outside bounds"),
        (np.ones((4, 2)), {}, "scalar labels"),
        (np.ones(4), {"mask": np.ones(3)}, "mask has shape"),
        ([(np.ones((2, 3)), np.array([2.5, 7.0]))], {}, "true or false"),
        ([1.0, 5.0], {"bins": [0, 2]}, "extend the edges"),
        ([1.0, 5.0], {"weights": [1.0]}, "2 labels but 1 weights"),
        ([1.0, 5.0], {"weights": [1, -1]}, "non-negative"),
        ([1.0, 5.0], {"smoothing": "magic"}, "smoothing must be"),
    ],
)
def test_bad_labels_are_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        Binned.fit(y, **options)
