"""What a model has learned, and why it is unsure."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bpd_prob.analysis.reliability import bin_codes, span
from bpd_prob.data import listing
from bpd_prob.plot.canvas import BLUE, GREEN, GUIDE, RED, axes, legend_above, literal, name_bins

_PARTS = {"label_noise": BLUE, "weights": RED, "bag_sampling": GREEN}


def sample_function(
    table: pd.DataFrame, feature: Any = None, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """One feature of an `analysis.sample_function` table: its effect, with the credible band.

    `feature`, and for vector labels `label`, are by default the table's first.
    """
    for key, wanted in (("feature", feature), ("label", label)):
        if key in table:
            rows = table[key] == (table[key].iloc[0] if wanted is None else wanted)
            if not rows.any():
                raise ValueError(
                    f"there is no {key} {wanted!r} among {listing(table[key].unique())}"
                )
            table = table[rows]
    on = table["label"].iloc[0] if "label" in table else "the prediction"
    name = table["feature"].iloc[0]
    ax = axes(ax, name if isinstance(name, str) else f"feature {name}", f"effect on {on}")
    values, mean, lower, upper = (table[name] for name in ("value", "mean", "lower", "upper"))
    ax.axhline(0, **GUIDE)
    if isinstance(values.iloc[0], str):
        at = np.arange(len(table))
        ax.vlines(at, lower, upper, color=BLUE, alpha=0.3, linewidth=6)
        ax.plot(at, mean, "o", color=BLUE)
        slanted: Any = {"rotation": 45, "ha": "right"} if values.str.len().sum() > 30 else {}
        ax.set_xticks(at, map(literal, values), **slanted)
        ax.set_xlim(-0.5, len(table) - 0.5)
    else:
        ax.fill_between(values.astype(float), lower, upper, color=BLUE, alpha=0.25, linewidth=0)
        ax.plot(values.astype(float), mean, ".-", color=BLUE, markersize=4)
    return ax


def decomposition(
    table: pd.DataFrame,
    by: ArrayLike | None = None,
    *,
    name: str = "bag size",
    bins: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """An `analysis.decompose` table as stacked bars of the mean variance, in quantiles of `by`.

    `by` has a number for each row, such as `X.sizes`, and `name` says what it is. The default is
    the predictive sd. For vector labels, pass one label's columns: `table.xs(label, 1, level=1)`.
    """
    if table.columns.nlevels > 1:
        raise ValueError("variances are drawn for one label at a time: pass table.xs(label, 1, 1)")
    values = np.sqrt(table["total"].to_numpy()) if by is None else np.asarray(by, dtype=float)
    if values.shape != (len(table),):
        raise ValueError(f"by has shape {values.shape}, but the table has {len(table)} rows")
    codes = bin_codes(values, bins)
    means = table.groupby(codes).mean()
    ends = pd.Series(values).groupby(codes).agg(["min", "max"]).to_numpy()

    ax = axes(ax, "predictive sd" if by is None else name, "mean predictive variance")
    at, bottom = np.arange(len(means)), np.zeros(len(means))
    for part in table.columns.intersection(_PARTS):
        ax.bar(at, means[part], 0.7, bottom, color=_PARTS[part], label=part.replace("_", " "))
        bottom = bottom + means[part].to_numpy()
    name_bins(ax, (span(*pair) for pair in ends))
    legend_above(ax)
    return ax
