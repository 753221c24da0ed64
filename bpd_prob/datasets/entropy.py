"""Predicting the entropy of a projection of a distribution from a sample of it."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_prob.data import Bags
from bpd_prob.datasets.sizes import bag_sizes


def make_entropy_bags(
    n_bags: int = 500,
    *,
    sizes: ArrayLike | None = None,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Bags, pd.Series]:
    """Samples of a rotated 2-D normal; the label is the entropy of its first coordinate.

    Each bag is Normal(0, R S Rᵀ), with S = diag(2², ½²) and R a rotation by an angle uniform on
    [0, π], so y = ½ log(2πe (R S Rᵀ)₁₁). Every bag has mean zero: averaging the samples first
    loses the signal. `sizes` is one size or one for each bag; by default they run from 10 to 500.

    >>> X, y = make_entropy_bags(3, sizes=10, random_state=0)
    >>> X
    Bags(3 bags, 30 samples, 2 features)
    """
    rng = np.random.default_rng(random_state)
    counts = bag_sizes(n_bags, sizes, rng, between=(10, 500))
    angle = rng.uniform(0.0, np.pi, len(counts))
    major, minor = 2.0, 0.5
    cos, sin = np.cos(angle), np.sin(angle)
    y = 0.5 * np.log(2 * np.pi * np.e * ((major * cos) ** 2 + (minor * sin) ** 2))
    along, across = rng.normal(0.0, [major, minor], (counts.sum(), 2)).T
    cos, sin = np.repeat(cos, counts), np.repeat(sin, counts)
    rows = np.column_stack([cos * along - sin * across, sin * along + cos * across])
    return Bags.from_rows(rows, counts), pd.Series(y, name="y")
