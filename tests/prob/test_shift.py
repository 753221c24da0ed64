from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline

import bpd_prob as bp
from bpd_prob.estimators.input_profile import InputProfile
from bpd_prob.shift.assumption import misfits
from bpd_prob.shift.ratios import ShiftLikelihood, _propose

QUICK = {"inference": "map", "random_state": 0}


def measure(y, seed):
    return (y + np.random.default_rng(seed).normal(size=len(y)))[:, None]


@pytest.fixture(scope="module")
def model():
    y = np.random.default_rng(0).normal(5, 1.5, 1200)
    estimator = bp.DebiasedRegressor(LinearRegression(), inference="map", random_state=0)
    return estimator.fit(measure(y, 1), y)


@pytest.fixture(scope="module")
def shifted(model):
    y = np.random.default_rng(2).normal(6.5, 1.0, 800)
    X = measure(y, 3)
    return X, y, bp.estimate_shift(model, X)


def test_a_shift_is_recovered(model, shifted):
    X, y, shift = shifted
    plain = stats.wasserstein_distance(model.predict_dist(X, target="train").mean(), y)
    assert stats.wasserstein_distance(shift.prior.sample(20_000, 0), y) < 0.5 * plain
    assert shift.probability > 0.999
    assert (shift.assumption, shift.misfits) == ("passed", ())
    low, high = shift.mean_interval(0.99)
    assert low < 6.5 < high < low + 0.6
    assert "mean label 6." in repr(shift)


@pytest.mark.filterwarnings("ignore:.*unlike all the training rows")
def test_a_shift_into_the_training_tail_is_not_overfitted():
    # Few training labels lie there, so the cost varies with them by about 0.07 and is averaged.
    costs, truth = [], bp.priors.GaussianMixture([1.0], [8.0], [1.0])
    for seed in range(0, 80, 10):
        seen, y = np.random.default_rng(seed).normal(5, 1.5, 1200), truth.sample(500, seed + 6)
        model, X = (
            bp.DebiasedRegressor(LinearRegression(), inference="map", random_state=0),
            measure(y, seed + 7),
        )
        model.fit(measure(seen, seed + 1), seen)
        shift = bp.estimate_shift(model, X)
        ours, ideal = (
            bp.metrics.nll(y, model.predict_dist(X, target)) for target in (shift, truth)
        )
        costs.append(ours - ideal)
        low, high = shift.mean_interval(0.99)
        assert low < 8.0 < high
    assert np.mean(costs) < 0.15


def test_the_band_holds_the_true_density(shifted):
    frame = shifted[2].to_frame(0.99)
    truth = (stats.norm(6.5).cdf(frame["right"]) - stats.norm(6.5).cdf(frame["left"])) / (
        frame["right"] - frame["left"]
    )
    assert frame["share"].sum() == pytest.approx(1)
    assert truth.between(frame["lower"] - 0.02, frame["upper"] + 0.02).mean() > 0.85


def test_it_serves_as_a_target_and_is_saved_with_the_model(model, shifted, tmp_path):
    X, y, shift = shifted
    before, after = (model.predict_dist(X, target=target) for target in ("train", shift))
    assert bp.metrics.nll(y, after) < bp.metrics.nll(y, before) - 0.1
    assert 0.86 < bp.metrics.coverage(y, after) < 0.94
    model.refit("map").set_params(target=shift).save(tmp_path / "model.bpd")
    np.testing.assert_array_equal(bp.load(tmp_path / "model.bpd").predict(X), after.mean())


@pytest.mark.parametrize("n", [1, 600])
def test_no_shift_gives_the_training_prior(model, n):
    y = np.random.default_rng(4).normal(5, 1.5, 600)
    X = measure(y, 5)
    shift = bp.estimate_shift(model, X[:n])
    before, after = (model.predict_dist(X, target=target) for target in ("train", shift))
    assert bp.metrics.nll(y, after) - bp.metrics.nll(y, before) < 0.02
    assert shift.probability < 0.7


