"""Thinning, summaries, mixing statistics and conversion."""

import arviz_stats
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal

from bpd_inference import Diagnostics, Posterior, summarise, to_datatree
from bpd_inference.mixing import bulk_ess, r_hat, tail_ess


@pytest.fixture(scope="module")
def posterior():
    rng = np.random.default_rng(0)
    draws = {"w": rng.normal(size=(2, 500, 3)), "fixed": np.full((2, 500), 0.1)}
    return Posterior(draws, Diagnostics("nuts"), {"diverging": np.zeros((2, 500), bool)})


@pytest.mark.parametrize("correlation", [-0.4, 0.0, 0.9])
def test_mixing_agrees_with_arviz(correlation):
    noise = np.random.default_rng(0).standard_t(3, size=(4, 1001, 3))
    draws = signal.lfilter([1], [1, -correlation], noise, axis=1).round(1)
    draws[0, :, 2] += 0.3
    axes = {"chain_axis": 0, "draw_axis": 1}
    np.testing.assert_allclose(r_hat(draws), array_stats.rhat(draws, **axes), rtol=1e-6)
    np.testing.assert_allclose(bulk_ess(draws), array_stats.ess(draws, **axes), rtol=0.02)
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    np.testing.assert_allclose(tail_ess(draws), tail, rtol=0.02)


def test_chains_are_thinned_evenly(posterior):
    np.testing.assert_array_equal(
        posterior.thinned(4)["w"], posterior.draws["w"][:, ::250].reshape(4, 3)
    )
    assert len(posterior.thinned(10**6)["w"]) == 1000


def test_a_summary_has_a_row_for_each_number(posterior):
    table = summarise(posterior, level=0.5)
    assert list(table.index) == ["w[0]", "w[1]", "w[2]", "fixed"]
    assert list(table.columns) == ["mean", "sd", "lower", "upper", "ess", "r_hat"]
    assert table.loc["w[1]", "upper"] == pytest.approx(0.674, abs=0.15)
    assert table.loc["fixed", "sd"] == 0
    assert table.loc["fixed", ["ess", "r_hat"]].isna().all()


def test_the_tree_has_named_axes_and_serves_loo(posterior):
    w, y = posterior.draws["w"], np.zeros(3)
    tree = to_datatree(
        posterior,
        {"w": ("feature", "output"), "absent": ("knot",)},
        coords={"feature": ["a", "b", "c"], "row": [7, 8, 9]},
        observed=y,
        log_likelihood=-0.01 * w**2,
        posterior_predictive=w,
    )
    assert tree["posterior"]["w"].dims == ("chain", "draw", "feature")
    assert tree["posterior_predictive"]["y"].dims == ("chain", "draw", "row")
    assert tree["observed_data"]["row"].values.tolist() == [7, 8, 9]
    assert not tree["sample_stats"]["diverging"].any()
    assert arviz_stats.loo(tree, pointwise=True).elpd_i.shape == (3,)
