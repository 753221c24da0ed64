"""The Gaussian models on examples as they really are: few, weighted, grouped, noisy or bounded."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import bpd_prob as bp

pytestmark = pytest.mark.filterwarnings("ignore:About .* are unlike")

RBF, BLR, SHRINKAGE = (
    kind(n_landmarks=10, random_state=0) for kind in (bp.RBFNetwork, bp.BLR, bp.Shrinkage)
)
PD = bp.BayesianPD(target="train")


def each(*models):
    return pytest.mark.parametrize("model", models, ids=lambda model: type(model).__name__)


def inputs(model, rng, z, size=15):
    """Bags of samples around z and around zero, or for a table model the means of such bags."""
    samples = rng.normal(np.c_[z, 0 * z][:, None], 1.0, (len(z), size, 2))
    return samples.mean(axis=1) if isinstance(model, bp.BayesianPD) else bp.Bags(list(samples))


def covered(dist, y):
    return np.mean(np.abs(dist.pit(y, 0) - 0.5) < 0.45)


@each(RBF, BLR, SHRINKAGE, PD)
def test_intervals_cover_after_eight_examples(model):
    shares = []
    # Coverage varies much from fit to fit, and is skewed, so its mean needs many fits.
    for seed in range(32 if model is PD else 64):
        rng = np.random.default_rng(seed)
        z = rng.uniform(-2, 2, 68)
        X, y = inputs(model, rng, z), np.sin(z) + 0.4 * rng.normal(size=68)
        shares.append(covered(clone(model).fit(X[:8], y[:8]).predict_dist(X[8:]), y[8:]))
    assert np.mean(shares) == pytest.approx(
        0.9, abs=2.5 * np.std(shares) / len(shares) ** 0.5 + 0.02
    )


def test_equal_sizes_leave_the_published_sampling_variance():
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, 700)
    y = 3 * z + 0.5 * rng.normal(size=700)
    model = clone(SHRINKAGE).fit(inputs(BLR, rng, z[:200], 150), y[:200])
    assert model.fitted_.design.within_scale == 1
    assert covered(model.predict_dist(inputs(BLR, rng, z[200:], 4)), y[200:]) > 0.85


def test_a_weak_effect_keeps_its_band():
    inside = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        shares = rng.uniform(0.35, 0.65, 30)
        bags = bp.Bags([rng.binomial(1, share, (100, 1)).astype(float) for share in shares])
        y = np.array([0.8 * bags[i].mean().item() for i in range(30)]) + 0.3 * rng.normal(size=30)
        fit = clone(BLR).fit(bags, y).fitted_
        ends = fit.sample_function(
            bags[0].drop_duplicates().sort_values(bags.columns[0]), "train", "cpu"
        )
        low, high = np.quantile(ends[:, 1] - ends[:, 0], [0.05, 0.95])
        inside.append(low < 0.8 < high)
    assert np.mean(inside) > 0.75


def test_a_table_without_signal_keeps_its_bands():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 1)), rng.normal(size=100)
    model = clone(PD).fit(X, y)
    assert not model.has_signal_
    ends = model.fitted_.sample_function(model.inputs([[0.0], [1.0]])[0], "train", "cpu")
    # Least squares gives the slope a standard error of 0.1.
    assert np.std(ends[:, 1] - ends[:, 0]) == pytest.approx(0.1, rel=0.3)


@each(RBF, BLR, SHRINKAGE, PD)
def test_weights_choose_the_relation_that_is_learned(model):
    rng = np.random.default_rng(0)
    z, heavy = rng.normal(size=400), np.arange(400) % 2 == 0
    X, y = inputs(model, rng, z), np.where(heavy, z, -z) + 0.2 * rng.normal(size=400)
    model = clone(model).fit(X[:300], y[:300], sample_weight=np.where(heavy, 0.999, 0.001)[:300])
    mean, std = model.predict(X[300:], return_std=True)
    assert np.sqrt(np.mean((mean - z[300:]) ** 2)) < 0.35
    assert np.median(std) < 0.45


@each(RBF, PD)
def test_weights_that_leave_one_example_are_refused_and_one_group_is_none(model):
    rng = np.random.default_rng(0)
    X, y = inputs(model, rng, np.arange(30) / 10), rng.normal(np.arange(30) / 10)
    with pytest.raises(ValueError, match="nearly all the weight on one"):
        clone(model).fit(X, y, sample_weight=np.r_[1e4, np.ones(29)])
    found, expected = (clone(model).fit(X, y, groups=g).predict_dist(X) for g in (0 * y, None))
    np.testing.assert_allclose(found.std(), expected.std())


@each(RBF, BLR, SHRINKAGE, PD)
def test_predictions_are_of_the_true_label_where_its_error_is_known(model):
    rng = np.random.default_rng(0)
    z, errors = rng.normal(size=1100), rng.choice([0.0, 0.2, 1.5], 500)
    X, true = inputs(model, rng, z), z + 0.3 * rng.normal(size=1100)
    model = clone(model).fit(X[:500], rng.normal(true[:500], errors), label_std=errors)
    dist = model.predict_dist(X[500:])
    assert covered(dist, true[500:]) == pytest.approx(0.9, abs=0.05)
    # The bags' own sampling error adds 0.25 to the 0.3, and the measurements would add 0.87.
    assert np.median(dist.std()) < 0.5


@pytest.mark.parametrize("method", ["gai", "bmc", "bni"])
def test_known_label_errors_do_not_flatten_the_balanced_line(method):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(1500, 1 + (method == "bni"))).squeeze()
    X = rng.normal(true, 0.7).reshape(1500, -1)
    model = bp.BayesianPD(method, inference="map").fit(X, rng.normal(true, 0.7), label_std=0.7)
    # Taken as exact, these labels would give 4.5.
    np.testing.assert_allclose(model.predict(3 + 0 * X[:1]), 3, atol=0.45)


@each(BLR, PD)
def test_groups_make_the_posterior_as_wide_as_its_error(model):
    scores = []
    for seed in range(40 if model is BLR else 20):
        rng, groups = np.random.default_rng(seed), np.repeat(np.arange(20), 10)
        z = rng.normal(size=20)[groups] + 0.3 * rng.normal(size=200)
        y = z + 0.5 * rng.normal(size=20)[groups] + 0.3 * rng.normal(size=200)
        fit = clone(model).fit(inputs(model, rng, z, 40), y, groups=groups)
        # The true label is zero on average over these samples, or for this row.
        centre = rng.normal(size=(2000, 2)) if model is BLR else np.zeros((1, 2))
        frame = pd.DataFrame(centre, columns=fit.schema_.columns)
        means = fit.fitted_.sample_function(frame, "train", "cpu").mean(axis=1)
        scores.append(means.mean() / means.std())
    # Taken as independent, these rows would give 2.9.
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.45


@each(RBF, BLR, SHRINKAGE, PD)
@pytest.mark.parametrize("wild", [-700.0, 1e6])
def test_a_wild_label_moves_nothing(model, wild):
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, 150)
    X, y = inputs(model, rng, z), z + 0.3 * rng.normal(size=150)
    with pytest.warns(UserWarning, match="got no weight"):
        dirty = clone(model).fit(X, np.r_[wild, y[1:]])
    clean = clone(model).fit(X[1:], y[1:])
    np.testing.assert_allclose(dirty.predict(X[:20]), clean.predict(X[:20]), atol=1e-3)


def test_rare_labels_that_the_features_support_are_predicted():
    rng = np.random.default_rng(0)
    y = np.r_[rng.uniform(-31, -29, 6), rng.uniform(0, 4, 1500)]
    model = bp.BayesianPD().fit(rng.normal(y, 0.5)[:, None], y)
    assert model.predict([[-30.0]]).item() == pytest.approx(-30, abs=1)


@each(BLR, SHRINKAGE, PD)
def test_one_missing_value_code_does_not_erase_its_feature(model):
    rng = np.random.default_rng(0)
    samples = rng.normal(rng.uniform(-2, 2, (260, 1, 2)), 0.3, (260, 4, 2))
    y = samples[:, :, 0].mean(axis=1) + 0.2 * rng.normal(size=260)
    samples[3, :, 0] = [-999, 0, 0, 0] if model is not PD else -999
    X = samples.mean(axis=1) if model is PD else bp.Bags(list(samples))
    with pytest.warns(bp.DataNotice, match="-999 in 0 is far from all other values"):
        model = clone(model).fit(X[:160], y[:160])
    assert model.score(X[160:], y[160:]) > 0.9
    assert model.summary()["Cells"][0].startswith("-999 in")


@each(RBF, BLR, SHRINKAGE, PD)
def test_the_mean_of_a_yes_no_label_is_a_probability(model):
    rng = np.random.default_rng(0)
    y = rng.binomial(1, 0.15, 1500).astype(float)
    X = inputs(model, rng, 0.5 * y)
    chance = clone(model).fit(X[:500], y[:500]).predict(X[500:])
    assert np.all((chance >= 0) & (chance <= 1))
    for half in (chance < 0.15, chance >= 0.15):
        assert chance[half].mean() == pytest.approx(y[500:][half].mean(), abs=0.06)
    assert np.mean((chance - y[500:]) ** 2) < 0.7 * y.var()


@each(BLR, PD)
@pytest.mark.parametrize("vector", [False, True], ids=["scalar", "vector"])
def test_amounts_stay_positive_and_counts_whole(model, vector):
    rng = np.random.default_rng(0)
    z = rng.normal(size=900)
    X, both = inputs(model, rng, z), np.c_[rng.gamma(2, np.exp(z)), rng.poisson(np.exp(0.7 * z))]
    fits = [(clone(model).fit(X[:400], y[:400]), y) for y in ([both] if vector else both.T)]
    for target in ("train", "balanced") if model is PD or not vector else ("train",):
        found = [fit.predict_dist(X[400:], target).quantile([0.02, 0.5]) for fit, _ in fits]
        quantiles = np.dstack(found)
        assert quantiles.min() >= 0
        assert np.all(quantiles[..., 1] % 1 == 0)
    for fit, y in fits:
        assert covered(fit.predict_dist(X[400:]), y[400:]) == pytest.approx(0.9, abs=0.05)


def test_far_more_columns_than_rows():
    rng = np.random.default_rng(0)
    z = rng.normal(size=400)
    X = 0.15 * np.outer(z, rng.normal(size=3000)) + rng.normal(size=(400, 3000))
    y = z + 0.3 * rng.normal(size=400)
    model = bp.BayesianPD().fit(X[:100], y[:100])
    assert model.posterior_.draws["weights"].shape[-1] < 150
    dist = model.predict_dist(X[100:], "train")
    assert np.mean((dist.mean() - y[100:]) ** 2) < 0.5 * y.var()
    assert covered(dist, y[100:]) > 0.85
    layer = model.to_torch()
    linear = X[100:] @ layer.weight.detach().numpy()[0] + layer.bias.item()
    np.testing.assert_allclose(linear, model.predict(X[100:]), atol=0.05)
