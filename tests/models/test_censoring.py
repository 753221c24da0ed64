"""Censored labels: the container, the quick regression, the likelihoods and the copula."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

from bpd_models.backend import NUMPY
from bpd_models.censoring import Censored
from bpd_models.likelihoods.copula import fit_correlation, log_copula
from bpd_models.likelihoods.observation import Observation
from bpd_models.predictive import Predictive
from bpd_models.priors import Atoms, Binned
from bpd_models.transformation import Transformation, TransformationModel, completed

INF = np.inf


def test_it_selects_rows_and_keeps_ids_and_names():
    low = pd.Series([1.0, 2.0, np.nan], ["a", "b", "c"], name="dose")
    y = Censored(low, [1.0, np.nan, 4.0], strict=True)[[2, 1]]
    assert (y.low.tolist(), y.high.tolist()) == ([-INF, 2], [4, INF])
    assert (list(y.index), y.names, y.strict.all()) == (["c", "b"], ("dose",), True)
    assert len(y[np.array([True, False])]) == len(y[:1]) == len(y[0]) == len(y[[0], ...]) == 1


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        ([2.0], [1.0], "lower limit first"),
        ([INF], [INF], "lower limit first"),
        ([1.0, 2.0], [1.0, 2.0, 3.0], "one shape"),
        (["a"], [1.0], "numbers"),
        (1.0, 2.0, "shape"),
        (pd.Series([1.0], ["a"]), pd.Series([1.0], ["b"]), "indexes"),
    ],
)
def test_impossible_limits_are_refused(low, high, message):
    with pytest.raises(ValueError, match=message):
        Censored(low, high)


def test_it_is_never_taken_for_numbers():
    with pytest.raises(TypeError, match="DebiasedRegressor, BagRegressor and BayesianPD"):
        np.asarray(Censored([1.0], [2.0]))


def test_one_piece_is_the_tobit_model():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(800), rng.normal(size=800)]
    y = 1 + 2 * x[:, 1] + rng.normal(size=800)
    seen, above = np.minimum(y, 2.0), y > 2

    def loss(theta):
        normal = stats.norm(x @ theta[:2], theta[2])
        return -np.where(above, normal.logsf(seen), normal.logpdf(seen)).sum()

    intercept, slope, sd = optimize.minimize(loss, np.ones(3), method="Nelder-Mead").x
    limits = np.array([seen - 1e-5, np.where(above, INF, seen + 1e-5)])
    start = Transformation.straight(np.unique(seen), False, 1)
    fit = TransformationModel.fit(start, x, np.arange(2), limits, np.ones(800))
    assert 1 / fit.h.slopes[0] == pytest.approx(sd, rel=0.01)
    found = fit.h.inverse(np.array([[1.0, 0.0], [1.0, 1.0]]) @ fit.weights)
    np.testing.assert_allclose(found, [intercept, intercept + slope], atol=0.02)


@pytest.mark.parametrize("law", [stats.lognorm(1.0), stats.gamma(0.7), stats.poisson(30)])
def test_completed_labels_have_the_true_distribution(law):
    rng = np.random.default_rng(0)
    y, ends = law.rvs((2, 3000), random_state=rng).astype(float)
    limits = np.array([np.minimum(y, ends), np.where(y > ends, INF, y)])
    drawn = completed(limits, y > ends, [np.zeros((3000, 1))], np.ones(3000)).drawn
    assert np.all(drawn >= limits[0])
    assert np.all(drawn % 1 == 0) == np.all(y % 1 == 0)
    points = law.ppf([0.2, 0.5, 0.8])
    # Kaplan and Meier's standard error at the last point is about 0.015.
    np.testing.assert_allclose(np.mean(drawn[:, None] <= points, 0), law.cdf(points), atol=0.04)


@pytest.mark.parametrize("error", [0.0, 0.4])
@pytest.mark.parametrize("limits", [(-INF, -0.3), (0.2, 0.9), (0.5, INF), (-INF, INF)])
def test_the_overlap_within_limits_is_that_of_quadrature(limits, error):
    edges = np.linspace(-2, 2, 81)
    prior = Binned(edges, -np.abs(edges[1:]), atoms=Atoms([0.5], [0.2], rest=0.8))
    evidence = stats.norm(0.1, 0.5).pdf

    def chance(y):
        if error:
            return np.diff(stats.norm(y, error).cdf(limits))[0]
        return limits[0] < y <= limits[1]

    cuts = np.union1d(edges, np.clip(limits, -2, 2))
    pieces = [
        integrate.fixed_quad(np.vectorize(lambda y: evidence(y) * chance(y)), a, b)[0]
        * np.exp(prior.log_unrounded(np.array((a + b) / 2), NUMPY))
        for a, b in pairwise(cuts)
    ]
    expected = 0.8 * np.sum(pieces) + 0.2 * evidence(0.5) * chance(0.5)
    seen = Observation(np.array([error]), np.array([limits]))
    found = seen.log_overlap(NUMPY, np.array([0.1]), np.array([0.5]), prior)
    assert np.exp(found[0]) == pytest.approx(expected, rel=3e-3)


def test_a_limit_holds_its_atom_unless_it_is_strict():
    dist = Predictive.from_cells(Binned.fit([0, 1, 1, 2, 2, 2, 3, 3] * 50), [], np.zeros((4, 1)))
    mass = np.array([dist.mass(k)[0] for k in range(4)])
    y = Censored([2, 2, -INF, -INF], [INF, INF, 1, 1], strict=[False, True, False, True])
    above = 1 - dist.cdf(3)[0]
    expected = [mass[2:].sum() + above, mass[3] + above, mass[:2].sum(), mass[0]]
    np.testing.assert_allclose(np.exp(dist.log_prob(y)), expected, rtol=1e-9)
    ends = y.half_open(dist.atoms)[:, 0].clip(-9, 9)
    np.testing.assert_allclose(dist.cdf(ends[:, 1]) - dist.cdf(ends[:, 0]), expected, atol=1e-6)


CORRELATION = np.array([[1, 0.85, -0.4], [0.85, 1, -0.3], [-0.4, -0.3, 1]])


def test_the_copula_integrates_limits_and_blanks_out():
    z = np.array([[[-INF, 0.7, 0.2], [-INF, 0.7, -INF], [-1, 0.5, -INF]]] * 2)
    z[1] = [[INF, 0.7, 0.2], [INF, 0.7, INF], [0.5, INF, 0.3]]
    levels, normal = stats.norm.cdf(z), stats.multivariate_normal
    pair = normal(cov=CORRELATION[1:, 1:]).pdf([0.7, 0.2]) / stats.norm.pdf([0.7, 0.2]).prod()
    box = normal(cov=CORRELATION, seed=0).cdf(z[1, 2], lower_limit=z[0, 2])
    box /= np.prod(levels[1, 2] - levels[0, 2])
    np.testing.assert_allclose(np.exp(log_copula(CORRELATION, levels)), [pair, 1, box], rtol=0.04)


def test_limits_and_blanks_do_not_weaken_the_correlation():
    rng = np.random.default_rng(0)
    u = stats.norm.cdf(rng.multivariate_normal(np.zeros(3), CORRELATION, 3000))
    levels = np.array([np.minimum(u, 0.6), np.where(u > 0.6, 1.0, u)])
    levels[:, rng.random(u.shape) < 0.3] = [[0.0], [1.0]]
    np.testing.assert_allclose(fit_correlation(levels, np.ones(3000)), CORRELATION, atol=0.06)
