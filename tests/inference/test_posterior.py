"""Thinning, summaries, mixing statistics and conversion."""

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import signal

from bpd_inference import Diagnostics, Laplace, Posterior, log_prior, summarise, to_datatree
from bpd_inference.diagnostics import bulk_ess, r_hat, tail_ess


@pytest.fixture(scope="module")
def posterior():
    rng = np.random.default_rng(0)
    draws = {"w": rng.normal(size=(2, 500, 3)), "fixed": np.full((2, 500), 0.1)}
    return Posterior(draws, Diagnostics("nuts"), {"diverging": np.zeros((2, 500), bool)})


@pytest.mark.parametrize("chains", [1, 4])
def test_mixing_statistics_measure_autocorrelation_and_drift(chains):
    noise = np.random.default_rng(0).normal(size=(chains, 20_001 // chains, 2))
    draws = signal.lfilter([1], [1, -0.5], noise, axis=1)
    draws[0, :2500, 1] += 2
    assert bulk_ess(draws)[0] == pytest.approx(20_000 * (1 - 0.5) / (1 + 0.5), rel=0.15)
    assert tail_ess(draws)[0] > 5 * tail_ess(draws)[1]
    assert r_hat(draws)[0] < 1.01 < r_hat(draws)[1]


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


def test_power_scaling_tells_a_firm_prior_from_a_weak_one(conjugate):
    def sensitivity(noise):
        data = {**conjugate.data, "noise": np.float64(noise)}
        posterior = Laplace().fit(conjugate.program, data, seed=0)
        densities = log_prior(conjugate.program, data, posterior.draws)
        tree = to_datatree(posterior, conjugate.program.dims, log_prior=densities)
        return float(
            arviz_stats.psense(tree, var_names=["weights"], group="prior")["weights"].min()
        )

    assert sensitivity(0.1) < 0.05 < sensitivity(100.0)


DAYS = pd.date_range("2020-01-01", periods=2)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pd.Index([2**63 + 1, 2**63 + 2]), [2**63 + 1, 2**63 + 2]),
        (pd.Index([2**70, 1]), [str(2**70), "1"]),
        (pd.Index([2**60 + 1, None], dtype="Int64"), [str(2**60 + 1), "<NA>"]),
        (pd.CategoricalIndex([3, 5]), [3, 5]),
        (pd.Index([True, False]), [True, False]),
        (pd.Index(["é/1", None]), ["é/1", "nan"]),
        (pd.Index(["a", 1]), ["a", "1"]),
        (pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]), ["('a', 1)", "('b', 2)"]),
        (DAYS, list(DAYS)),
        (DAYS.tz_localize("UTC"), ["2020-01-01 00:00:00+00:00", "2020-01-02 00:00:00+00:00"]),
        (DAYS.to_period("D"), ["2020-01-01", "2020-01-02"]),
        (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"]),
    ],
)
def test_the_tree_survives_netcdf_with_any_ids(posterior, ids, expected, tmp_path):
    tree = to_datatree(posterior, {}, coords={"row": ids}, observed=np.zeros(2))
    tree.to_netcdf(tmp_path / "tree.nc")
    with xarray.open_datatree(tmp_path / "tree.nc") as read:
        assert list(read["observed_data"].indexes["row"]) == expected
        np.testing.assert_array_equal(read["posterior"]["w"], posterior.draws["w"])
