"""What the figures share: their axes, colours and wording."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, GREEN = COLOURS[:3]
BACKDROP = "#D5DDE5"
GUIDE: dict[str, Any] = {"color": "0.35", "linewidth": 1, "linestyle": "--"}


def axes(ax: Axes | None, xlabel: object, ylabel: object) -> Axes:
    """`ax`, or the axes of a new figure, labelled."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, *extra: Any, **options: Any) -> None:
    """Of the labelled artists on `ax`, and of any `extra` ones."""
    handles = [*ax.get_legend_handles_labels()[0], *extra]
    ax.legend(handles=handles, fontsize="small", edgecolor="none", **options)


def legend_above(ax: Axes, *extra: Any) -> None:
    """For figures that leave no room inside. A title that is set later goes above it."""
    legend(ax, *extra, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, columnspacing=1)
    # matplotlib lifts a title over the label of a top axis, but not over a legend.
    rows = -(-(len(ax.get_legend_handles_labels()[0]) + len(extra)) // 3)
    spacer = ax.secondary_xaxis("top", frame_on=False)
    spacer.tick_params(which="both", top=False, labeltop=False)
    spacer.set_xlabel("\n".join(" " * rows), labelpad=10)


def name_bins(ax: Axes, names: Iterable[str]) -> None:
    """Ticks at 0, 1, ... for ranges such as "3 to 5", which take two lines."""
    labels = [literal(name).replace(" to ", "\nto ") for name in names]
    ax.set_xticks(range(len(labels)), labels, fontsize="small")


def literal(text: object) -> str:
    r"""A user's text, which matplotlib would read as mathematics between dollar signs.

    >>> print(literal("$ in, $ out"))
    \$ in, \$ out
    """
    return str(text).replace("$", r"\$")


def entry(name: object) -> str:
    """A user's text for a legend, which leaves out labels that start with an underscore."""
    text = literal(name)
    return f" {text}" if text.startswith("_") else text


def label_name(y: Any) -> str:
    name = y.name if isinstance(y, pd.Series) else None
    return "label" if name is None else str(name)


def dots(count: int) -> dict[str, Any]:
    """Scatter options for this many points. A crowd is drawn as an image, to keep files small."""
    size = min(24.0, max(4.0, 6000 / count))
    return {"s": size, "linewidths": 0, "rasterized": count > 500}
