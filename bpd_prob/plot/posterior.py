"""A point estimate against the whole posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from sklearn.utils.validation import check_is_fitted

from bpd_prob.estimators.fitted import reported
from bpd_prob.plot.canvas import BACKDROP, BLUE, RED, axes, legend_above, literal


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
    check_is_fitted(model)
    draws = model.fitted_.reported_posterior().draws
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
    modes = (model.refit("map") if point is None else point).fitted_.reported_posterior().draws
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
