"""Censored labels through the estimators, their analyses, files and reports."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split

import bpd_prob as bp
from bpd_prob.plot.survival import turnbull

INF = np.inf
TAKERS = {
    "table": lambda **options: bp.DebiasedRegressor(target="train", random_state=0, **options),
    "linear": lambda **options: bp.BayesianPD(target="train", **options),
    "bags": lambda **options: bp.BagRegressor(nonlinear=False, random_state=0, **options),
}


def problem(name, n, seed=0):
    """Inputs for an estimator, and labels 3 + x + Normal(0, ½²)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    y = 3 + x[:, 0] + 0.5 * rng.normal(size=n)
    return (
        bp.Bags(list(x[:, None] + 0.3 * rng.normal(size=(n, 9, 2)))) if name == "bags" else x
    ), y


def censor(y, how="top"):
    if how == "top":
        return bp.Censored(np.minimum(y, 3.7), np.where(y >= 3.7, INF, y))
    if how == "bottom":
        return bp.Censored(np.where(y <= 2.7, -INF, y), np.maximum(y, 2.7))
    if how == "brackets":
        return bp.Censored(np.floor(y), np.floor(y) + 1)
    ends = np.random.default_rng(1).normal(3.5, 1, len(y))
    return bp.Censored(np.minimum(y, ends), np.where(y > ends, INF, y))


@pytest.fixture(scope="module", params=list(TAKERS))
def fitted(request):
    X, y = problem(request.param, 500)
    return TAKERS[request.param]().fit(X[:300], censor(y)[:300]), X, y


@pytest.mark.parametrize("how", ["top", "bottom", "brackets", "follow-up"])
@pytest.mark.parametrize("name", TAKERS)
def test_intervals_cover_the_labels_that_were_never_seen(name, how):
    X, y = problem(name, 1500)
    dist = TAKERS[name]().fit(X[:500], censor(y, how)[:500]).predict_dist(X[500:])
    # One fit's coverage varies by about 0.02.
    assert bp.metrics.coverage(y[500:], dist) == pytest.approx(0.9, abs=0.06)
    assert bp.metrics.coverage(censor(y, how)[500:], dist) == pytest.approx(0.9, abs=0.05)
    assert np.mean(dist.cdf(4.7)) == pytest.approx(stats.norm(3, 1.25**0.5).cdf(4.7), abs=0.035)
    assert bp.metrics.rmse(y[500:], dist.mean()) < 0.58


def test_few_censored_counts_are_covered_and_stay_whole():
    shares = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(330, 1))
        y = rng.poisson(np.exp(1 + 0.4 * X[:, 0])).astype(float)
        seen = bp.Censored(np.minimum(y, 5), np.where(y >= 5, INF, y))
        dist = TAKERS["table"](estimator=Ridge()).fit(X[:30], seen[:30]).predict_dist(X[30:])
        shares.append(bp.metrics.coverage(y[30:], dist, randomised=True))
        assert np.all(dist.sample(3, 0) % 1 == 0)
        assert dist.quantile(0.999).max() > 5
    assert np.mean(shares) == pytest.approx(0.9, abs=0.05)


def test_the_linear_model_finds_tobits_predictions():
    X, y = problem("linear", 1500)
    seen, x = censor(y), np.c_[np.ones(1500), X]

    def loss(theta):
        normal = stats.norm(x @ theta[:3], theta[3])
        return -np.where(seen.is_exact, normal.logpdf(seen.low), normal.logsf(seen.low)).sum()

    theta = optimize.minimize(loss, [3, 1, 0, 0.5], method="Nelder-Mead").x
    new = np.c_[np.linspace(-1.5, 1.5, 7), np.zeros(7)]
    mean, sd = TAKERS["linear"]().fit(X, seen).predict(new, return_std=True)
    np.testing.assert_allclose(mean, theta[0] + new @ theta[1:3], atol=0.08)
    np.testing.assert_allclose(sd, theta[3], rtol=0.15)


