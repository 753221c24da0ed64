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
from bpd_prob.metrics.balanced import LabelBins, position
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
    regions = LabelBins.fit(position(train, train), bins, None)
    edges = regions.edges
    by_bin = pd.Series(gain).groupby(regions.index(position(labels, train))).agg(["mean", "sem"])
    mean, error = by_bin.reindex(range(bins)).to_numpy().T

    along = label_name(y) if labels.size == len(labels) else "distance from the mean label"
    ax = axes(ax, along, "gain in MAE over the baseline")
    counts = np.histogram(position(train, train), edges)[0]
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
    train, labels = train.ravel(), LabelSummary.fit(train.ravel())
    named = predictions if isinstance(predictions, Mapping) else {"predictions": predictions}
    values = {name: as_rows(np.ravel(each), "predictions") for name, each in named.items()}
    ends = np.array(
        [(labels.low, labels.high), *(np.quantile(v, [0.01, 0.99]) for v in values.values())]
    )
    edges = np.histogram_bin_edges([], bins, (ends.min(), ends.max()))

    def density(sample: np.ndarray) -> np.ndarray:
        return np.histogram(sample, edges)[0] / (len(sample) * np.diff(edges))

    ax = axes(ax, label_name(y_train), "density")
    ax.stairs(density(train), edges, fill=True, color=BACKDROP, label="training labels")
    for (name, sample), colour in zip(values.items(), cycle(COLOURS)):
        ax.stairs(density(sample), edges, color=colour, linewidth=1.5, label=entry(name))
    if target is not None:
        seen = Binned.fit(labels.clip(train), bounds=bounds)
        prior = Target.of(seen, labels, bounds=bounds, label_scale=label_scale).resolve(target)
        assert prior is not None
        ax.stairs(np.diff(prior.cdf(edges)) / np.diff(edges), edges, label="target", **GUIDE)
    if hasattr(target, "to_frame"):
        band = target.to_frame()
        shade: Any = {"fill": True, "color": GREEN, "alpha": 0.2, "label": "its 90% band"}
        ax.stairs(band["upper"], target.edges, baseline=band["lower"].to_numpy(), **shade)
        ax.set_xlim(edges[0], edges[-1])
    legend(ax)
    return ax
