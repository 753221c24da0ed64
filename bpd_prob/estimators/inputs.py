"""The two kinds of input: bags of samples, and the rows of a table."""

from typing import Any

import pandas as pd

from bpd_models.backend import Array
from bpd_prob.data import Bags, align_labels, as_bags, as_table, table_labels
from bpd_prob.estimators.base import BayesianRegressor


class BagModel(BayesianRegressor):
    """An estimator whose example is a bag."""

    def _accept(self, X: Any) -> tuple[Bags, pd.Index]:
        bags = as_bags(X)
        return bags, bags.ids

    def _accept_labels(self, y: Any, X: Bags) -> Array:
        return align_labels(y, X)


class TableModel(BayesianRegressor):
    """An estimator whose example is a row."""

    def _accept(self, X: Any) -> tuple[pd.DataFrame, pd.Index]:
        table = as_table(X)
        return table, table.index

    def _accept_labels(self, y: Any, X: pd.DataFrame) -> Array:
        return table_labels(y, X)
