"""A fitted `AggregateRegressor`, which predicts areas' labels and their people's outcomes."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Data, Parameters, Program
from bpd_models.predictive import Predictive
from bpd_models.programs.aggregate import AGGREGATE, OutcomeFamily
from bpd_prob.data import Bags
from bpd_prob.estimators.aggregate.description import Variation, describe
from bpd_prob.estimators.aggregate.design import AreaDesign
from bpd_prob.estimators.aggregate.families import count_rows
from bpd_prob.estimators.aggregate.outcomes import OutcomeModel
from bpd_prob.estimators.aggregate.subgroups import CountedLabels
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.training_range import BagRange
from bpd_prob.summary import Section

_OUTCOME_DRAWS = 1000
# A published rate may have been rounded to two decimals, or to a whole number per 100 or more.
_ROUNDING = 0.005


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedAggregate(FittedModel):
    """`reason` says how the family was chosen, and `variation` how features vary between areas."""

    training_range: BagRange
    design: AreaDesign
    reason: str
    variation: Variation

    predictive_draws: ClassVar[int] = 64
    locations: ClassVar[tuple[str, ...]] = ()
    spreads: ClassVar[tuple[str, ...]] = ()

    @property
    def program(self) -> Program:
        return AGGREGATE

    @property
    def family(self) -> OutcomeFamily:
        return self.constants["family"]

    @property
    def outcomes(self) -> OutcomeModel:
        """The model of subgroups and individuals."""
        draws = self.posterior.thinned(_OUTCOME_DRAWS)
        return OutcomeModel(self.design, self.constants, draws, self.labels.names, self.seed)

    def rows(self, X: Bags, device: str, groups: Any = None) -> Rows:
        return self.design.rows(X, groups) | count_rows(self.family, X)

    def predict(
        self, X: Bags, index: pd.Index, target: Any, device: str, groups: Any = None
    ) -> Predictive:
        """Without the areas' `groups`, the higher level's effect counts as unknown."""
        if groups is None:
            return super().predict(X, index, target, device)
        dist = self.predictive(self.rows(X, device, groups), index, target)
        return replace(dist, far=partial(self.training_range.far, X))

    def predictor(self, target: Any) -> Predictor:
        if not (isinstance(target, str) and target == "train"):
            raise ValueError(
                "an aggregate label follows from its people's outcomes, so AggregateRegressor has "
                f"no label prior to swap for target={target!r}: use BagRegressor for that"
            )
        return _label_distribution

    def predictive(self, rows: Rows, index: pd.Index, target: Any) -> Predictive:
        dist = super().predictive(rows, index, target)
        if not self.family.counted:
            return dist
        steps = (rows["unit"] / rows["trials"]).reshape(-1, *[1] * np.ndim(self.labels.scale))
        given = {field.name: getattr(dist, field.name) for field in fields(dist)}
        return CountedLabels(**given, steps=steps, rounding=min(_ROUNDING * self.family.total, 0.5))

    def describe(self, target: Any) -> dict[str, Section]:
        return describe(self.outcomes, self.reason, self.variation)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> np.ndarray:
        draws = self.posterior.thinned(200)
        return replace(self.outcomes, draws=draws).sample_function(frame)


def _label_distribution(parameters: Parameters, data: Data) -> Any:
    return AGGREGATE.likelihood(NUMPY, parameters, data)
