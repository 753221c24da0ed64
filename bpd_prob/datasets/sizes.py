"""The `sizes=` argument that the bag generators share."""

import numpy as np
from numpy.typing import ArrayLike


def bag_sizes(
    n_bags: int, sizes: ArrayLike | None, rng: np.random.Generator, between: tuple[int, int]
) -> np.ndarray:
    """One size for all bags, one for each, or by default log-uniform `between` two sizes."""
    if sizes is None:
        low, high = np.log(between)
        return np.round(np.exp(rng.uniform(low, high, size=n_bags))).astype(np.int64)
    return np.full(n_bags, sizes) if np.ndim(sizes) == 0 else np.asarray(sizes)
