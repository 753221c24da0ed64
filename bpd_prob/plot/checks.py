"""Predictions against the labels that they are meant to predict."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike
from scipy import stats

from bpd_models.predictive import Predictive
from bpd_prob.analysis import PredictiveCheck
from bpd_prob.analysis.reliability import PitSample, bin_codes, given_labels, pit
from bpd_prob.plot.canvas import (
    BACKDROP,
    BLUE,
    COLOURS,
    GUIDE,
    RED,
    axes,
    dots,
    entry,
    label_name,
    legend,
    legend_above,
    name_bins,
)

_LEVELS = np.linspace(0, 1, 101)
_REPLICATES, _INTERVALS, _MOST_JITTERED = 50, 60, 30


def predicted_against_true(
    y: ArrayLike,
    dist: Predictive,
    *,
    dimension: int = 0,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Each predictive mean against its label, on equal axes, with its central `level` interval.

    The means are coloured by the predictive standard deviation, and up to 60 of them, spread over
    the labels' range, show their interval. A yes/no label is drawn in bins of the predicted
    probability instead, each at its share of ones, with that share's confidence interval.
    `dimension` picks one of a vector label's.
    """
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    true, mean = (_column(values, dimension) for values in (given_labels(y, dist), dist.mean()))
    name, atoms = dist.names[dimension] if dist.names else label_name(y), dist.atoms[dimension]
    if atoms is not None and not atoms.rest and np.isin(np.r_[atoms.points, true], (0, 1)).all():
        ax = axes(ax, f"true share of {name}", f"predicted probability of {name}")
        shown = _draw_shares(ax, true, mean, level)
    else:
        ax = axes(ax, f"true {name}", f"predicted {name}")
        sd, *ends = (_column(values, dimension) for values in (dist.std(), *dist.interval(level)))
        shown = _draw_means(ax, true, mean, sd, np.array(ends), level)
    low, high = shown.min(), shown.max()
    margin = 0.04 * (high - low) or 1.0
    ax.axline((low, low), slope=1, **GUIDE)
    ax.set(xlim=(low - margin, high + margin), ylim=(low - margin, high + margin), aspect="equal")
    legend_above(ax)
    return ax


def _draw_means(
    ax: Axes, true: np.ndarray, mean: np.ndarray, sd: np.ndarray, ends: np.ndarray, level: float
) -> np.ndarray:
    """Draw the means and some intervals [2, n], and return the values that the axes must show."""
    values, rng = np.unique(true), np.random.default_rng(0).spawn(1)[0]
    # Whole numbers are moved sideways a little, or all the rows of one would hide each other.
    if len(values) <= _MOST_JITTERED and np.all(values % 1 == 0):
        true = true + rng.uniform(-0.25, 0.25, len(true))
    order = np.lexsort((rng.random(len(true)), true))
    some = order[np.linspace(0, len(true) - 1, min(len(true), _INTERVALS)).round().astype(int)]
    # A few very wide predictions must take neither the whole colour scale nor the axes.
    low, high = np.quantile(sd, [0.01, 0.99])
    points = ax.scatter(true, mean, c=sd, vmin=low, vmax=high, alpha=0.8, **dots(len(sd)))
    style: Any = {"color": "0.75", "linewidth": 0.7, "zorder": 0, "label": f"{level:.0%} interval"}
    ax.vlines(true[some], *ends[:, some], **style)
    ax.figure.colorbar(points, cax=ax.inset_axes((1.04, 0, 0.04, 1)), label="predictive sd")
    return np.r_[true, mean, np.quantile(ends[0, some], 0.05), np.quantile(ends[1, some], 0.95)]


