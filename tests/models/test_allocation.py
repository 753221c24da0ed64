"""Draws of an area's parts, against the exact conditional distributions."""

import numpy as np
import pytest
from scipy import special, stats

from bpd_models.likelihoods.allocation import Parts, draw_outcomes, draw_rates

DRAWS = 20_000
LOADINGS = np.array([[0.08, 0.12, 0.0], [0.05, 0.0, 0.04]])


def repeated(*values):
    return tuple(np.broadcast_to(value, (DRAWS, *np.shape(value))) for value in values)


def one_area(people, counted=False):
    people = np.array(people, dtype=float)
    return Parts(np.array([0]), people / people.sum(), people if counted else None)


def test_normal_parts_follow_the_conditional_normal():
    parts, mean, noise = one_area([3, 7]), np.array([0.4, 0.9]), np.array([0.01, 0.002])
    rng = np.random.default_rng(0)
    rates = draw_rates("identity", parts, repeated(mean, LOADINGS, noise), np.array([0.6]), rng)
    covariance = LOADINGS @ LOADINGS.T + np.diag(noise)
    cross = covariance @ parts.shares
    gain = cross / (parts.shares @ cross)
    std = np.sqrt(np.diag(covariance) - gain * cross)
    np.testing.assert_allclose(rates @ parts.shares, 0.6)
    wanted = mean + gain * (0.6 - parts.shares @ mean)
    assert np.all(np.abs(rates.mean(axis=0) - wanted) < 4 * std / np.sqrt(DRAWS))
    np.testing.assert_allclose(rates.std(axis=0), std, rtol=4 / np.sqrt(2 * DRAWS))


@pytest.mark.parametrize("link", ["log", "probit"])
def test_rates_have_the_programs_moments(link):
    mean, rng = np.array([0.4, 0.05]), np.random.default_rng(0)
    rates = draw_rates(link, one_area([3, 7]), repeated(mean, LOADINGS, np.zeros(2)), None, rng)
    variance = np.sum(LOADINGS**2, axis=1)
    if link == "probit":
        variance /= 1 + variance / (mean * (1 - mean))
    assert np.all(np.abs(rates.mean(axis=0) - mean) < 4 * stats.sem(rates))
    squares = (rates - mean) ** 2
    assert np.all(np.abs(squares.mean(axis=0) - variance) < 4 * stats.sem(squares))


@pytest.mark.parametrize("total", [0.55, 0.75, 0.95])
def test_bounded_rates_agree_with_quadrature_along_the_line_of_the_total(total):
    parts, rng = one_area([3, 7]), np.random.default_rng(0)
    moments = repeated(np.array([0.4, 0.9]), LOADINGS, np.zeros(2))
    probits = special.ndtri(draw_rates("probit", parts, moments, None, rng))
    first = np.linspace(max(0, (total - 0.7) / 0.3), 1, 4001)[1:-1]
    line = special.ndtri(np.column_stack([first, (total - 0.3 * first) / 0.7]))
    joint = stats.multivariate_normal(probits.mean(axis=0), np.cov(probits.T))
    density = joint.pdf(line) / stats.norm.pdf(line).prod(axis=1)
    rates = draw_rates("probit", parts, moments, np.array([total]), rng)
    rates, _ = draw_outcomes(parts, rates, (0, 1), np.array([total]), rng)
    reached = np.interp(np.quantile(rates[:, 0], [0.05, 0.95]), first, density.cumsum())
    np.testing.assert_allclose(rates @ parts.shares, total)
    assert np.diff(reached)[0] / density.sum() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("limit", "people", "events", "exact"),
    [
        (1.0, [40, 60], 35, stats.nchypergeom_fisher(100, 40, 35, (0.6 / 0.4) / (0.2 / 0.8))),
        (1.0, [3, 30], 8, stats.nchypergeom_fisher(33, 3, 8, (0.6 / 0.4) / (0.2 / 0.8))),
        (np.inf, [10, 60], 15, stats.binom(15, 6 / 18)),
    ],
)
def test_counts_given_their_total_are_near_the_exact_distribution(limit, people, events, exact):
    parts, (rates,) = one_area(people, counted=True), repeated([0.6, 0.2])
    total = np.array([events / sum(people)])
    counts = draw_outcomes(parts, rates, (0, limit), total, np.random.default_rng(0))[0] * people
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
    np.testing.assert_allclose(counts.sum(axis=1), events)
    assert counts[:, 0].mean() == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    assert counts[:, 0].std() == pytest.approx(exact.std(), rel=0.1)
