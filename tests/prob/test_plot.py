import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import bpd_prob as bp

# Not valid as mathematics, so drawing fails if it is parsed.
DOLLARS = r"$\nonsense_$"


@pytest.fixture
def ax():
    """Axes that are rendered after the test, which has to leave the global style as it was."""
    figure, style = Figure(layout="constrained"), dict(matplotlib.rcParams.copy())
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="raw", dpi=40)
    assert dict(matplotlib.rcParams.copy()) == style


@pytest.fixture(scope="module")
def gamma():
    X, y = bp.datasets.make_gamma_bags(200, sizes=np.tile([5, 100], 100), random_state=0)
    y = y.rename(DOLLARS)
    return bp.BDR(n_landmarks=8, inference="laplace", random_state=0).fit(X, y), X, y


def test_predicted_against_true(gamma, ax):
    model, X, y = gamma
    dist = model.predict_dist(X)
    assert bp.plot.predicted_against_true(y, dist, ax=ax) is ax
    np.testing.assert_allclose(ax.collections[0].get_offsets(), np.c_[y, dist.mean()])
    np.testing.assert_allclose(ax.collections[0].get_array(), dist.std())
    assert ax.get_xlim() == ax.get_ylim()
    assert ax.get_aspect() == 1
    intervals = dict(zip(y, np.transpose(dist.interval(0.9)), strict=True))
    drawn = np.array(ax.collections[1].get_segments())
    assert len(drawn) == 60
    np.testing.assert_allclose(drawn[:, :, 1], [intervals[true] for true in drawn[:, 0, 0]])
    with pytest.raises(ValueError, match="the labels have 1"):
        bp.plot.predicted_against_true(y, dist, dimension=1, ax=ax)


def test_a_title_stands_clear_of_the_legend(gamma, ax):
    model, X, y = gamma
    title = bp.plot.predicted_against_true(y, model.predict_dist(X), ax=ax).set_title("A title")
    ax.figure.draw_without_rendering()
    assert title.get_window_extent().y0 >= ax.get_legend().get_window_extent().y1


def test_without_axes_a_figure_is_made():
    from matplotlib import pyplot

    drawn = bp.plot.error_by_small_share({"BLR": {0.0: 1.0, 0.5: 2.0}})
    assert drawn.figure.number in pyplot.get_fignums()
    pyplot.close(drawn.figure)


def test_error_by_small_share_averages_repeats(ax):
    errors = pd.DataFrame({DOLLARS: [1.0, 3.0, 5.0], "_b": [1.0, 1.0, 2.0]}, [0.0, 0.0, 0.5])
    bp.plot.error_by_small_share(errors, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0, 2], [0.5, 5]]
    assert len(ax.get_legend().texts) == 2
    with pytest.raises(ValueError, match="from 0 to 1"):
        bp.plot.error_by_small_share(errors.set_axis([0, 10, 50]), ax=ax)


def test_gain_by_label(ax):
    y = pd.Series([0.0, 0.0, 3.0, 3.0], name=DOLLARS)
    bp.plot.gain_by_label(y, [2, 2, 3, 4], [1, 1, 7, 7], ax=ax)
    np.testing.assert_array_equal(ax.containers[-1].datavalues, [-1, np.nan, np.nan, 3.5])


def test_marginals_are_densities(gamma, ax):
    model, X, y = gamma
    bp.plot.marginals(y, {DOLLARS: model.predict(X)}, "balanced", bounds=(4, 8), ax=ax)
    train, _, target = (patch.get_data() for patch in ax.patches)
    assert train.values @ np.diff(train.edges) == pytest.approx(1)
    np.testing.assert_allclose(target.values[1:-1], 0.25)


def test_marginals_give_an_estimated_shift_its_band(gamma, ax):
    model, X, y = gamma
    shift = bp.estimate_shift(model, X[y.to_numpy() > 6])
    bp.plot.marginals(y, model.predict_dist(X).sample(2, 0), shift, ax=ax)
    np.testing.assert_allclose(ax.patches[-1].get_data().values, shift.to_frame()["upper"])


