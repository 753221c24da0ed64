"""Posterior draws, and predictions before they are averaged over them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bpd_models.predictive import Predictive


def n_draws(model: Any) -> int:
    """How many draws a fitted model's posterior has: one for a point estimate."""
    chains, length = next(iter(model.posterior_.draws.values())).shape[:2]
    return chains * length


def moments_by_draw(dist: Predictive) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Means and variances [draws, rows, ...] in the label's units, a block of rows at a time."""
    for _, block in dist._blocks():
        mean, variance = block.moments()
        yield dist.shift + dist.scale * mean, dist.scale**2 * variance
