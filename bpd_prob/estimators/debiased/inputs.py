"""A wrapped learner's inputs, which may be anything that scikit-learn can split into rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import indexable

from bpd_prob.data import Schema, is_numeric
from bpd_prob.estimators.territory import TableTerritory


@dataclass(frozen=True)
class Grouped:
    """Carries `groups` through the shared `fit`, beside the inputs."""

    X: Any
    groups: Any


def as_given(X: Any) -> tuple[Any, pd.Index]:
    """The inputs, converted only if their rows cannot be indexed, and the rows' ids."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return X, X.index
    X = indexable(X)[0]
    return X, pd.RangeIndex(X.shape[0] if hasattr(X, "shape") else len(X))


@dataclass(frozen=True, eq=False)
class NumericTerritory(TableTerritory):
    """Only a wrapped learner knows what its input means, unless that is a table of numbers."""

    @classmethod
    def of(cls, X: Any) -> Self | None:
        if not isinstance(X, pd.DataFrame | np.ndarray) or X.ndim != 2 or not X.size:
            return None
        table = pd.DataFrame(X, copy=False)
        if not (table.columns.is_unique and all(map(is_numeric, table.dtypes))):
            return None
        table = table.astype(float)
        return None if np.isinf(table.to_numpy()).any() else cls.fit(Schema.fit(table), table)

    def far(self, table: Any) -> np.ndarray:
        return super().far(pd.DataFrame(table, copy=False))
