import numpy as np
import pytest
from scipy import stats

import bpd_prob as bp
from bpd_prob import analysis
from bpd_prob.analysis.reliability import PitSample, uniformity


def normal(mean, sd=1.0):
    edges = np.linspace(-9, 9, 301)
    log_density = stats.norm.logpdf((edges[1:] + edges[:-1]) / 2, mean[:, None], sd)
    return bp.Predictive.from_grid(edges, log_density)


def test_a_perfect_model_is_calibrated_given_its_prediction_but_not_given_the_label():
    rng = np.random.default_rng(0)
    mean = rng.normal(size=2000)
    y = rng.normal(mean)
    dist = normal(mean)
    np.testing.assert_allclose(analysis.pit(y, dist), stats.norm.cdf(y, mean), atol=1e-3)
    by_prediction, by_label = (analysis.calibration(y, dist, by=b) for b in ("prediction", "label"))
    assert by_prediction["rows"].tolist() == [400] * 5 + [2000]
    assert by_label["pit_mean"].iloc[0] < 0.25
    assert all("no sign" in table.notes[-1] for table in (by_prediction, by_label))
    assert analysis.calibration(y + 0.3, dist, by="label").attrs["faults"] == {
        "predictions are too low": ""
    }


@pytest.mark.parametrize(("sd", "fault"), [(0.75, "too narrow"), (1.4, "too wide")])
def test_the_verdict_names_the_fault_in_words(sd, fault):
    rng = np.random.default_rng(0)
    mean = rng.normal(size=400)
    verdict = analysis.calibration(rng.normal(mean), normal(mean, sd)).attrs["verdict"]
    assert verdict.endswith(f"of the labels. The intervals are {fault}.")


def test_the_p_value_is_that_of_kolmogorov_and_smirnov():
    u = np.random.default_rng(0).beta(1.3, 1.1, 200)
    expected = 2 * min(stats.kstest(v, "uniform").pvalue for v in (u, np.abs(2 * u - 1)))
    assert uniformity(u) == pytest.approx(expected)


def test_the_uniformity_test_keeps_its_level():
    samples = np.random.default_rng(0).random((400, 50))
    assert 0.03 < np.mean([uniformity(u) < 0.1 for u in samples]) < 0.14


def test_copies_raise_no_false_alarm_and_idle_groups_cost_little():
    samples, groups = np.random.default_rng(0).random((100, 300)), np.arange(300) // 5
    ones = np.ones(300)
    told, blind = (
        np.mean([PitSample(u[groups], ones, known).p_value() < 0.05 for u in samples])
        for known in (groups, None)
    )
    assert told < 0.12 < 0.5 < blind
    assert np.median([PitSample(u, ones, groups).effective_count for u in samples]) > 250
