"""What `target=`, `bounds=` and `label_scale=` resolve to."""

from types import SimpleNamespace

import numpy as np
import pytest

from bpd_models.labels import LabelSummary
from bpd_models.targets import Target
from bpd_prob.priors import Binned, Categorical, GaussianMixture, Uniform

Y = np.r_[np.linspace(1, 100, 998), 1e6]
TRAIN, LABELS = Binned.fit(Y), LabelSummary.fit(Y)


def resolve_target(spec, train, labels, bounds=None, label_scale="linear"):
    return Target.of(train, labels, bounds=bounds, label_scale=label_scale).resolve(spec)


def test_balanced_is_flat_over_the_range_without_the_typo_and_rules_nothing_out():
    prior = resolve_target("balanced", TRAIN, LABELS)
    np.testing.assert_allclose(np.exp(prior.log_prob([1, 50, 100])), 1 / 99, rtol=3e-3)
    assert 0 < 1 - np.diff(prior.cdf([0.9, 100.1]))[0] < 1 / 1000
    assert prior.bounds is None
    assert np.isfinite(prior.log_prob([-1e9, 1e9])).all()


def test_stated_bounds_are_hard():
    assert resolve_target("balanced", TRAIN, LABELS, (0, 200)).quantile(0.75) == 150
    half_open = resolve_target("balanced", TRAIN, LABELS, (0, None))
    assert np.isfinite(half_open.log_prob([-0.1, 0.1, 1e4])).tolist() == [False, True, True]


def test_log_scale_gives_each_decade_the_same_mass():
    prior = resolve_target("balanced", TRAIN, LABELS, label_scale="log")
    np.testing.assert_allclose(np.diff(prior.cdf([1, 10, 100])), 0.5, atol=0.01)


def test_a_prior_or_an_estimate_of_one_is_cut_to_the_bounds():
    estimate = SimpleNamespace(prior=GaussianMixture([1], [0], [1]))
    assert resolve_target(estimate, TRAIN, LABELS) is estimate.prior
    half = resolve_target(estimate, TRAIN, LABELS, (0, None))
    assert half.mean == pytest.approx(np.sqrt(2 / np.pi), abs=2e-3)


def test_vector_labels_get_a_flat_prior_in_each_dimension():
    y = np.random.default_rng(0).uniform([0, 10], [1, 30], (500, 2))
    prior = resolve_target("balanced", GaussianMixture.fit(y), LabelSummary.fit(y), (0, [2, None]))
    np.testing.assert_allclose(prior.mean, [1, 15], rtol=0.01)


def test_the_summary_suggests_the_log_scale_for_heavy_tails_only():
    heavy = LabelSummary.fit(np.random.default_rng(0).lognormal(0, 1.2, 5000))
    assert "label_scale='log'" in Target.of(None, heavy).describe("balanced")["heavy tail"]
    assert "heavy tail" not in Target.of(TRAIN, LABELS).describe("balanced")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("flat", TRAIN, LABELS), "target must be"),
        ((Categorical([1, 1]), TRAIN, LABELS), "continuous prior"),
        ((Uniform([0, 0], [1, 1]), TRAIN, LABELS), "2 dimensions"),
        (("balanced", TRAIN, LABELS, (3, 1)), "low < high"),
        (("balanced", TRAIN, LabelSummary.fit(Y - 50), None, "log"), "positive labels"),
        ((Uniform(0, 1), TRAIN, LABELS, (5, 6)), "no mass"),
    ],
)
def test_bad_targets_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        resolve_target(*arguments)
