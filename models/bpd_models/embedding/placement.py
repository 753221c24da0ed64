"""Where the landmarks go and how wide the kernel is, judged from a subsample."""

import numpy as np

_KMEANS_STEPS = 15
_POINTS_PER_LANDMARK = 40
_DISTANCE_POINTS = 500


def place_landmarks(
    x: np.ndarray, n_landmarks: int, seed: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """k-means centres [L, p] of samples x [n, p] in random order, or all distinct samples if fewer.

    >>> place_landmarks(np.array([[1.0], [0.0], [1.0]]), n_landmarks=5, seed=0)
    array([[0.],
           [1.]])
    """
    from sklearn.cluster import KMeans

    used = slice(max(_POINTS_PER_LANDMARK * n_landmarks, 2000))
    points, inverse = _distinct(x[used])
    if len(points) <= n_landmarks:
        # The first rows may be dominated by a few values, so look at the others too.
        used = slice(None)
        points, inverse = _distinct(x)
    if len(points) <= n_landmarks:
        return points
    mass = np.bincount(inverse, None if weights is None else weights[used] / weights[used].mean())
    means = KMeans(n_landmarks, n_init=1, max_iter=_KMEANS_STEPS, random_state=seed % 2**32)
    return means.fit(points, sample_weight=mass).cluster_centers_


def median_distance(x: np.ndarray) -> float:
    """The median heuristic: the median distance between unequal samples [n, p] in random order.

    >>> median_distance(np.array([[0.0], [0.0], [0.0], [3.0]]))
    3.0
    """
    from scipy.spatial.distance import pdist

    distances = pdist(x[:_DISTANCE_POINTS])
    unequal = distances[distances > 0]
    return float(np.median(unequal)) if len(unequal) else 1.0


def _distinct(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that differ by more than rounding, and each row's place among them."""
    # One random projection tells rows apart without sorting thousands of columns.
    direction = np.random.default_rng(0).uniform(1.0, 2.0, x.shape[1])
    keys = np.round(np.sum(x * direction, axis=1), 6)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return x[first], inverse