def test_a_saved_model_estimates_the_same_shift_without_its_rows(model, shifted, tmp_path):
    X, _, shift = shifted
    model.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    assert loaded.fitted_.training is None
    np.testing.assert_allclose(bp.estimate_shift(loaded, X).shares, shift.shares)


@pytest.mark.parametrize("positive", [np.ones, lambda n: np.linspace(1, 3, n) + 1e-3])
def test_a_changed_share_of_zeros_is_recovered(positive):
    def population(n, zeros, seed):
        y = np.r_[np.zeros(int(n * zeros)), positive(n - int(n * zeros))]
        return measure(2 * y, seed), y

    model = bp.BayesianPD().fit(*population(1000, 0.8, 0))
    shift = bp.estimate_shift(model, population(1000, 0.4, 1)[0])
    zero = shift.to_frame(0.99).iloc[0]
    assert zero["atom"]
    assert zero["lower"] < 0.4 < zero["upper"] < zero["lower"] + 0.25
    assert np.exp(shift.prior.log_prob(0.0)) == pytest.approx(zero["share"], abs=1e-3)


def test_bags():
    X, y = bp.datasets.make_gamma_bags(600, sizes=30, random_state=0)
    model = bp.BLR(n_landmarks=20, random_state=0).fit(X[:300], y[:300])
    low = 300 + np.flatnonzero(y[300:] < 5.5)
    shift, truth = bp.estimate_shift(model, X[low]), y.to_numpy()[low]
    plain = stats.wasserstein_distance(model.predict(X[low]), truth)
    assert stats.wasserstein_distance(shift.prior.sample(20_000, 0), truth) < 0.5 * plain


def test_evidence_and_posterior_agree_with_quadrature():
    rng = np.random.default_rng(0)
    share = rng.beta(2, 1.5, 60)
    mixture = ShiftLikelihood(np.c_[1 - share, share], np.array([0.5, 0.5]), 60)
    theta = np.linspace(-8, 8, 4001)
    w = special.expit(theta)[:, None]
    density = np.prod(2 * ((1 - w) * (1 - share) + w * share), axis=1) * stats.norm.pdf(theta)
    draws, log_weights = _propose(mixture, np.array([[0.0], [1.0]]), rng)
    assert np.exp(log_weights).mean() == pytest.approx(np.trapezoid(density, theta), rel=0.03)
    mean = special.softmax(log_weights) @ draws[:, 1]
    assert mean == pytest.approx(np.average(theta, weights=density), abs=0.06)


def test_refusals():
    with pytest.raises(TypeError, match="wrap it in"):
        bp.estimate_shift(LinearRegression(), [[1.0]])
    X, y = bp.datasets.make_vote_shares(30, sizes=5, random_state=0)
    with pytest.raises(ValueError, match="scalar labels only"):
        bp.estimate_shift(bp.BLR(n_landmarks=5, random_state=0).fit(X, y), X)


def table(y, rng, width=3):
    return pd.DataFrame(y[:, None] + rng.normal(size=(len(y), width))).add_prefix("x")


def messy(y, rng):
    """Heavy tails, twins, blanks that depend on the label, and categories of few or many levels."""
    X = table(y, rng, 4)
    return X.assign(
        x1=np.exp(X["x1"]),
        x2=X["x2"].mask(rng.random(len(y)) < special.expit(y - 6)),
        x3=pd.Categorical(X["x3"].round().astype(int).astype(str)),
        twin=X["x0"] + 0.1 * rng.normal(size=len(y)),
        town=pd.Categorical(rng.integers(200, size=len(y)).astype(str)),
    )


def bags(y, rng, size=8):
    return bp.Bags.from_rows(table(np.repeat(y, size), rng), np.full(len(y), size))


def normal(mean, sd):
    return lambda n, rng: rng.normal(mean, sd, n)


def amounts(zeros):
    return lambda n, rng: (rng.random(n) > zeros) * rng.lognormal(1, 0.8, n)


def yes_no(share):
    return lambda n, rng: 2.0 * (rng.random(n) < share)


def profile_of(X, y, groups=None):
    return InputProfile.fit(bp.DebiasedRegressor(Ridge()).examples(X, y, groups), None)


