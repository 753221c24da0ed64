"""The two kinds of input: bags of samples, and the rows of a table."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags

from bpd_models.backend import Array
from bpd_prob.data import Bags, Schema, align_labels, as_bags, as_table, table_labels
from bpd_prob.estimators.base import BayesianRegressor
from bpd_prob.estimators.territory import BagTerritory, TableTerritory


class BagModel(BayesianRegressor):
    """An estimator whose example is a bag."""

    territory_: BagTerritory

    @property
    def covariate_schema_(self) -> Schema | None:
        """The fitted bag-level columns, if any, which `read_bags` takes as `covariate_schema=`."""
        return self.territory_.covariates.schema if self.territory_.covariates else None

    def _accept(self, X: Any) -> tuple[Bags, pd.Index]:
        bags = as_bags(X)
        return bags, bags.ids

    def _accept_labels(self, y: Any, X: Bags) -> Array:
        return align_labels(y, X)

    def _survey(self, X: Bags) -> BagTerritory:
        return BagTerritory.fit(X)


class TableModel(BayesianRegressor):
    """An estimator whose example is a row."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to a DataFrame or 2-D array and its labels. A failed fit changes nothing."""
        table = as_table(X)
        super().fit(table, y)
        self.n_features_in_ = table.shape[1]
        if all(isinstance(name, str) for name in table.columns):
            self.feature_names_in_ = np.asarray(table.columns, dtype=object)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _accept(self, X: Any) -> tuple[pd.DataFrame, pd.Index]:
        table = as_table(X)
        return table, table.index

    def _accept_labels(self, y: Any, X: pd.DataFrame) -> Array:
        return table_labels(y, X)

    def _survey(self, X: Any) -> TableTerritory | None:
        return TableTerritory.fit(Schema.fit(X), X) if isinstance(X, pd.DataFrame) else None