def _draw_shares(ax: Axes, true: np.ndarray, mean: np.ndarray, level: float) -> np.ndarray:
    """Draw a reliability diagram, and return the values that the axes must show."""
    codes = bin_codes(mean, int(np.clip(len(true) // 25, 2, 10)))
    bins = pd.DataFrame({"true": true, "mean": mean}).groupby(codes)
    means, ones, counts = bins.mean(), bins["true"].sum(), bins.size()
    tests = map(stats.binomtest, ones.astype(int), counts)
    ends = np.array([test.proportion_ci(level, "wilson") for test in tests]).T
    ax.scatter(means["true"], means["mean"], color=BLUE, s=24)
    ax.hlines(means["mean"], *ends, color=BLUE, alpha=0.5, label=f"{level:.0%} interval")
    return np.r_[0.0, ends.ravel(), means["mean"]]


def calibration(
    y: ArrayLike, dist: Predictive | Mapping[str, Predictive], *, ax: Axes | None = None
) -> Axes:
    """The share of labels inside each central interval, for one predictive or several by name.

    A calibrated model stays in the band at 95% of levels; one below it is overconfident. The
    labels should be held out, and follow the prior that the predictions assume. At atoms the
    intervals are randomised, as in `analysis.pit`.
    """
    named = dist if isinstance(dist, Mapping) else {"the model": dist}
    return coverage_curves({k: PitSample.of(pit(y, each)) for k, each in named.items()}, ax=ax)


def coverage_curves(samples: Mapping[str, PitSample], *, ax: Axes | None = None) -> Axes:
    """The figure of `calibration`, from PITs by name."""
    ax = axes(ax, "probability of the central interval", "share of labels inside it")
    n = round(next(iter(samples.values())).effective_count)
    band = np.array(stats.binom.interval(0.95, n, _LEVELS)) / n
    ax.fill_between(_LEVELS, *band, color=BACKDROP, linewidth=0, label="calibrated (95% band)")
    ax.plot([0, 1], [0, 1], **GUIDE)
    for (name, sample), colour in zip(samples.items(), cycle(COLOURS)):
        ax.plot(_LEVELS, list(map(sample.coverage, _LEVELS)), color=colour, label=entry(name))
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1.0))
    legend(ax, loc="upper left")
    return ax


def coverage(table: pd.DataFrame, *, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """An `analysis.calibration` table at this `level`: each bin's coverage, and its band."""
    ax = axes(ax, table.index.name, f"share inside the {level:.0%} interval")
    at = np.arange(len(table))
    low, high = (np.clip(level + side * table["coverage_se"], 0, 1) for side in (-2, 2))
    ax.vlines(at, low, high, color=BACKDROP, linewidth=16, label="calibrated (± 2 se)")
    ax.plot(at, table["coverage"], "o", color=BLUE, label="observed")
    ax.axhline(level, **GUIDE)
    name_bins(ax, table.index)
    ax.set_xlim(-0.5, len(table) - 0.5)
    ax.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    ax.locator_params(axis="y", steps=[1, 2, 5, 10])
    legend_above(ax)
    return ax


def predictive_check(check: PredictiveCheck, *, dimension: int = 0, ax: Axes | None = None) -> Axes:
    """The distribution function of the training labels, over those of simulated sets of labels."""
    ax = axes(ax, "label", "share of labels at or below")
    used = check.weights > 0
    sets = [check.observed, *check.replicated[:_REPLICATES]]
    labels = np.array([_column(each, dimension)[used] for each in sets])
    observed, *simulated = np.quantile(
        labels, _LEVELS, axis=1, weights=check.weights[used], method="inverted_cdf"
    ).T
    # Steps, so that the share stays level between two whole numbers.
    steps: Any = {"drawstyle": "steps-post"}
    lines = ax.plot(np.transpose(simulated), _LEVELS, color=BLUE, alpha=0.2, lw=0.8, **steps)
    lines[0].set_label("simulated")
    ax.plot(observed, _LEVELS, color=RED, linewidth=2, label="observed", **steps)
    legend(ax, loc="lower right")
    return ax


def error_by_small_share(errors: Any, *, metric: str = "MSE", ax: Axes | None = None) -> Axes:
    """Each model's error against the share of small bags, as in Law et al.'s gamma experiment.

    `errors` is a table with a column for each model, indexed by the share as a fraction. Rows with
    one share are repeats, and are drawn as their mean ± one standard error.
    """
    repeats = pd.DataFrame(errors).groupby(level=0)
    mean, error = repeats.mean(), repeats.sem().fillna(0.0)
    if not np.all((mean.index >= 0) & (mean.index <= 1)):
        raise ValueError(f"the index holds shares from 0 to 1, not {mean.index.tolist()}")
    ax = axes(ax, "share of small bags", metric)
    for name, colour, marker in zip(mean, cycle(COLOURS), cycle("os^Dv")):
        style: Any = {"color": colour, "marker": marker, "markersize": 4, "label": entry(name)}
        ax.errorbar(mean.index, mean[name], error[name], **style)
    ax.xaxis.set_major_formatter(PercentFormatter(1.0))
    legend(ax)
    return ax


def _column(values: np.ndarray, dimension: int) -> np.ndarray:
    columns = values.reshape(len(values), -1)
    if not 0 <= dimension < columns.shape[1]:
        raise ValueError(f"dimension is {dimension}, but the labels have {columns.shape[1]}")
    return columns[:, dimension]
