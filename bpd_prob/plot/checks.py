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
from bpd_prob.analysis import PredictiveCheck, pit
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
_REPLICATES = 50


def predicted_against_true(
    y: ArrayLike, dist: Predictive, *, dimension: int = 0, ax: Axes | None = None
) -> Axes:
    """Each predictive mean against its label, coloured by the predictive standard deviation.

    `dimension` picks one of a vector label's.
    """
    labels = dist.shift + dist.scale * dist.standardise(y)
    true, mean, sd = (_column(values, dimension) for values in (labels, dist.mean(), dist.std()))
    name = dist.names[dimension] if dist.names else label_name(y)
    ax = axes(ax, f"true {name}", f"predicted {name}")
    # A few very wide predictions must not take the whole colour scale.
    low, high = np.quantile(sd, [0.01, 0.99])
    points = ax.scatter(true, mean, c=sd, vmin=low, vmax=high, alpha=0.8, **dots(len(sd)))
    ax.axline((true.mean(), true.mean()), slope=1, **GUIDE)
    ax.figure.colorbar(points, ax=ax, label="predictive sd")
    return ax


def calibration(
    y: ArrayLike, dist: Predictive | Mapping[str, Predictive], *, ax: Axes | None = None
) -> Axes:
    """The share of labels inside each central interval, for one predictive or several by name.

    A calibrated model stays in the band at 95% of levels; one below it is overconfident. The
    labels should be held out, and follow the prior that the predictions assume.
    """
    named = dist if isinstance(dist, Mapping) else {"the model": dist}
    ax = axes(ax, "probability of the central interval", "share of labels inside it")
    n = len(next(iter(named.values())))
    band = np.array(stats.binom.interval(0.95, n, _LEVELS)) / n
    ax.fill_between(_LEVELS, *band, color=BACKDROP, linewidth=0, label="calibrated (95% band)")
    ax.plot([0, 1], [0, 1], **GUIDE)
    for (name, each), colour in zip(named.items(), cycle(COLOURS)):
        needed = np.sort(np.abs(2 * pit(y, each) - 1), axis=None)
        inside = np.searchsorted(needed, _LEVELS, side="right") / len(needed)
        ax.plot(_LEVELS, inside, color=colour, label=entry(name))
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
    simulated: Any = [_column(labels, dimension) for labels in check.replicated[:_REPLICATES]]
    lines = ax.plot(np.quantile(simulated, _LEVELS, axis=1), _LEVELS, color=BLUE, alpha=0.2, lw=0.8)
    lines[0].set_label("simulated")
    observed = np.quantile(_column(check.observed, dimension), _LEVELS)
    ax.plot(observed, _LEVELS, color=RED, linewidth=2, label="observed")
    legend(ax, loc="lower right")
    return ax


def _column(values: np.ndarray, dimension: int) -> np.ndarray:
    columns = values.reshape(len(values), -1)
    if not 0 <= dimension < columns.shape[1]:
        raise ValueError(f"dimension is {dimension}, but the labels have {columns.shape[1]}")
    return columns[:, dimension]
