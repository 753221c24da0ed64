"""Vector labels that are the parts of a whole."""

from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.joint import Simplex
from bpd_models.targets import label_bounds
from bpd_prob.estimators.aggregate.families import share_total, sum_to
from bpd_prob.estimators.examples import Examples


def find_simplex(
    examples: Examples, labels: LabelSummary, shares: bool | None, point: str
) -> Simplex | None:
    """The simplex of labels that are fractions or percentages of a whole, if they are."""
    if shares is False:
        return None
    y, total = examples.y, share_total(examples.y)
    is_vector = y.ndim == 2 and y.shape[1] > 1 and examples.censored is None
    if is_vector and y.min() >= 0 and sum_to(y, total).all():
        if point == "median":
            raise ValueError(
                "the shares' medians do not sum to the whole: use point='mean', or shares=False"
            )
        # The largest share is the least likely to be overdrawn by the others.
        return Simplex(labels.shift, labels.scale, total, int(np.argmax(labels.shift)))
    if shares:
        raise ValueError(
            "shares=True needs two or more columns of exact labels, none negative, that sum to 1 "
            f"or to 100 in every {examples.noun}: add a column for the remainder, or divide by "
            f"each {examples.noun}'s total"
        )
    return None


def fitting_bounds(examples: Examples, stated: Any, simplex: Simplex | None) -> np.ndarray | None:
    """The bounds of the training prior, which exact labels must obey. Shares have their own."""
    bounds, y = (0.0, simplex.total) if simplex and stated is None else stated, examples.y
    return label_bounds(bounds, y[0].size, y if examples.label_std is None else None)
