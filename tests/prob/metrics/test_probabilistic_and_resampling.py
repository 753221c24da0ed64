import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.normal import Normal
from bpd_models.predictive import Predictive
from bpd_models.priors import Atoms, Binned
from bpd_prob import metrics


def normal(loc, scale, index=None):
    scale = np.broadcast_to(scale, loc.shape)
    index = pd.RangeIndex(len(loc)) if index is None else index
    return Predictive(lambda rows: Normal(NUMPY, loc[None, rows], scale[None, rows]), index)


class UnitNoiseLine(LinearRegression):
    def predict_dist(self, X):
        return normal(self.predict(X), 1.0)


@pytest.fixture
def calibrated():
    rng = np.random.default_rng(0)
    loc, scale = rng.normal(size=500), rng.uniform(0.5, 2, size=500)
    return rng.normal(loc, scale), loc, scale


def test_scores_of_a_normal_match_closed_forms(calibrated):
    y, loc, scale = calibrated
    dist, z = normal(loc, scale), (y - loc) / scale
    crps = scale * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    np.testing.assert_allclose(metrics.crps(y, dist, average=False), crps, rtol=0.01)
    assert metrics.crps(y, dist) == pytest.approx(crps.mean(), rel=1e-3)
    assert metrics.nll(y, dist) == pytest.approx(-stats.norm.logpdf(y, loc, scale).mean())
    assert metrics.coverage(y, dist, level=0.8) == np.mean(np.abs(z) < stats.norm.ppf(0.9))


def test_crps_of_a_bimodal_predictive_matches_the_integral():
    dist = Predictive.from_grid([0.0, 1.0, 4.0, 5.0], np.log([[3.0, 0.1, 1.0]] * 3))
    y, t = np.array([0.5, 3.0, 50.0]), np.linspace(0, 50, 200_001)
    cdf = np.interp(t, [0, 1, 4, 5], np.array([0, 3, 3.3, 4.3]) / 4.3)
    expected = np.trapezoid((cdf - (t >= y[:, None])) ** 2, t)
    np.testing.assert_allclose(metrics.crps(y, dist, average=False), expected, rtol=0.03)


@pytest.mark.parametrize("metric", [metrics.nll, metrics.coverage, metrics.crps])
def test_mismatched_labels_are_refused(metric):
    dist = normal(np.zeros(2), 1.0, pd.Index(["a", "b"]))
    with pytest.raises(ValueError, match="shape"):
        metric(np.zeros((2, 1)), dist)
    with pytest.raises(ValueError, match="different indexes"):
        metric(pd.Series([0.0, 1.0], index=["b", "a"]), dist)
    with pytest.raises(TypeError, match="predict_dist"):
        metric(np.zeros(2), np.zeros(2))


def test_bootstrap_error_is_that_of_a_mean(calibrated):
    y, loc, scale = calibrated
    for metric, pred, scores in [
        (metrics.mae, loc, np.abs(y - loc)),
        (metrics.nll, normal(loc, scale), -stats.norm.logpdf(y, loc, scale)),
    ]:
        found = metrics.bootstrap(metric, y, pred)
        assert found.low < found.value == pytest.approx(scores.mean())
        assert found.std_error == pytest.approx(stats.sem(scores), rel=0.1)


@pytest.mark.parametrize("name", ["mae", "rmse", "balanced_mae", "balanced_rmse"])
def test_resampling_row_scores_equals_recomputing_the_metric(calibrated, name):
    y, loc, _ = calibrated
    options = {"bins": 6, "min_count": 3, "bounds": (-4, 4)} if "balanced" in name else {}
    metric = partial(getattr(metrics, name), **options)
    quick, slow = (
        metrics.bootstrap(each, y, loc, n_resamples=30) for each in (metric, lambda *a: metric(*a))
    )
    assert vars(quick) == pytest.approx(vars(slow))


def test_scores_of_counts_are_sums_over_their_probabilities():
    rng, counts = np.random.default_rng(0), np.arange(30.0)
    chances = stats.poisson.pmf(counts, rng.uniform(0.05, 4, (3000, 1)))
    prior = Binned([0, 29], [0], atoms=Atoms(counts, np.ones(30), lattice=[0, 1]))
    dist = Predictive.from_cells(prior, counts[:-1], np.log(chances))
    y = np.sum(chances.cumsum(axis=1) < rng.random((3000, 1)), axis=1)
    crps = np.sum((chances.cumsum(axis=1) - (counts >= y[:, None])) ** 2, axis=1)
    np.testing.assert_allclose(metrics.crps(y, dist, average=False), crps, atol=1e-6)
    assert metrics.nll(y, dist) == pytest.approx(-np.log(chances[np.arange(3000), y]).mean())
    assert metrics.coverage(y, dist) > 0.94
    error = 3 * np.sqrt(0.09 / 3000)
    assert metrics.coverage(y, dist, randomised=True) == pytest.approx(0.9, abs=error)


def test_a_scorer_finds_the_model_inside_a_search_and_a_pipeline(calibrated):
    y, X = calibrated[0], calibrated[1][:, None]
    model = make_pipeline(StandardScaler(), UnitNoiseLine())
    search = GridSearchCV(model, {"unitnoiseline__fit_intercept": [True]}, cv=2).fit(X, y)
    expected = stats.norm.logpdf(y, search.predict(X)).mean()
    assert metrics.scorer("nll")(search, X, y) == pytest.approx(expected)


def test_differences_are_paired(calibrated):
    y, loc, _ = calibrated
    found = metrics.bootstrap(metrics.mae, y, loc, baseline=loc + 0.01)
    paired = np.abs(y - loc) - np.abs(y - loc - 0.01)
    assert found.std_error == pytest.approx(stats.sem(paired), rel=0.1)


def test_repeating_rows_within_groups_adds_no_confidence(calibrated):
    y, loc, _ = calibrated
    metric = partial(metrics.balanced_mae, bins=4, bounds=(-4, 4))
    once = metrics.bootstrap(metric, y, loc, n_resamples=50)
    y, loc, groups = (np.repeat(values, 4) for values in (y, loc, np.arange(500)))
    repeated = metrics.bootstrap(metric, y, loc, groups=groups, n_resamples=50)
    assert repeated.std_error == pytest.approx(once.std_error)


def test_scorers_work_in_cross_validation(calibrated):
    y, loc, _ = calibrated
    model = make_pipeline(StandardScaler(), UnitNoiseLine())
    score = partial(cross_val_score, model, loc[:, None], pd.Series(y), cv=2)
    mse = -score(scoring="neg_mean_squared_error")
    np.testing.assert_allclose(score(scoring=metrics.scorer("mse")), -mse)
    nll = pickle.loads(pickle.dumps(metrics.scorer("nll")))
    np.testing.assert_allclose(score(scoring=nll), -(mse + np.log(2 * np.pi)) / 2)
    with pytest.raises(ValueError, match="choose from mae"):
        metrics.scorer("bmae")
