"""Errors by region of the label range: balanced over bins, by shot group, and in the tails."""

import math
from dataclasses import dataclass
from typing import TypedDict, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.labels import LabelSummary
from bpd_models.priors import LabelPrior
from bpd_models.priors.binned import FINE_LATTICE
from bpd_models.priors.tally import Tally
from bpd_prob.metrics.point import absolute_errors, as_rows, paired, squared_errors


class Binning(TypedDict, total=False):
    """The keywords of `balancing_weights`."""

    bins: int
    min_count: int
    bounds: tuple[float, float] | None


class ShotGrouping(TypedDict, total=False):
    """The keywords of `shot_groups`."""

    bins: int | None
    bounds: tuple[float, float] | None
    many: int
    few: int


_TARGET_CELLS = 20


def balancing_weights(
    y: ArrayLike, *, bins: int = 20, min_count: int = 1, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """Row weights [n] that sum to one and give every label bin the same total.

    There are `bins` equal bins over `bounds`, by default the range of `y`. If a few far labels
    would squeeze all the others into a few bins, the bins cover the others, and the far ones on
    each side share one more. Only rows outside stated `bounds`, or in a bin of under `min_count`
    rows, weigh nothing. Vector labels [n, D] are binned by Euclidean distance from their mean, and
    `bounds` is then a range of distances.

    >>> balancing_weights([0, 0, 0, 0, 1], bins=2, bounds=(0, 1))
    array([0.125, 0.125, 0.125, 0.125, 0.5  ])
    """
    cell = label_bins(y, bins, bounds)
    return bin_weights(cell, np.ones(len(cell)), min_count)


def label_bins(
    y: ArrayLike, bins: int = 20, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """The bin [n] of each label, counted from 1. It is 0 for a label outside stated `bounds`."""
    y = as_rows(y, "y")
    positions = position(y, y)
    cell = LabelBins.fit(positions, bins, bounds).index(positions)
    return (cell + 2) * (bounds is None or (cell >= 0) & (cell < bins))


def bin_weights(cell: np.ndarray, copies: np.ndarray, min_count: int = 1) -> np.ndarray:
    """`balancing_weights` of rows in the `label_bins` `cell` that occur `copies` times each."""
    counts = np.bincount(cell, copies)[cell] * (cell > 0)
    weights = np.divide(copies, counts, out=np.zeros(len(cell)), where=counts >= max(min_count, 1))
    if not weights.any():
        raise ValueError(
            f"no label bin holds min_count={min_count} of the {len(cell)} rows: lower min_count "
            "or bins, or widen bounds"
        )
    return weights / weights.sum()


def balanced_mae(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """Absolute error under `balancing_weights`, which takes `bins`, `min_count` and `bounds`.

    >>> balanced_mae([0, 0, 0, 0, 1], [0, 0, 0, 0, 0], bins=2, bounds=(0, 1))
    0.5
    """
    return float(absolute_errors(y, pred) @ balancing_weights(y, **binning))


def balanced_mse(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """Squared error under `balancing_weights`, which takes `bins`, `min_count` and `bounds`."""
    return float(squared_errors(y, pred) @ balancing_weights(y, **binning))


def balanced_rmse(y: ArrayLike, pred: ArrayLike, **binning: Unpack[Binning]) -> float:
    """The square root of `balanced_mse`."""
    return float(np.sqrt(balanced_mse(y, pred, **binning)))


def shot_groups(
    y: ArrayLike,
    y_train: ArrayLike,
    *,
    bins: int | None = None,
    bounds: tuple[float, float] | None = None,
    many: int = 100,
    few: int = 20,
) -> pd.DataFrame:
    """The `bin` of each label in `y`, and its `group` by the training labels in that bin.

    The group is "many" above `many` training labels, "few" under `few` or outside the training
    range, and "medium" otherwise. By default whole-number labels, such as ages, get a bin each,
    as in the literature, unless they span over 1,000. Otherwise the bins are those of
    `balancing_weights(y_train)`.
    """
    if few > many:
        raise ValueError(f"few={few} is above many={many}: the thresholds need few <= many")
    y, y_train = as_rows(y, "y"), as_rows(y_train, "y_train")
    if y.shape[1:] != y_train.shape[1:]:
        raise ValueError(
            f"y has shape {y.shape} but y_train has shape {y_train.shape}: "
            "they may differ only in their number of rows"
        )
    positions, seen = position(y, y_train), position(y_train, y_train)
    regions = LabelBins.fit(seen, 20 if bins is None else bins, bounds)
    low, high = np.ceil(regions.edges[0]), np.floor(regions.edges[-1])
    if bins is None and not np.any(seen % 1) and 0 <= high - low <= FINE_LATTICE:
        regions = LabelBins(np.arange(low, high + 2) - 0.5)
    shots = np.pad(np.histogram(seen, regions.edges)[0], 1)[regions.index(positions) + 1]
    codes = (shots <= many).astype(int) + (shots < few)
    group = pd.Categorical.from_codes(codes, ["many", "medium", "few"])
    return pd.DataFrame({"bin": regions.index(positions), "group": group})


def errors_by_shot(
    y: ArrayLike, pred: ArrayLike, y_train: ArrayLike, **grouping: Unpack[ShotGrouping]
) -> pd.DataFrame:
    """Plain and balanced errors over all rows and in each of the `shot_groups`.

    It takes their `bins`, `bounds`, `many` and `few`. A group that no row falls in has `rows` 0
    and NaN errors.

    >>> errors_by_shot([0, 1], [0, 0], [0] * 200 + [1] * 5, bounds=(0, 1))[["rows", "mae"]]
            rows  mae
    all        2  0.5
    many       1  0.0
    medium     0  NaN
    few        1  1.0
    """
    rows = shot_groups(y, y_train, **grouping).assign(
        absolute=absolute_errors(y, pred), squared=squared_errors(y, pred)
    )
    parts = {name: rows[rows["group"] == name] for name in rows["group"].cat.categories}
    return pd.DataFrame([_errors(part) for part in (rows, *parts.values())], index=["all", *parts])


def _errors(rows: pd.DataFrame) -> dict[str, float]:
    balanced = rows.groupby("bin")[["absolute", "squared"]].mean().mean()
    return {
        "rows": len(rows),
        "mae": rows["absolute"].mean(),
        "rmse": np.sqrt(rows["squared"].mean()),
        "balanced_mae": balanced["absolute"],
        "balanced_rmse": np.sqrt(balanced["squared"]),
    }


def tail_mae(y: ArrayLike, pred: ArrayLike, *, share: float = 0.05) -> float:
    """MAE on the `share` of rows farthest from the mean label: 0.05 is "tail 5%".

    Rows that tie with the last one taken are included, so row order does not matter.

    >>> tail_mae([0, 1, 2, 9], [0, 1, 2, 5], share=0.25)
    4.0
    """
    if not 0 < share <= 1:
        raise ValueError(f"share must be in (0, 1], such as 0.05 for the tail 5%, not {share}")
    y, pred = paired(y, pred)
    distance = distance_from_mean(y, y)
    # Rounding keeps 0.07 * 100 from becoming 8 rows.
    count = max(math.ceil(round(share * len(y), 6)), 1)
    return float(
        absolute_errors(y, pred)[distance >= np.partition(distance, -count)[-count]].mean()
    )


def distance_from_mean(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Euclidean distance [n] of each label in `y` from the mean of the `reference` labels.

    One wild label barely moves that mean.
    """
    return np.linalg.norm((y - LabelSummary.fit(reference).shift).reshape(len(y), -1), axis=1)


def position(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The number [n] by which a label is binned."""
    return y.reshape(-1) if y.size == len(y) else distance_from_mean(y, reference)


@dataclass(frozen=True)
class LabelBins:
    """Bins with the given edges. As in `np.histogram`, the last one includes its upper edge."""

    edges: np.ndarray

    @classmethod
    def fit(
        cls, positions: np.ndarray, bins: int, bounds: tuple[float, float] | None
    ) -> "LabelBins":
        """Equal bins over `bounds`, by default the `binned_range` of the positions."""
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        if bounds is None:
            bounds = tuple(Tally.of(positions).binned_range)
        elif not -np.inf < bounds[0] < bounds[1] < np.inf:
            raise ValueError(f"bounds must be finite (low, high) with low < high, not {bounds}")
        return cls(np.linspace(*bounds, bins + 1))

    def index(self, positions: np.ndarray) -> np.ndarray:
        """The bin of each position: −1 below the range, and the number of bins above it."""
        inside = np.searchsorted(self.edges[:-1], positions, side="right") - 1
        return np.where(positions > self.edges[-1], len(self.edges) - 1, inside)


def target_weights(
    y: np.ndarray, target: LabelPrior, weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Weights [n] under which labels with the given `weights` follow a target, where they can."""
    if target.dim > 1:
        return weights * balancing_weights(y) * np.exp(target.log_prob(y))
    weights = weights * np.isfinite(target.log_prob(y))
    # A target may be flat for ever, and only its part among these labels can be resolved.
    cells, ends = target.to_binned(), np.array([y.min(), y.max()])
    if np.diff(cells.cdf(ends))[0] <= 0:
        return weights
    cells = cells.truncated(ends)
    cuts = cells.cell_edges(_TARGET_CELLS)[1:-1]
    cell = np.searchsorted(cuts, y)
    mass, totals = np.diff(cells.cdf(cuts), prepend=0.0, append=1.0), np.bincount(cell, weights)
    return weights * mass[cell] / np.where(totals > 0, totals, 1.0)[cell]
