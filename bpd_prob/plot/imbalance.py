"""Figures along the label axis: where debiasing helps, and where predictions lie."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from bpd_models.labels import LabelSummary
from bpd_models.priors import Binned
from bpd_models.targets import Target
from bpd_prob.metrics import absolute_errors
from bpd_prob.metrics.balanced import position
from bpd_prob.metrics.point import as_rows
from bpd_prob.plot.canvas import (
    BACKDROP,
    BLUE,
    COLOURS,
    GREEN,
    GUIDE,
    RED,
    axes,
    entry,
    label_name,
    legend,
    legend_above,
)
from bpd_prob.shift import Shift

_ERRORS = {"mae": "plain MAE", "balanced_mae": "balanced MAE"}


def debiasing(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A `HeldOut.debiasing` table: plain and balanced MAE under each target, ± a standard error."""
    ax = axes(ax, "", "held-out error")
    rows, at = table.loc[list(_ERRORS)], np.arange(len(_ERRORS))
    for offset, target, colour in ((-0.2, "train", BLUE), (0.2, "balanced", RED)):
        style: Any = {"color": colour, "capsize": 3, "label": f"target: {target}"}
        bars = ax.bar(at + offset, rows[target], 0.38, yerr=rows[f"{target}_se"], **style)
        ax.bar_label(bars, fmt="{:.3g}", padding=2, fontsize="small")
    ax.set_xticks(at, _ERRORS.values())
    ax.margins(y=0.1)
    legend_above(ax)
    return ax


def gain_by_label(
    y: ArrayLike,
    pred: ArrayLike,
    baseline: ArrayLike,
    y_train: ArrayLike | None = None,
    *,
    bins: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """How far the MAE of `pred` is below `baseline`'s in each label bin (Bayesian-PD's Figure 5).

    Bars carry ± one paired standard error, and stand over the histogram of `y_train` (by default
    of `y`). Vector labels are binned by their distance from the mean.
    """
    gain = absolute_errors(y, baseline) - absolute_errors(y, pred)
    labels = as_rows(y, "y")
    train = labels if y_train is None else as_rows(y_train, "y_train")
    positions, seen = position(labels, train), position(train, train)
    edges = _edges(np.r_[positions, seen], bins)
    by_bin = pd.Series(gain).groupby(pd.cut(positions, edges), observed=False)
    mean, error = by_bin.agg(["mean", "sem"]).to_numpy().T

    along = label_name(y) if labels.size == len(labels) else "distance from the mean label"
    ax = axes(ax, along, "gain in MAE over the baseline")
    counts = _shares(seen, edges)
    # Heights are shares of the axes, so the histogram needs no second scale.
    behind: Any = {"transform": ax.get_xaxis_transform(), "color": BACKDROP, "linewidth": 0}
    ax.fill_between(edges, np.r_[counts, 0] / counts.max(), step="post", **behind)
    centres, colours = (edges[1:] + edges[:-1]) / 2, np.where(mean > 0, BLUE, RED)
    ax.bar(centres, mean, 0.7 * np.diff(edges), color=colours, yerr=error, error_kw={"lw": 0.8})
    ax.axhline(0, **GUIDE)
    keys = {"better": BLUE, "worse": RED, "training labels": BACKDROP}
    legend_above(ax, *(Patch(color=colour, label=name) for name, colour in keys.items()))
    return ax


def marginals(
    y_train: ArrayLike,
    predictions: ArrayLike | Mapping[str, ArrayLike],
    target: Any = None,
    *,
    bounds: Any = None,
    label_scale: str = "linear",
    bins: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """The distributions of scalar training labels, of predictions, and of the target.

    `predictions` is an array, or several by name. Point predictions are always less spread than
    labels; pass `dist.sample(20)` to see the predictive's own marginal. `target`, `bounds` and
    `label_scale` are as in the estimators, and an estimated shift is drawn with its credible band.
    """
    train = as_rows(y_train, "y_train")
    if train.size != len(train):
        raise ValueError("marginals are drawn for one label at a time: pass one column of each")
    train = train.ravel()
    named = predictions if isinstance(predictions, Mapping) else {"predictions": predictions}
    values = {name: as_rows(np.ravel(each), "predictions") for name, each in named.items()}
    reach = [np.quantile(each, [0.01, 0.99]) for each in values.values()]
    edges = _edges(train, bins, np.ravel(reach))
    widths = np.diff(edges)

    ax = axes(ax, label_name(y_train), "density")
    filled: Any = {"fill": True, "color": BACKDROP, "label": "training labels"}
    ax.stairs(_shares(train, edges) / widths, edges, **filled)
    for (name, sample), colour in zip(values.items(), cycle(COLOURS)):
        density = _shares(sample, edges) / widths
        ax.stairs(density, edges, color=colour, linewidth=1.5, label=entry(name))
    if target is not None:
        seen, labels = Binned.fit(train, bounds=bounds), LabelSummary.fit(train)
        prior = Target.of(seen, labels, bounds=bounds, label_scale=label_scale).resolve(target)
        assert prior is not None
        ax.stairs(np.diff(prior.cdf(edges)) / widths, edges, label="target", **GUIDE)
    if isinstance(target, Shift):
        _draw_band(ax, target, widths[0])
        ax.set_xlim(edges[0], edges[-1])
    legend(ax)
    return ax


def _draw_band(ax: Axes, shift: Shift, width: float) -> None:
    """An atom's probability is drawn as the density that it adds to a bin of this `width`."""
    band = shift.to_frame()
    shade: Any = {"color": GREEN, "alpha": 0.2}
    lower, upper = band[["lower", "upper"]].mask(band["atom"], 0.0, axis=0).to_numpy().T
    ax.stairs(upper, shift.edges, baseline=lower, fill=True, label="its 90% band", **shade)
    atoms = band[band["atom"]]
    centres, (low, high) = (atoms["left"] + atoms["right"]) / 2, atoms[["lower", "upper"]].T.values
    ax.bar(centres, (high - low) / width, width, low / width, **shade)


def _edges(labels: np.ndarray, bins: int, also: ArrayLike = ()) -> np.ndarray:
    """Equal bins around the labels and `also`. With whole labels, each has as many numbers."""
    if bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins}")
    low, high = np.quantile(np.r_[labels, also], [0, 1])
    if np.all(labels % 1 == 0):
        low, high = np.round(low), np.round(high)
        width = np.ceil((high - low + 1) / bins)
        return low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    # The margin keeps an atom at either end inside.
    margin = 1e-6 * (high - low) or 0.5
    return np.linspace(low - margin, high + margin, bins + 1)


def _shares(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The share in each bin, which includes its right edge as a distribution function does."""
    return np.diff(np.searchsorted(np.sort(values), edges, side="right")) / len(values)