def test_log_prob_is_the_mass_between_the_limits(fitted):
    model, X, y = fitted
    dist, seen = model.predict_dist(X[300:]), censor(y[300:])
    expected = np.where(seen.is_exact, dist.log_prob(y[300:]), np.log1p(1e-16 - dist.cdf(3.7)))
    np.testing.assert_allclose(dist.log_prob(seen), expected, rtol=1e-6, atol=1e-9)
    assert model.score(X[300:], seen) == pytest.approx(-bp.metrics.nll(seen, dist))
    with pytest.raises(TypeError, match="censored"):
        bp.metrics.crps(seen, dist)


def test_the_programs_likelihood_is_the_predictives(fitted):
    model, _, y = fitted
    tree = model.to_arviz(100)
    own = np.log(np.exp(tree["log_likelihood"]["y"].values).mean(axis=(0, 1)))
    dist = model.fitted_.training_predictive("train", "a test")
    np.testing.assert_allclose(own, dist.log_prob(censor(y[:300])), atol=0.15)
    np.testing.assert_array_equal(np.isnan(tree["observed_data"]["y"]), y[:300] >= 3.7)
    assert -bp.analysis.loo(model, draws=200)["log_density"].mean() == pytest.approx(
        -own.mean(), abs=0.1
    )
    for check in (bp.analysis.posterior_predictive, bp.analysis.simulation_calibration):
        with pytest.raises(ValueError, match="censored"):
            check(model)


@pytest.mark.filterwarnings("ignore::bpd_prob.ConvergenceWarning")
@pytest.mark.parametrize("name", ["table", "linear"])
def test_nuts_agrees_with_laplace_on_limits_errors_and_weights(name):
    X, y = problem(name, 120)
    known = {"label_std": np.arange(120) % 2 * 0.2, "sample_weight": np.arange(120) % 3}
    model = TAKERS[name]().fit(X, censor(y, "follow-up"), **known)
    other = model.refit(bp.NUTS(draws=120, warmup=100, chains=1))
    np.testing.assert_allclose(other.predict(X), model.predict(X), atol=0.15)


def test_a_saved_model_predicts_and_refits_alike(fitted, tmp_path):
    model, X, _ = fitted
    model.save(tmp_path / "model.bpd", training_data=True)
    loaded = bp.load(tmp_path / "model.bpd")
    assert "above a limit" in str(loaded.summary())
    assert loaded.labels_.high == 3.7
    np.testing.assert_allclose(loaded.refit("laplace").predict(X[:9]), model.predict(X[:9]), 1e-6)


def test_order_and_copies_change_nothing():
    X, y = problem("table", 200)
    seen, order = censor(y, "follow-up"), np.random.default_rng(0).permutation(200)
    found = [
        TAKERS["table"](estimator=Ridge()).fit(X[at], seen[at]).predict(X[:20])
        for at in (np.arange(200), order, np.r_[order, order])
    ]
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-4)


def test_limits_are_paired_by_id_and_equal_ones_are_plain_labels():
    X, y = problem("table", 80)
    X = pd.DataFrame(X, [f"r{i}" for i in range(80)], ["a", "b"])
    seen, fit = censor(y), TAKERS["table"](estimator=Ridge()).fit
    named = bp.Censored(pd.Series(seen.low, X.index, name="wage"), seen.high)[::-1]
    model = fit(X, named)
    dist, names = model.predict_dist(X), model.labels_.names
    np.testing.assert_array_equal(dist.log_prob(named), dist.log_prob(seen))
    np.testing.assert_array_equal(dist.mean(), fit(X, seen).predict(X))
    np.testing.assert_array_equal(fit(X, bp.Censored(y, y)).predict(X), fit(X, y).predict(X))
    assert names == ("wage",)