def misfits_of(profile, X):
    return misfits(profile, profile.statistics(X)[:, profile.kept])


@pytest.mark.parametrize(
    ("inputs", "before", "after", "n_new"),
    [
        (table, normal(5, 1.5), normal(5, 1.5), 1000),
        (table, normal(5, 1.5), normal(7.5, 0.7), 1000),
        (table, normal(5, 1.5), normal(6, 0.01), 1000),
        (table, amounts(0.9), amounts(0.2), 1000),
        (table, yes_no(0.3), yes_no(0.95), 1000),
        (messy, normal(5, 1.5), normal(7, 1), 500),
        (messy, normal(5, 1.5), normal(3, 1), 3),
    ],
)
def test_a_true_label_shift_rarely_fails_the_test(inputs, before, after, n_new):
    failures = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        y = before(400, rng)
        profile = profile_of(inputs(y, rng), y)
        failures += bool(misfits_of(profile, inputs(after(n_new, rng), rng)))
    assert failures <= stats.binom(20, 0.01).ppf(0.995)


def test_a_wide_table_keeps_the_columns_that_follow_the_label():
    rng = np.random.default_rng(0)
    y, new = rng.normal(5, 1.5, 800), rng.normal(7, 1, 300)
    X, X_new = (
        np.c_[rng.normal(size=(len(labels), 400)), table(labels, rng)] for labels in (y, new)
    )
    profile = profile_of(X, y)
    assert len(profile.kept) < X.shape[1]
    assert misfits_of(profile, X_new) == ()
    X_new[:, 401] -= 2
    assert misfits_of(profile, X_new) == ("x401",)


def test_copies_and_groups_are_not_taken_for_independent_rows():
    rng, site = np.random.default_rng(0), np.arange(2000) // 200
    y, new = rng.normal(5, 1.5, (2, 2000))
    X, X_new = (table(labels, rng) + rng.normal(size=(10, 3))[site] for labels in (y, new))
    assert misfits_of(profile_of(X, y), X_new)
    assert not misfits_of(profile_of(X, y, site), X_new)
    assert not misfits_of(profile_of(table(y, rng), y), pd.concat([table(new[:30], rng)] * 50))


@pytest.mark.filterwarnings("ignore:.*point estimate:bpd_prob.DataNotice")
@pytest.mark.parametrize(
    ("estimator", "inputs"),
    [
        (bp.DebiasedRegressor(LinearRegression()), table),
        (bp.BayesianPD(), table),
        (bp.BLR(n_landmarks=10), bags),
        (bp.BagRegressor(n_landmarks=10), bags),
    ],
)
def test_a_moved_feature_is_named_and_no_shift_is_claimed(estimator, inputs, tmp_path):
    rng = np.random.default_rng(0)
    y, new = rng.normal(5, 1.5, (2, 300))
    estimator.set_params(**QUICK).fit(inputs(y, rng), y).save(tmp_path / "model.bpd")
    model, X = bp.load(tmp_path / "model.bpd"), inputs(new, rng)
    if inputs is table:
        X["x1"] += 2
    else:
        # Smaller bags are no reason to fail.
        assert bp.estimate_shift(model, bags(new + 0.5, rng, size=2)).assumption == "passed"
        X = bp.Bags.from_rows(X.collect().frame * [1, 1.4, 1], X.sizes)
    with pytest.warns(bp.DataNotice, match="'x1' does not fit"):
        shift = bp.estimate_shift(model, X)
    assert (shift.assumption, shift.misfits) == ("failed", ("x1",))
    assert shift.prior is shift.train_prior
    assert "does not explain 'x1'" in repr(shift)
    low, high = shift.mean_interval()
    assert low < 5 - 1 < 5 + 1 < high
    frame = shift.to_frame()
    np.testing.assert_allclose(frame["density"], frame["train_density"], rtol=1e-6)


