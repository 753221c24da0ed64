"""The earlier home of `Subgroups`."""

from bpd_prob.estimators.aggregate.subgroups import Subgroups

__all__ = ["Subgroups"]