def test_calibration_shows_overconfidence(ax):
    edges, y = np.linspace(-8, 8, 401), stats.norm.ppf(np.linspace(0.001, 0.999, 500))
    log_density = np.tile(-(((edges[1:] + edges[:-1]) / 2) ** 2) / 2, (500, 1))
    dists = {sd: bp.Predictive.from_grid(edges, log_density / sd**2) for sd in (1.0, 0.5)}
    bp.plot.calibration(y, dists, ax=ax)
    for line, sd in zip(ax.lines[1:], dists, strict=True):
        levels, inside = line.get_data()
        expected = 2 * stats.norm.cdf(sd * stats.norm.ppf((1 + levels) / 2)) - 1
        np.testing.assert_allclose(inside, expected, atol=0.01)


def test_coverage(gamma, ax):
    table = bp.analysis.held_out(*gamma).calibration("size")
    bp.plot.coverage(table, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata().astype(float), table["coverage"])


def test_small_bags_are_shrunk_more(gamma, ax):
    bp.plot.shrinkage(*gamma[:2], ax=ax)
    sizes, shares = ax.lines[0].get_data()
    assert sizes.tolist() == [5, 100]
    assert 1 > shares[0] > 2 * shares[1]


def test_map_lies_at_the_centre_of_laplaces_weights(gamma, ax):
    model, point = gamma[0], gamma[0].refit("map")
    bp.plot.map_over_posterior(model, point, parameters=["intercept", "weights"], max_rows=3, ax=ax)
    assert [tick.get_text().split(":")[0] for tick in ax.get_yticklabels()] == [
        "intercept",
        "weights[0]",
        "weights[1]",
    ]
    assert np.abs(ax.lines[0].get_xdata()).max() < 0.3
    with pytest.raises(ValueError, match="do not vary"):
        bp.plot.map_over_posterior(point, ax=ax)


def test_decomposition_stacks_to_the_total(gamma, ax):
    model, X, _ = gamma
    table = bp.analysis.decompose(model, X)
    bp.plot.decomposition(table, X.sizes, ax=ax)
    tops = [bar.get_y() + bar.get_height() for bar in ax.containers[-1]]
    np.testing.assert_allclose(tops, table["total"].groupby(X.sizes).mean())


@pytest.mark.parametrize("feature", [DOLLARS, "kind"])
def test_sample_function(ax, feature):
    mean = np.array([1.0, 2.0, 3.0, 4.0])
    table = pd.DataFrame(
        {"feature": np.repeat([DOLLARS, "kind"], 2), "value": [0, 1, DOLLARS, "b"]}
    )
    table = table.assign(mean=mean, lower=mean - 1, upper=mean + 1)
    bp.plot.sample_function(table, feature, ax=ax)
    assert list(ax.lines[-1].get_ydata()) == list(mean[table["feature"] == feature])
    with pytest.raises(ValueError, match="there is no feature 'x'"):
        bp.plot.sample_function(table, "x", ax=ax)


@pytest.mark.parametrize(("values", "style"), [([0.0, 1.0], "None"), ([0.0, 1.0, 2.0], "-")])
def test_a_yes_no_feature_is_two_points_and_no_line(ax, values, style):
    table = pd.DataFrame({"feature": "x", "value": values, "mean": values})
    bp.plot.sample_function(table.assign(lower=-1.0, upper=3.0), ax=ax)
    assert ax.lines[-1].get_linestyle() == style


def test_predictive_check(gamma, ax):
    model, _, y = gamma
    bp.plot.predictive_check(bp.analysis.posterior_predictive(model, draws=5), ax=ax)
    assert len(ax.lines) == 6
    np.testing.assert_allclose(ax.lines[-1].get_xdata()[[0, -1]], [y.min(), y.max()])
