"""Survival and exceedance curves."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bpd_models.censoring import Censored, with_blanks
from bpd_models.predictive import Predictive
from bpd_prob.analysis import exceedance
from bpd_prob.analysis.reliability import given_labels
from bpd_prob.data import by_example
from bpd_prob.plot.canvas import COLOURS, axes, entry, legend

_MOST_LIMITS, _ROUNDS = 200, 300


def survival(
    dist: Predictive,
    y: ArrayLike | Censored | None = None,
    *,
    by: Any = None,
    at: ArrayLike | None = None,
    dimension: int = 0,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The curves of `analysis.exceedance` with their bands, and dots for any labels `y`.

    The dots are the shares that were seen: for censored labels Turnbull's estimate, which is
    Kaplan and Meier's if they are censored on the right. A lone row's curve has no band.
    """
    limits = None if y is None else _limits(y, dist, dimension)
    if at is None and limits is not None:
        finite = limits[np.isfinite(limits)]
        at = np.linspace(finite.min(), finite.max(), 60)
    table = exceedance(dist, at, by=by, dimension=dimension, level=level)
    names = np.zeros(len(dist)) if by is None else by_example(by, dist.ids, len(dist), "by")
    codes, groups = pd.factorize(names, sort=True, use_na_sentinel=False)
    ax = axes(ax, dist.names[dimension] if dist.names else "label", "share above")
    curves = np.split(table[["value", "mean", "lower", "upper"]].to_numpy(), len(groups))
    for code, (curve, colour) in enumerate(zip(curves, cycle(COLOURS))):
        value, mean, lower, upper = curve.T
        ax.plot(value, mean, color=colour, label="predicted" if by is None else entry(groups[code]))
        if np.sum(codes == code) > 1:
            ax.fill_between(value, lower, upper, color=colour, alpha=0.2, linewidth=0)
        if limits is not None:
            seen = turnbull(limits[codes == code])
            label = "seen" if code == len(groups) - 1 else None
            ax.plot(*seen, ".", color=colour, markersize=3, label=label)
    ax.set_ylim(-0.02, 1.02)
    legend(ax)
    return ax


def turnbull(limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some limits, and the most likely share of labels above each. Labels lie in (a, b] [n, 2].

    >>> turnbull(np.array([[1, 1], [2, np.inf], [3, 3], [4, 4.0]]))[1].round(3)
    array([0.75 , 0.75 , 0.375, 0.   ])
    """
    values = np.unique(limits[np.isfinite(limits)])
    if not len(values):
        return values, values
    values = np.unique(np.quantile(values, np.linspace(0, 1, _MOST_LIMITS), method="nearest"))
    # A label may be in the cells from the first to the last, and cell k ends at values[k].
    last = np.searchsorted(values, limits[:, 1])
    first = np.minimum(np.searchsorted(values, limits[:, 0], side="right"), last)
    (first, last), counts = np.unique([first, last], axis=1, return_counts=True)
    size = len(values) + 1
    mass = np.full(size, 1 / size)
    for _ in range(_ROUNDS):
        below = np.r_[0.0, np.cumsum(mass)]
        each = counts / (below[last + 1] - below[first]) / len(limits)
        steps = np.bincount(first, each, size + 1) - np.bincount(last + 1, each, size + 1)
        mass *= np.maximum(np.cumsum(steps)[:-1], 0.0)
    return values, np.maximum(1 - np.cumsum(mass)[:-1], 0.0)


def _limits(y: ArrayLike | Censored, dist: Predictive, dimension: int) -> np.ndarray:
    if isinstance(y := with_blanks(y), Censored):
        return dist.in_order(y).half_open(dist.atoms)[:, dimension]
    return np.repeat(given_labels(y, dist).reshape(len(dist), -1)[:, [dimension]], 2, axis=1)
