"""Labels that are the mean or the sum of unseen outcomes, and the subgroups behind them."""

from bpd_prob.estimators.aggregate.normal import NormalAggregate
from bpd_prob.estimators.aggregate.subgroups import Subgroups

__all__ = ["NormalAggregate", "Subgroups"]
