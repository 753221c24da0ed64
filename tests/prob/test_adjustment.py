"""Test-time adjustment against closed forms, brute force and simulated label shift."""

import pickle

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_models.likelihoods.reweighted import log_train_density
from bpd_prob.adjustment import tune_noise
from bpd_prob.priors import Binned, GaussianMixture, Independent, Uniform

NORMAL = GaussianMixture([1], [0], [1])
# Evidence Normal(f, 0.5²) under this prior gives predictions 0.8 f, with variance 0.2.
NOISE, EXACT = np.sqrt(0.2), {"bounds": (-5, 5), "floor": 1e-12}


@pytest.fixture(scope="module")
def skewed():
    """A prior, and the best predictions under it for training-like and for uniform labels."""
    rng, grid = np.random.default_rng(0), np.linspace(0, 6, 300)
    train, flat = rng.exponential(size=3000).clip(max=6), rng.uniform(0, 6, 3000)

    def predicted(y):
        weights = np.exp(-0.5 * (rng.normal(y, 1)[:, None] - grid) ** 2 - grid)
        return weights @ grid / weights.sum(axis=1), y

    return Binned.fit(train), predicted(train), predicted(flat)


@pytest.mark.parametrize("output", ["mean", "median", "mode"])
def test_normal_predictions_are_unshrunk(output):
    pred = np.array([-1.6, 0.0, 0.8])
    np.testing.assert_allclose(
        bp.adjust(pred, NORMAL, NOISE, output=output, **EXACT), pred / 0.8, atol=5e-3
    )


def test_the_distribution_is_the_evidence():
    dist = bp.adjust(pd.Series([0.8], ["a"]), NORMAL, NOISE, output="distribution", **EXACT)
    assert dist.index.tolist() == ["a"]
    np.testing.assert_allclose([dist.mean()[0], dist.std()[0]], [1.0, 0.5], atol=5e-3)


@pytest.mark.parametrize("output", ["mean", "mode"])
def test_correlated_vector_predictions_match_the_closed_form(output):
    covariance, noise = np.array([[1.0, 0.5], [0.5, 2.0]]), np.array([0.3, 0.5])
    pred = np.array([[0.5, -1.0], [1.0, 1.0]])
    prior = GaussianMixture([1], [[0, 0]], [covariance])
    expected = np.linalg.solve(
        np.diag(noise**-2) - np.linalg.inv(covariance), (pred / noise**2).T
    ).T
    np.testing.assert_allclose(
        bp.adjust(pred, prior, noise, output=output, **EXACT), expected, atol=0.02
    )


def test_the_mode_is_the_best_of_all_probes():
    prior = GaussianMixture([0.8, 0.2], [0, 4], [0.3, 0.3])
    pred, probes = np.linspace(-3, 7, 41) + 0.013, np.linspace(-2, 6, 20_001)
    score = -0.5 * ((probes - pred[:, None]) / 0.5) ** 2 - log_train_density(prior, probes, 0.5)
    found = bp.adjust(pred, prior, 0.5, bounds=(-2, 6), output="mode")
    np.testing.assert_allclose(found, probes[score.argmax(axis=1)], atol=5e-3)


def test_pixels_are_tabulated_accurately_and_keep_their_type(skewed):
    import torch

    pred = torch.linspace(-3, 12, 2 * 64 * 64).reshape(2, 1, 64, 64).requires_grad_()
    adjusted = bp.adjust(pred, skewed[0], 0.6)
    assert (adjusted.shape, adjusted.dtype) == (pred.shape, pred.dtype)
    exact = bp.adjust(pred.ravel()[::37], skewed[0], 0.6)
    np.testing.assert_allclose(adjusted.ravel()[::37], exact, atol=2e-3)


def test_vector_pixels_lie_along_the_second_axis():
    pred = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
    prior = GaussianMixture([1], [[0, 1]], [np.eye(2)])
    adjusted = bp.adjust(pred, prior, 0.4)
    np.testing.assert_allclose(adjusted[:, :, 1, 2], bp.adjust(pred[:, :, 1, 2], prior, 0.4))


@pytest.mark.parametrize("output", ["mean", "mode", "distribution"])
def test_calibration_lowers_the_error_on_balanced_labels(skewed, output):
    prior, validation, (pred, y) = skewed
    adjusted = bp.adjust(pred, prior, calibration=validation, output=output)
    point = adjusted.mean() if output == "distribution" else adjusted
    assert np.abs(point - y).mean() < 0.92 * np.abs(pred - y).mean()


def test_the_tuned_noise_can_be_reused(skewed):
    prior, validation, (pred, _) = skewed
    noise = tune_noise(*validation, prior, output="mode")
    tuned = bp.adjust(pred, prior, calibration=validation, output="mode")
    np.testing.assert_array_equal(bp.adjust(pred, prior, noise, output="mode"), tuned)


