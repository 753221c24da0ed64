"""Figures about the sizes of bags."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from bpd_prob.data import as_bags
from bpd_prob.plot.canvas import BLUE, COLOURS, GUIDE, RED, axes, dots, entry, legend

_SIZE_BINS = 10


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


def shrinkage(model: Any, X: Any, *, ax: Axes | None = None) -> Axes:
    """Each bag's predictive variance as a share of the labels' variance, against its size.

    For normal evidence and a normal prior that share is the prior's weight in the prediction: 1
    is a bag shrunk all the way to the typical label. Vector labels give the mean over dimensions.
    """
    bags = as_bags(X)
    shares = (model.predict_dist(bags, target="train").std() / model.labels_.scale) ** 2
    sizes = bags.effective_sizes
    points = pd.DataFrame({"size": sizes, "share": shares.reshape(len(bags), -1).mean(axis=1)})
    typical = points.groupby(pd.cut(np.log(sizes), _SIZE_BINS), observed=True).median()

    weighted = not np.array_equal(sizes, bags.sizes)
    ax = axes(ax, f"{'effective ' * weighted}bag size", "shrinkage: predictive / label variance")
    ax.scatter(*points.to_numpy().T, color=BLUE, label="bags", alpha=0.4, **dots(len(bags)))
    ax.plot(*typical.to_numpy().T, "o-", color=RED, markersize=4, label="median")
    ax.axhline(1, label="the prior alone", **GUIDE)
    ax.set(xscale="log", ylim=(0, None))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    legend(ax)
    return ax