@pytest.mark.parametrize("name", TAKERS)
def test_censored_labels_may_all_have_no_weight(name):
    X, y = problem(name, 100)
    model = TAKERS[name]().fit(X, censor(y), sample_weight=1.0 * (y < 3.7))
    assert model.predict(X).mean() == pytest.approx(y[y < 3.7].mean(), abs=0.3)


def test_a_fitted_model_is_corrected_with_censored_labels():
    X, y = problem("table", 1200)
    biased = LinearRegression().fit(X[:200], np.minimum(y[:200], 3.7))
    model = TAKERS["table"](estimator=biased, cv="prefit").fit(X[200:600], censor(y)[200:600])
    assert bp.metrics.coverage(y[600:], model.predict_dist(X[600:])) == pytest.approx(0.9, abs=0.06)
    assert model.tradeoff_.empty


@pytest.mark.parametrize("name", TAKERS)
def test_a_blank_coordinate_is_the_whole_line(name):
    X, first = problem(name, 900)
    rng = np.random.default_rng(1)
    Y = np.c_[first, 10 * first + 3 * rng.normal(size=900)]
    seen = pd.DataFrame(np.where(rng.random(Y.shape) < 0.35, np.nan, Y), columns=["u", "v"])
    model = TAKERS[name]().fit(X[:400], seen[:400])
    dist = model.predict_dist(X[400:])
    assert bp.metrics.coverage(Y[400:], dist) == pytest.approx(0.9, abs=0.05)
    noise = np.array([0.5, np.hypot(5, 3)])
    assert np.all(np.sqrt(np.mean((dist.mean() - Y[400:]) ** 2, axis=0)) < 1.2 * noise)
    np.testing.assert_allclose(dist.log_prob(np.full((500, 2), np.nan)), 0, atol=1e-6)
    # The joint density, summed over the second label, is the first one's own.
    few = model.predict_dist(X[400:403])
    grid = np.linspace(-20, 80, 51)
    joint = np.exp([few.log_prob(np.c_[first[400:403], [v] * 3]) for v in grid])
    alone = np.exp(few.log_prob(np.c_[first[400:403], [np.nan] * 3]))
    np.testing.assert_allclose(2 * joint.sum(axis=0), alone, rtol=0.1)
    if name != "linear":
        errors = (dist.sample(20, 0) - dist.mean()).reshape(-1, 2)
        assert np.corrcoef(errors.T)[0, 1] == pytest.approx(0.86, abs=0.07)


@pytest.mark.parametrize("model", [bp.BLR(), bp.Shrinkage(), bp.AggregateRegressor()], ids=repr)
def test_other_estimators_name_the_three_that_take_them(model):
    X, y = problem("bags", 30)
    for seen in (censor(y), np.c_[y, np.where(y > 3, np.nan, y)]):
        with pytest.raises(ValueError, match="DebiasedRegressor, BagRegressor and BayesianPD"):
            model.fit(X, seen)


@pytest.mark.parametrize(
    ("low", "high", "bounds", "message"),
    [
        (np.arange(20), INF, None, "some an upper limit"),
        ([-INF, 5] * 10, [5, INF] * 10, None, "not all the same"),
        (np.arange(20), np.arange(20) + 1, (0, 10), "outside the bounds"),
        ([1, 2], [3, 4], None, "inconsistent lengths"),
    ],
)
def test_limits_that_cannot_be_fitted_are_refused(low, high, bounds, message):
    with pytest.raises(ValueError, match=message):
        bp.DebiasedRegressor(bounds=bounds).fit(problem("table", 20)[0], bp.Censored(low, high))


def test_scikit_learn_splits_and_tunes_with_them():
    X, y = problem("table", 150)
    model, seen = TAKERS["table"](estimator=Ridge()), censor(y)
    assert [len(each) for each in train_test_split(X, seen, test_size=50)] == [100, 50] * 2
    own = cross_val_score(model, X, seen, cv=3)
    named = cross_val_score(model, X, seen, cv=3, scoring=bp.metrics.scorer("nll"))
    np.testing.assert_allclose(own, named)
    search = GridSearchCV(model, {"estimator": [Ridge(), Ridge(positive=True)]}, cv=2).fit(-X, seen)
    assert search.best_index_ == 0


