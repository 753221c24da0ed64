"""The rule that keeps single examples out of a model file, and clusters that follow it."""

import numpy as np
from scipy import sparse

FEWEST_EXAMPLES = 3
"""No point, level or mean of labels that a model keeps rests on fewer distinct examples."""


def shared_clusters(
    points: np.ndarray, seeds: np.ndarray, pairs: np.ndarray, mass: np.ndarray
) -> sparse.csr_array:
    """Weights [clusters, n] whose products with the points [n, p] are means of enough examples.

    Each point joins its nearest seed, and a seed with too few examples hands its points on to the
    others. `pairs` [2, k] lists the points' positions with the examples that they occur in, and
    `mass` [n] weighs them.

    >>> points, each = np.array([[0.0], [1], [2], [9], [10], [14], [30]]), np.arange(7)
    >>> (shared_clusters(points, points[::3], np.array([each, each]), np.ones(7)) @ points).tolist()
    [[1.0], [15.75]]
    """
    # Rounding must not settle which of two equal seeds is the nearer.
    lengths = np.sum(seeds**2, axis=1) + 1e-7 * np.arange(len(seeds))
    kept, nearest = np.ones(len(seeds), dtype=bool), np.zeros(len(points), dtype=np.int64)
    moving, width = np.arange(len(points)), pairs[1].max() + 1
    while len(moving):
        for at in np.array_split(moving, len(moving) * kept.sum() // 2**22 + 1):
            distances = lengths[kept] - 2 * points[at] @ seeds[kept].T
            nearest[at] = np.flatnonzero(kept)[np.argmin(distances, axis=1)]
        members = np.unique(nearest[pairs[0]] * width + pairs[1]) // width
        sizes = np.bincount(members, minlength=len(seeds))
        kept = sizes > 0
        small = np.flatnonzero(kept & (sizes < FEWEST_EXAMPLES) & (kept.sum() > 1))
        # The smallest go first, so that their points can make up the others.
        kept[small[np.argsort(sizes[small], kind="stable")[: (len(small) + 2) // 3]]] = False
        moving = np.flatnonzero(~kept[nearest])
    cluster = np.unique(nearest, return_inverse=True)[1]
    shares = mass / np.bincount(cluster, mass)[cluster]
    return sparse.csr_array((shares, (cluster, np.arange(len(points)))))


def distinct_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of rows that differ by more than rounding, and each row's place among them."""
    # One random projection tells rows apart without sorting thousands of columns.
    direction = np.random.default_rng(0).uniform(1.0, 2.0, x.shape[1])
    keys = np.round(np.sum(x * direction, axis=1), 6)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
