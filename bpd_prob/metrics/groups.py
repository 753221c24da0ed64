"""Errors on the frequent and on the rare labels."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_prob.metrics.inputs import as_rows, paired
from bpd_prob.metrics.point import absolute_errors, squared_errors
from bpd_prob.metrics.regions import Regions, distance_from_mean, position


def shot_groups(
    y: ArrayLike,
    y_train: ArrayLike,
    *,
    bins: int = 20,
    bounds: tuple[float, float] | None = None,
    many: int = 100,
    few: int = 20,
) -> pd.DataFrame:
    """The `bin` of each label in `y`, and its `group` by the training labels in that bin.

    The group is "many" above `many` training labels, "few" under `few` or outside the training
    range, and "medium" otherwise. The bins are those of `balancing_weights(y_train)`.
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
    regions = Regions.fit(seen, bins, bounds)
    shots = regions.occupancy(positions, seen)
    codes = (shots <= many).astype(int) + (shots < few)
    group = pd.Categorical.from_codes(codes, ["many", "medium", "few"])
    return pd.DataFrame({"bin": regions.index(positions), "group": group})


def errors_by_shot(
    y: ArrayLike,
    pred: ArrayLike,
    y_train: ArrayLike,
    *,
    bins: int = 20,
    bounds: tuple[float, float] | None = None,
    many: int = 100,
    few: int = 20,
) -> pd.DataFrame:
    """Plain and balanced errors over all rows and in each of the `shot_groups`.

    A group that no row falls in has `rows` 0 and NaN errors.

    >>> errors_by_shot([0, 1], [0, 0], [0] * 200 + [1] * 5, bounds=(0, 1))[["rows", "mae"]]
            rows  mae
    all        2  0.5
    many       1  0.0
    medium     0  NaN
    few        1  1.0
    """
    rows = shot_groups(y, y_train, bins=bins, bounds=bounds, many=many, few=few).assign(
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
