"""What `target=`, `bounds=` and `label_scale=` resolve to."""

from types import SimpleNamespace

import numpy as np
import pytest

from bpd_models.labels import LabelSummary
from bpd_models.targets import Target
from bpd_prob.priors import Binned, Categorical, GaussianMixture, Independent, Uniform

Y = np.r_[np.linspace(1, 100, 998), 1e6]
TRAIN, LABELS = Binned.fit(Y), LabelSummary.fit(Y)


def resolve_target(spec, train, labels, bounds=None, label_scale="linear"):
    return Target.of(train, labels, bounds=bounds, label_scale=label_scale).resolve(spec)


@pytest.mark.parametrize("n", [30, 2000])
def test_balanced_caps_the_training_density_as_low_as_one_labels_share_allows(n):
    y = np.random.default_rng(0).lognormal(size=n)
    train = Binned.fit(y)
    prior, at = (
        Target.of(train).balanced,
        train.centres[(train.centres > y.min()) & (train.centres < y.max())],
    )
    own, ratio = np.exp(prior.log_prob(at)), np.exp(prior.log_prob(at) - train.log_prob(at))
    # The lighter tails give up half of one label's share, which all the others gain.
    assert 1 <= ratio.max() / n / max(0.01, 2 / n) < 1 + max(0.01, 2 / n)
    np.testing.assert_allclose(own, np.minimum(own.max(), ratio.max() * np.exp(train.log_prob(at))))


def test_balanced_halves_the_shape_of_a_tail_beyond_the_labels():
    y = np.random.default_rng(0).pareto(2.0, 2000)
    train, at = Binned.fit(y), y.max() * np.array([1, 2, 5, 10])
    usual, balanced = (1 - prior.cdf(at) for prior in (train, Target.of(train).balanced))
    np.testing.assert_allclose(balanced / balanced[0], (usual / usual[0]) ** 2, rtol=0.25)


def test_a_typo_takes_little_of_the_balanced_mass_and_nothing_is_ruled_out():
    prior = resolve_target("balanced", TRAIN, LABELS)
    assert np.ptp(prior.log_prob([2, 50, 99])) < 1e-9
    assert prior.cdf(101) > 0.97
    assert np.isfinite(prior.log_prob([-1e9, 1e9])).all()


def test_stated_bounds_are_hard():
    assert resolve_target("balanced", TRAIN, LABELS, (0, 2e6)).cdf(1.5e6) == 0.75
    half_open = resolve_target("balanced", TRAIN, LABELS, (0, None))
    assert np.isfinite(half_open.log_prob([-0.1, 0.1, 1e4])).tolist() == [False, True, True]


@pytest.mark.parametrize("bounds", [None, (1, 1000)])
def test_log_scale_gives_each_decade_the_same_mass(bounds):
    y = np.random.default_rng(0).uniform(1, 1000, 50_000)
    prior = resolve_target("balanced", Binned.fit(y), LabelSummary.fit(y), bounds, "log")
    np.testing.assert_allclose(np.diff(prior.cdf([1, 10, 100, 1000])), 1 / 3, atol=0.015)


@pytest.mark.parametrize("kind", [Binned, GaussianMixture])
@pytest.mark.parametrize("high", [9, 5000])
def test_balanced_within_bounds_is_uniform_over_the_whole_numbers(kind, high):
    train = kind.fit(np.random.default_rng(0).binomial(high, 0.4, 300))
    stated, free = Target.of(train, bounds=(0, high)), Target.of(train)
    y = np.arange(high + 1)
    for prior in (stated.resolve("balanced"), free.resolve(Uniform(0, high))):
        np.testing.assert_allclose(prior.log_prob(y), -np.log(high + 1))
        assert prior.quantile([0, 1]).tolist() == [0, high]


