"""Ecological inference: the labels of subgroups within bags, as joint draws."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.predictive import Predictive


@dataclass(frozen=True, eq=False, repr=False)
class Subgroups(Predictive):
    """A `Predictive` indexed by (bag, subgroup), with each subgroup's total sample `weights`."""

    weights: pd.Series = field(kw_only=True)

    def draws(self, n: int = 1000, random_state: Any = None) -> pd.DataFrame:
        """A row per draw, and a column per subgroup (after a level for vector labels' names).

        One row shares its posterior draw, so differences of columns are draws of a contrast.
        """
        values = self.sample(n, random_state)
        if values.ndim == 2:
            return pd.DataFrame(values, columns=self.index)
        names = self.names or range(values.shape[2])
        frames = [pd.DataFrame(part, columns=self.index) for part in np.moveaxis(values, 2, 0)]
        return pd.concat(frames, axis=1, keys=names, names=["label"])

    def pooled(self, by: Any, n: int = 1000, random_state: Any = None) -> pd.DataFrame:
        """`draws` of the weighted mean over subgroups with the same values of `by`, across bags.

        Multiply by `weights.groupby(by).sum()` for totals.
        """
        draws, keys = self.draws(n, random_state).T, list(by) if isinstance(by, list) else [by]
        copies = len(draws) // len(self)
        weights = pd.Series(np.tile(self.weights, copies), draws.index)
        levels = [0, *keys] if draws.index.nlevels > self.index.nlevels else keys
        totals = draws.mul(weights, axis=0).groupby(level=levels, sort=False, dropna=False).sum()
        return totals.div(weights.groupby(level=levels, sort=False, dropna=False).sum(), axis=0).T