def test_comparisons_keep_only_the_scores_that_are_right():
    X, y = problem("table", 240)
    models = {"sound": TAKERS["table"](estimator=Ridge()), "linear": TAKERS["linear"]()}
    table = bp.compare(models, X, censor(y), cv=2)
    assert {"nll", "coverage", "loo_nll"} <= set(table)
    assert not {"crps", "rmse"} & set(table)
    held = bp.analysis.cross_predict(models["sound"], X, censor(y), cv=2)
    assert held.metrics().loc["nll", "value"] == pytest.approx(table.loc["sound", "nll"])
    assert not held.calibration().attrs["faults"]
    for refused in (held.debiasing, lambda: held.value("rmse")):
        with pytest.raises(ValueError, match="censored"):
            refused()


def test_calibration_finds_a_model_that_took_the_cap_for_a_label():
    X, y = problem("table", 1500)
    naive = TAKERS["table"](estimator=Ridge()).fit(X[:500], censor(y, "follow-up").low[:500])
    found = bp.analysis.calibration(censor(y, "follow-up")[500:], naive.predict_dist(X[500:]))
    assert "predictions are too low" in found.attrs["faults"]


@pytest.mark.parametrize("training_data", [True, False])
def test_the_report_recognises_them_and_draws_their_curve(training_data, tmp_path):
    X, y = problem("table", 200)
    bp.DebiasedRegressor(Ridge()).fit(X, censor(y)).save(tmp_path / "model.bpd", training_data)
    page = bp.report(bp.load(tmp_path / "model.bpd"), X, censor(y), tmp_path / "a.html", cv=2)
    text = page.read_text()
    assert "refitting the model" in text
    assert "predicts better than the label prior" in text
    assert "exceeds each value" in text
    assert "RMSE" not in text


@pytest.mark.parametrize("name", ["table", "linear"])
def test_the_band_of_an_exceedance_curve_holds_the_share_that_is_seen(name):
    hits = []
    for seed in range(8):
        X, y = problem(name, 420, seed)
        model = TAKERS[name](**({"estimator": Ridge()} if name == "table" else {}))
        dist = model.fit(X[:300], censor(y, "follow-up")[:300]).predict_dist(X[300:])
        by = np.arange(120) % 3
        table = bp.analysis.exceedance(dist, [2.0, 3.0, 4.0], by=by)
        seen = [np.mean(y[300:][by == row.group] > row.value) for row in table.itertuples()]
        hits += list((table["lower"] - 1e-9 <= seen) & (seen <= table["upper"] + 1e-9))
        assert np.all(table["upper"] - table["lower"] < 0.25)
    # The ends of a band on 40 rows are shares too, so it covers more than 90%.
    assert np.mean(hits) > 0.83


def test_turnbulls_estimate_is_kaplan_and_meiers_on_follow_up_times():
    seen = censor(problem("table", 150)[1], "follow-up")
    values, above = turnbull(seen.half_open([None])[:, 0])
    known = stats.ecdf(stats.CensoredData.right_censored(seen.low, ~seen.is_exact))
    np.testing.assert_allclose(above, known.sf.evaluate(values), atol=0.005)


def test_the_survival_plot_has_a_curve_a_band_and_dots_for_each_group(fitted):
    from matplotlib.figure import Figure

    model, X, y = fitted
    dist, by = model.predict_dist(X[300:]), ["$a$", "b"] * 100
    ax = bp.plot.survival(dist, censor(y[300:]), by=by, ax=Figure().add_subplot())
    assert len(ax.lines) == 4
    assert len(ax.collections) == 2
    value, mean = ax.lines[0].get_data()
    np.testing.assert_allclose(mean[-1], 1 - dist.cdf(value[-1])[::2].mean())