@pytest.mark.parametrize("kind", [Binned, GaussianMixture])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_numbers_that_the_user_standardised_keep_their_exact_steps(kind, dtype):
    y = np.random.default_rng(0).binomial(40, 0.4, 3000).astype(dtype)
    z = ((y - y.mean()) / y.std()).astype(float)
    prior = Target.of(kind.fit(z), bounds=(z.min(), z.max())).balanced
    np.testing.assert_allclose(prior.log_prob(z), -np.log(np.ptp(y) + 1), rtol=1e-5)
    assert prior.quantile(0.5) in z


def test_a_shared_zero_keeps_a_bins_worth_of_every_target():
    train = Binned.fit(np.random.default_rng(0).uniform(-10, 10, 2000).clip(0))
    for bounds in (None, (0, None), (0, 10)):
        zero = Target.of(train, bounds=bounds).balanced.cdf(0.0)
        assert zero == pytest.approx(1 / 21, rel=0.1)
    assert Target.of(train).resolve(Uniform(0, 10)).cdf(0.0) == zero


def test_a_model_that_extrapolates_stays_open_only_where_the_labels_thin_out():
    rng = np.random.default_rng(0)
    normal, positive = (
        GaussianMixture.fit(y) for y in (rng.normal(size=500), rng.gamma(1, 1, 500))
    )
    assert Target.of(normal, extrapolates=True).balanced is None
    low, high = Target.of(positive, extrapolates=True).balanced.bounds
    assert low == 0 < 1e5 < high
    assert Target.of(positive, extrapolates=True, bounds=(None, None)).balanced is not None
    assert Target.of(positive, extrapolates=True, bounds=(-np.inf, np.inf)).balanced is None
    assert Target.of(positive).resolve("train").cdf(0.0) == 0


def test_a_target_can_be_restated():
    target = Target.of(TRAIN, LABELS, extrapolates=True)
    assert target.restated(None, "linear") is target
    assert target.restated((0, 2e6), "linear").balanced.mean == 1e6
    assert target.restated((0, 2e6), "linear").restated(None, "linear").balanced.mean == (
        target.balanced.mean
    )


def test_a_prior_or_an_estimate_of_one_is_cut_to_the_bounds():
    estimate = SimpleNamespace(prior=GaussianMixture([1], [0], [1]))
    assert resolve_target(estimate, TRAIN, LABELS) is estimate.prior
    half = resolve_target(estimate, TRAIN, LABELS, (0, None))
    assert half.mean == pytest.approx(np.sqrt(2 / np.pi), abs=2e-3)


def test_vector_labels_get_a_flat_prior_in_each_dimension():
    y = np.random.default_rng(0).uniform([0, 10], [1, 30], (500, 2))
    prior = resolve_target("balanced", GaussianMixture.fit(y), LabelSummary.fit(y), (0, [2, None]))
    np.testing.assert_allclose(prior.mean, [1, 20], rtol=0.03)


def test_marginals_give_vector_labels_their_atoms():
    y = np.random.default_rng(0).poisson([1, 3], (500, 2))
    target = Target.of(GaussianMixture.fit(y), extrapolates=True, marginals=Independent.fit(y))
    assert target.balanced.is_atom([[2.0, 2.5]]).tolist() == [[True, False]]
    assert target.balanced.sample(100, 0).min() >= 0


def test_units_are_the_usual_ones_and_survive_a_wild_label():
    y = np.random.default_rng(0).normal(size=500)
    clean, spoilt = LabelSummary.fit(y), LabelSummary.fit(np.r_[y, 1e9])
    assert (clean.shift, clean.scale) == pytest.approx((y.mean(), y.std()))
    assert (spoilt.shift, spoilt.scale) == pytest.approx((y.mean(), y.std()), abs=0.06)
    assert spoilt.high == 1e9


def test_the_summary_says_which_word_is_one():
    labels = LabelSummary.fit(np.array([0.0, 1.0]), levels=(("no", "yes"),))
    assert labels.describe()["yes/no label"] == "'yes' is 1 and 'no' is 0"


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
