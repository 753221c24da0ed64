"""Survival and exceedance curves: how many labels are expected above each value."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.predictive import Predictive
from bpd_prob.data import by_example

_POINTS, _SAMPLES, _SAMPLED_VALUES = 60, (100, 1000), 10**7


def exceedance(
    dist: Predictive,
    at: ArrayLike | None = None,
    *,
    by: Any = None,
    dimension: int = 0,
    level: float = 0.9,
    random_state: Any = 0,
) -> pd.DataFrame:
    """P(label > value) at some values, averaged over all rows or over those with one `by`.

    The columns are `value`, `mean`, `lower` and `upper`, after `group` if there are groups. The
    band holds, with the probability `level` at each value, the share of those rows whose label will
    exceed it. By default the values span nearly all labels. `dimension` picks one of a vector's.

    >>> dist = Predictive.from_grid([0.0, 4.0], np.zeros((50, 1)))
    >>> exceedance(dist, [1.0])["mean"].round(6).tolist()
    [0.75]
    """
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    count = int(np.clip(_SAMPLED_VALUES // len(dist), *_SAMPLES))
    labels = dist.sample(count, random_state).reshape(count, len(dist), -1)[..., dimension]
    if at is None:
        first, last = np.quantile(labels, [0.002, 0.99])
        at = np.unique(np.linspace(first, last, _POINTS))
    values = np.atleast_1d(np.asarray(at, dtype=float))
    above = 1 - dist.cdf_table(values).reshape(len(values), len(dist), -1)[..., dimension]
    names = np.zeros(len(dist)) if by is None else by_example(by, dist.ids, len(dist), "by")
    codes, groups = pd.factorize(names, sort=True, use_na_sentinel=False)
    tables = []
    for code, group in enumerate(groups):
        own = np.sort(labels[:, codes == code], axis=1)
        shares = [1 - np.searchsorted(each, values, side="right") / len(each) for each in own]
        lower, upper = np.quantile(shares, [(1 - level) / 2, (1 + level) / 2], axis=0)
        mean = above[:, codes == code].mean(axis=1)
        columns = {"group": group, "value": values, "mean": mean, "lower": lower, "upper": upper}
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True)
    return table.drop(columns="group") if by is None else table
