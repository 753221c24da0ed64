"""Figures about subgroups: their pooled labels, and what each area's total allows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from bpd_prob.data import listing
from bpd_prob.estimators.aggregate import Subgroups
from bpd_prob.plot.canvas import BLUE, COLOURS, GUIDE, RED, axes, dots, entry, legend_above, literal


def subgroups(
    groups: Subgroups, by: Any = None, *, level: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Each group's label over all the areas together, with its interval.

    `groups` comes from `predict_subgroups`, and `by` is its last column unless it is given. Sums
    are drawn per person, and vector labels get a colour each.
    """
    table = groups.per_person().pooled_frame(groups.index.names[-1] if by is None else by, level)
    is_vector = groups.mean().ndim == 2
    labels = table.index.unique(level=0) if is_vector else [None]
    name = groups.names[0] if groups.names and not is_vector else "label"
    ax = axes(ax, f"{name}, with its {100 * level:g}% interval", "")
    for number, label in enumerate(labels):
        rows = table.loc[label] if is_vector else table
        at = np.arange(len(rows)) + 0.6 * ((number + 0.5) / len(labels) - 0.5)
        colour = COLOURS[number % len(COLOURS)]
        ax.hlines(at, rows["lower"], rows["upper"], color=colour)
        ax.plot(rows["mean"], at, "o", color=colour, label=entry(label) if is_vector else None)
    ax.set_yticks(range(len(rows)), [_name(key) for key in rows.index])
    ax.set(ylim=(len(rows) - 0.5, -0.5), ylabel=literal(", ".join(map(str, rows.index.names))))
    if is_vector:
        legend_above(ax)
    return ax


def tomography(
    groups: Subgroups, group: Any = None, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """Each area's line of possible rates for one `group` and for all others (King, 1997).

    An area's total confines the two rates to a line, whose ends are the bounds of Duncan and Davis.
    The dot on it is the model's estimate. `groups` must have been predicted with `y=`. `group` is
    a value of its last column and `label` one of a vector's names; both default to the first.
    """
    rates, column = groups.per_person(), groups.index.get_level_values(-1)
    (low, high), mean = rates.bounds(), rates.mean()
    assert rates.totals is not None
    assert rates.shares is not None
    totals, group = rates.totals, column[0] if group is None else group
    if group not in column:
        raise ValueError(f"there is no group {group!r}; choose from {listing(column.unique())}")
    if mean.ndim == 2:
        names = list(groups.names or range(mean.shape[1]))
        if label is not None and label not in names:
            raise ValueError(f"there is no label {label!r}; choose from {listing(names)}")
        d = 0 if label is None else names.index(label)
        low, high, mean, totals = (values[:, d] for values in (low, high, mean, totals))
    mixed = (column == group) & (rates.shares < 1)
    if not (mixed.any() and np.isfinite([low[mixed], high[mixed]]).all()):
        raise ValueError(
            "there are no lines to draw: they need rates, shares or counts, and areas that hold "
            f"both {group!r} and others"
        )
    own = np.stack([low, high, mean])[:, mixed]
    share = rates.shares[mixed]
    points = np.stack([own, (totals[mixed] - share * own) / (1 - share)], axis=-1)
    ax = axes(ax, f"rate of {group}", "rate of all others")
    faint = min(0.6, max(0.08, 40 / len(share)))
    style: Any = {"colors": BLUE, "linewidths": 0.6, "alpha": faint, "rasterized": len(share) > 500}
    ax.add_collection(LineCollection(list(points[:2].swapaxes(0, 1)), label="possible", **style))
    ax.scatter(*points[2].T, color=RED, label="estimated", zorder=3, **dots(4 * len(share)))
    ax.axline((0, 0), slope=1, label="equal rates", **GUIDE)
    legend_above(ax)
    return ax


def _name(key: Any) -> str:
    return literal(", ".join(map(str, key)) if isinstance(key, tuple) else key)