def test_a_covariate_shift_fails_the_test():
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(2, 1000, 2))
    y = X.sum(axis=1) + rng.normal(size=1000)
    model = bp.DebiasedRegressor(LinearRegression(), **QUICK).fit(X, y)
    with pytest.warns(bp.DataNotice, match="No reweighting"):
        low, high = bp.estimate_shift(model, X_new + np.array([1, 0])).mean_interval()
    assert low < 1 < high


def test_new_blanks_alone_do_not_fail_the_test():
    rng = np.random.default_rng(0)
    y = rng.normal(5, 1.5, 1000)
    X = table(rng.normal(7, 1, 500), rng)
    X = X.assign(x0=X["x0"].mask(rng.random(500) < 0.5), x1=np.nan)
    assert misfits_of(profile_of(table(y, rng), y), X) == ()


def test_a_learner_of_sparse_rows_or_of_some_columns_is_tested():
    rng = np.random.default_rng(0)
    y, new = rng.normal(5, 1.5, (2, 300))
    X, moved = messy(y, rng), messy(new, rng).assign(x0=lambda X: X["x0"] + 2)
    chosen = make_column_transformer(("passthrough", ["x0", "twin"]))
    model = bp.DebiasedRegressor(make_pipeline(chosen, Ridge()), **QUICK).fit(X, y)
    with pytest.warns(bp.DataNotice, match="'x0' does not fit"):
        bp.estimate_shift(model, moved)
    with pytest.warns(bp.DataNotice, match="could not be tested.*'x3'"):
        bp.estimate_shift(model, moved.drop(columns="x3"))
    model = bp.DebiasedRegressor(Ridge(), **QUICK).fit(sparse.csr_array(table(y, rng)), y)
    with pytest.warns(bp.DataNotice, match="'x2' does not fit"):
        bp.estimate_shift(model, sparse.csr_array(table(new, rng) + np.array([0, 0, 2])))


def test_texts_and_earlier_files_get_an_estimate_that_is_untested():
    y = np.random.default_rng(0).normal(5, 1.5, 60)
    texts = [f"row{i} " + "big " * int(label) for i, label in enumerate(y)]
    reader = bp.DebiasedRegressor(make_pipeline(CountVectorizer(), Ridge()), **QUICK).fit(texts, y)
    saved = Path(__file__).parent / "archive" / "saved" / "format-2"
    earlier = bp.load(saved / "cli-table.bpd")
    for model, X in ((reader, texts), (earlier, pd.read_csv(saved / "table.csv"))):
        with pytest.warns(bp.DataNotice, match="could not be tested"):
            shift = bp.estimate_shift(model, X)
        assert shift.assumption == "untested"
        assert "could not be tested" in repr(shift)


def test_no_summary_is_of_a_few_rows():
    rng = np.random.default_rng(0)
    y = np.r_[np.zeros(100), np.ones(100), 2, 2, 50]
    assert profile_of(table(y, rng), y).counts.tolist() == [100, 103]
    assert profile_of(table(y[:103], rng), y[:103]) is None


@pytest.mark.parametrize(("n_train", "mean"), [(150, 5.0), (1500, 5.0), (600, 5.6)])
def test_intervals_cover_the_population(n_train, mean):
    repeats, covered, cells, truth = 12, 0, [], stats.norm(mean, 1.5)
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        y = rng.normal(5, 1.5, n_train)
        model = bp.DebiasedRegressor(LinearRegression(), cv=2, **QUICK).fit(table(y, rng), y)
        shift = bp.estimate_shift(model, table(truth.rvs(300, rng), rng))
        low, high = shift.mean_interval(0.9)
        covered += low < mean < high
        # The interval is no wider than twice that of the difference of two observed means.
        assert high - low < 2 * 3.29 * 1.5 * np.sqrt(1 / n_train + 1 / 300)
        frame = shift.to_frame(0.9)
        shares = np.diff(truth.cdf(shift.edges[1:-1]), prepend=0, append=1)
        density = pd.Series(shares / np.diff(shift.edges))
        cells.append(density.between(frame["lower"], frame["upper"]).mean())
    assert covered >= stats.binom(repeats, 0.9).ppf(0.01)
    assert np.mean(cells) > 0.9 - 3 * np.std(cells) / np.sqrt(repeats)