@pytest.mark.parametrize("output", ["mean", "mode"])
def test_tails_do_not_explode_and_units_do_not_matter(skewed, output):
    prior, pred = skewed[0], np.array([-50.0, 0.5, 5.9, 50.0])
    adjusted = bp.adjust(pred, prior, 0.6, output=output)
    np.testing.assert_allclose(adjusted, pred.clip(0, prior.edges[-1]), atol=0.6)
    assert prior.edges[-1] < 20
    moved = bp.adjust(1e9 * pred, prior.standardised(0, 1e-9), 6e8, output=output)
    np.testing.assert_allclose(moved / 1e9, adjusted, atol=1e-5)
    bounded = bp.adjust(pred, prior, 0.6, bounds=(0, 6), output=output)
    assert np.all((bounded >= 0) & (bounded <= 6))


def test_probabilities_of_a_yes_no_label_get_the_usual_adjustment_of_the_odds():
    prior, p = Binned.fit(np.arange(5000) % 50 == 0), np.array([0.001, 0.02, 0.3, 0.9])
    odds = p / (1 - p) * (1 - prior.mean) / prior.mean
    np.testing.assert_allclose(
        bp.adjust(p, prior, 0.1, bounds=(0, 1)), odds / (1 + odds), rtol=0.01
    )
    np.testing.assert_allclose(bp.adjust(p, prior, 0.1, target="train"), p, rtol=0.01)


@pytest.mark.parametrize("kind", [Binned, GaussianMixture])
@pytest.mark.parametrize("output", ["median", "mode"])
@pytest.mark.parametrize("mean", [3, 300])
def test_counts_stay_counts_also_when_tabulated(kind, output, mean):
    prior = kind.fit(np.random.default_rng(0).negative_binomial(2, 2 / (2 + mean), 2000))
    pred = np.linspace(-mean, 5 * mean, 3000)
    adjusted = bp.adjust(pred, prior, mean / 2, output=output)
    assert np.array_equal(adjusted, adjusted.round())
    assert adjusted.min() >= 0
    # Over thousands of whole numbers, the table is interpolated and then rounded.
    exact = bp.adjust(pred[::29], prior, mean / 2, output=output)
    np.testing.assert_allclose(adjusted[::29], exact, atol=1 if mean > 100 else 0)


@pytest.mark.parametrize("cut", [-1.0, 0.5, 1.7])
def test_a_normal_prediction_of_amounts_with_zeros_becomes_calibrated(cut):
    rng = np.random.default_rng(0)
    z = rng.normal(size=2000)
    x, y = z + 0.6 * rng.normal(size=2000), np.maximum(z - cut, 0)
    pred = np.polyval(np.polyfit(x, y, 3), x)
    dist = bp.adjust(pred, Binned.fit(y), np.std(y - pred), target="train", output="distribution")
    assert dist.quantile(0.001).min() == 0
    assert bp.metrics.coverage(y, dist, randomised=True) == pytest.approx(0.9, abs=0.04)
    assert dist.cdf(0.0).mean() == pytest.approx(np.mean(y == 0), abs=0.04)


@pytest.mark.parametrize("output", ["median", "mode"])
def test_independent_coordinates_are_adjusted_alone(output):
    y = np.random.default_rng(0).poisson([2, 9], (500, 2))
    prior, pred = Independent.fit(y), y[:9] + 0.3
    joint = bp.adjust(pred, prior, [1.0, 2.0], output=output)
    for d, part in enumerate(prior.marginals):
        assert np.array_equal(joint[:, d], bp.adjust(pred[:, d], part, 1.0 + d, output=output))


def test_the_training_target_changes_nothing():
    assert bp.adjust([1.5], NORMAL, NOISE, target="train").tolist() == [1.5]


@pytest.mark.parametrize(
    ("pred", "prior", "options", "message"),
    [
        (np.zeros((1, 10)), Uniform(np.zeros(10), 1), {"noise": 1}, "limit is 4.*refit_head"),
        (np.zeros(3), Uniform(np.zeros(2), 1), {"noise": 1}, r"shape \[n, 2"),
        ([0.0], NORMAL, {}, "either noise= or calibration="),
        ([0.0], NORMAL, {"noise": 0}, "positive standard deviation"),
        ([np.nan], NORMAL, {"noise": 1}, "NaN"),
        ([0.0], NORMAL, {"noise": 1, "output": "max"}, "output must be"),
        ([0.0], NORMAL, {"calibration": (np.ones((3, 1)), np.ones(3))}, "but their labels"),
    ],
)
def test_bad_requests_are_refused(pred, prior, options, message):
    with pytest.raises(ValueError, match=message):
        bp.adjust(pred, prior, **options)


@pytest.mark.parametrize("target", ["balanced", "train"])
def test_the_distribution_pickles(target):
    dist = bp.adjust([0.8], NORMAL, NOISE, target=target, output="distribution")
    assert pickle.loads(pickle.dumps(dist)).mean() == dist.mean()
