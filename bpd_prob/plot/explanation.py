"""Figures of a fitted model: what it has learned, why it is unsure, and its posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

from bpd_prob.analysis.reliability import bin_codes, span
from bpd_prob.data import Bags, as_bags, listing
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.fitted import reported
from bpd_prob.plot.canvas import (
    BACKDROP,
    BLUE,
    GREEN,
    GUIDE,
    RED,
    axes,
    dots,
    legend,
    legend_above,
    literal,
    name_bins,
)

_SIZE_BINS = 10
_PARTS = {"label_noise": BLUE, "weights": RED, "bag_sampling": GREEN}


def sample_function(
    table: pd.DataFrame, feature: Any = None, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """One feature of an `analysis.sample_function` table: its effect, with the credible band.

    A category, or a feature with two values such as yes and no, is drawn as separate points.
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
    if isinstance(values.iloc[0], str) or len(values) <= 2:
        at, values = (
            np.arange(len(table)),
            values.map(lambda v: v if isinstance(v, str) else f"{v:g}"),
        )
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


def shrinkage(model: Any, X: Any, *, ax: Axes | None = None) -> Axes:
    """Each bag's predictive variance as a share of the labels' variance, against its size.

    For normal evidence and a normal prior that share is the prior's weight in the prediction: 1
    is a bag shrunk all the way to the typical label. Vector labels give the mean over dimensions.
    """
    bags, fit = as_bags(X), fitted(model)
    sd = fit.predict(bags, bags.ids, "train", model.device).std()
    return variance_by_size(bags, sd / fit.labels.scale, ax=ax)


def variance_by_size(bags: Bags, spread: np.ndarray, *, ax: Axes | None = None) -> Axes:
    """The figure of `shrinkage`, from the bags' predictive sds [n] or [n, D] over the labels'."""
    sizes, shares = bags.effective_sizes, spread**2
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


def map_over_posterior(
    model: Any,
    point: Any = None,
    *,
    parameters: str | Sequence[str] | None = None,
    max_rows: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """Each parameter's posterior and 90% interval, with the MAP estimate marked on it.

    `model` was fitted by NUTS or another engine with draws, and `point` is `model.refit("map")`,
    which is run if not given. Rows are standardised, and their labels give the mean ± sd. Scalars
    come first, then the leading entries of arrays, up to `max_rows`.
    """
    draws = fitted(model).reported_posterior().draws
    names = [parameters] if isinstance(parameters, str) else parameters
    if names is None:
        names = sorted(reported(draws), key=lambda name: draws[name].size)
    if unknown := [name for name in names if name not in draws]:
        raise ValueError(f"the model has no parameter {unknown[0]!r}; it has {', '.join(draws)}")
    entries = [
        (name, at)
        for name in names
        for at in np.ndindex(draws[name].shape[2:])
        if np.ptp(draws[name][:, :, *at]) > 0
    ][:max_rows]
    if not entries:
        raise ValueError("these parameters do not vary in the fit: pass model.refit('nuts')")
    if point is None:
        fitted(model).training_data("map_over_posterior without `point`")
        point = model.refit("map")
    modes = fitted(point).reported_posterior().draws
    values = np.array([draws[name][:, :, *at].ravel() for name, at in entries])
    mode = np.array([modes[name][:, :, *at].mean() for name, at in entries])
    mean, sd, rows = values.mean(axis=1), values.std(axis=1), -np.arange(len(entries))
    scores = (values.T - mean) / sd

    ax = axes(ax, "posterior sds from the mean", "")
    violins: Any = ax.violinplot(
        scores, rows, orientation="horizontal", widths=0.85, showextrema=False
    )
    for body in violins["bodies"]:
        body.set(color=BACKDROP, alpha=1)
    ax.hlines(rows, *np.quantile(scores, [0.05, 0.95], axis=0), color=BLUE, label="90% interval")
    ax.plot((mode - mean) / sd, rows, "D", color=RED, markersize=5, label="MAP")
    ax.set_xlim(np.array([-1, 1]) * max(4.0, 1.1 * np.abs((mode - mean) / sd).max()))
    titles = [f"{name}{list(at) if at else ''}" for name, at in entries]
    ax.set_yticks(
        rows, [literal(f"{t}: {m:.3g} ± {s:.2g}") for t, m, s in zip(titles, mean, sd, strict=True)]
    )
    key = Patch(color=BACKDROP, label=f"posterior ({model.posterior_.diagnostics.engine})")
    legend_above(ax, key)
    return ax
