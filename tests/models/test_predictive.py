import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.normal import DiagonalNormal, Normal
from bpd_models.predictive import Predictive

RNG = np.random.default_rng(0)
LOC, SCALE = 3 * RNG.normal(size=(300, 1000)), RNG.uniform(0.2, 2, size=(300, 1))
IDS = pd.Index([f"b{i}" for i in range(1000)])
DIST = Predictive(lambda rows: Normal(NUMPY, LOC[:, rows], SCALE), IDS, shift=10.0, scale=2.0)
PARTS = stats.norm(10 + 2 * LOC, 2 * SCALE)
Y = RNG.normal(10, 5, size=1000)


def test_it_is_the_mixture_over_draws():
    assert DIST.log_prob(Y) == pytest.approx(np.log(PARTS.pdf(Y).mean(axis=0)))
    assert DIST.cdf(Y) == pytest.approx(PARTS.cdf(Y).mean(axis=0))
    assert DIST.mean() == pytest.approx(PARTS.mean().mean(axis=0))
    second = (PARTS.var() + PARTS.mean() ** 2).mean(axis=0)
    assert DIST.std() == pytest.approx(np.sqrt(second - DIST.mean() ** 2))


def test_quantiles_invert_the_cdf():
    for q, value in zip([1e-6, 0.5, 0.95], DIST.quantile([1e-6, 0.5, 0.95]), strict=True):
        assert DIST.cdf(value) == pytest.approx(q, rel=1e-6)


def test_quantiles_of_spikes_gaps_and_hard_ends_are_those_of_interpolation():
    rng = np.random.default_rng(1)
    edges = np.cumsum(10 ** rng.uniform(-6, 1, 41))
    mass = rng.dirichlet(np.full(40, 0.2), 200) + 1e-9
    cumulative = np.cumsum(np.insert(mass, 0, 0, axis=1), axis=1) / mass.sum(1, keepdims=True)
    dist, levels = Predictive.from_grid(edges, np.log(mass / np.diff(edges))), [0.9, 0.01, 0.4]
    expected = np.transpose([np.interp(levels, row, edges) for row in cumulative])
    np.testing.assert_allclose(dist.quantile(levels), expected, atol=1e-5)


def test_rows_of_a_sample_share_one_draw():
    loc = np.repeat(np.arange(300.0)[:, None], 1000, axis=1)
    dist = Predictive(lambda rows: Normal(NUMPY, loc[:, rows], np.array(1e-3)), IDS)
    samples = dist.sample(400, random_state=0)
    assert samples.shape == (400, 1000)
    assert samples.std(axis=1).max() < 2e-3
    assert stats.kstest(samples[:, 0] / 300, "uniform").pvalue > 0.01


def test_a_series_is_matched_by_id():
    assert DIST.log_prob(pd.Series(Y, IDS).iloc[::-1]) == pytest.approx(DIST.log_prob(Y))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"shape \(1000, 1\)"):
        DIST.log_prob(Y[:, None])
    with pytest.raises(ValueError, match="level is a probability"):
        DIST.interval(90)


def test_vector_labels_have_marginal_summaries_and_a_joint_density():
    loc, scale = RNG.normal(size=(1, 4, 2)), np.array([1.0, 3.0])
    dist = Predictive(
        lambda rows: DiagonalNormal(NUMPY, loc[:, rows], np.ones(2)),
        pd.RangeIndex(4),
        scale=scale,
        names=("a", "b"),
    )
    reference = stats.norm(loc[0] * scale, scale)
    assert dist.log_prob(np.ones((4, 2))) == pytest.approx(reference.logpdf(1).sum(axis=1))
    assert dist.to_frame(0.8)["b_upper"].to_numpy() == pytest.approx(reference.ppf(0.9)[:, 1])


def test_mass_at_a_default_bound_is_flagged():
    edges = np.linspace(0, 1, 201)
    grid = Predictive.from_grid(edges, [np.zeros(200), 100 * edges[1:]])
    dist = replace(grid, default_bounds=(0.0, 1.0))
    assert dist.to_frame()["at_bound"].tolist() == [False, True]
    assert dist.median() == pytest.approx([0.5, 1 - np.log(2) / 100], abs=1e-3)


def test_a_grid_pickles():
    dist = Predictive.from_grid([0.0, 1.0, 2.0], np.log([[3.0, 1.0]]))
    assert pickle.loads(pickle.dumps(dist)).mean() == pytest.approx([0.75])


def test_too_many_samples_are_refused_with_the_limit():
    with pytest.raises(ValueError, match="between 1 and 500,000 for 1,000 rows"):
        DIST.sample(10**9)
