"""The normal family without an engine, by which other bag models answer for subgroups."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_prob.data import Bags
from bpd_prob.estimators.aggregate.families import bounded_normal, count_rows, mean_outcomes
from bpd_prob.estimators.aggregate.initial import label_variances, start
from bpd_prob.estimators.aggregate.outcomes import Far, OutcomeModel
from bpd_prob.estimators.aggregate.subgroups import Subgroups

_DRAWS = 400


@dataclass(frozen=True, eq=False)
class NormalAggregate:
    """The normal family of `AggregateRegressor`, fitted in closed form beside another bag model.

    It needs no engine, and holds nothing about single training bags.
    """

    model: OutcomeModel

    @classmethod
    def fit(
        cls,
        bags: Bags,
        y: np.ndarray,
        *,
        seed: int,
        names: tuple[str, ...] = (),
        bounds: np.ndarray | None = None,
        shares: bool = False,
        weights: np.ndarray | None = None,
        label_std: np.ndarray | None = None,
    ) -> Self:
        """Fit to checked labels in the bags' order, with `bounds` [2] or [2, D] in their units."""
        rng, weights = np.random.default_rng(seed), np.ones(len(y)) if weights is None else weights
        family = bounded_normal(y, bags, bounds, shares)
        known = count_rows(family, bags) | {"weight": weights}
        outcomes = mean_outcomes(family, y, bags)
        if label_std is not None:
            known["label_variance"] = label_variances(family, label_std, outcomes, known["unit"])
        begun = start(family, bags, outcomes, known, None, seed)
        each = [regression.draws(_DRAWS, rng) for regression in begun.regressions]
        draws = {name: np.stack([one[name] for one in each], axis=1) for name in each[0]}
        constants = {"family": family, "priors": begun.priors, "within": np.zeros((0, 0))}
        return cls(OutcomeModel(begun.design, constants, draws, names, seed))

    def subgroups(self, bags: Bags, by: Any, y: Any = None, far: Far | None = None) -> Subgroups:
        """See `AggregateRegressor.predict_subgroups`."""
        return self.model.subgroups(bags, by, y, None, far)

    def sample_function(self, frame: pd.DataFrame) -> np.ndarray:
        """Draws [draws, rows, ...] of the mean outcome of each sample, in a typical bag."""
        return self.model.sample_function(frame)
