"""Sufficient statistics of a normal linear regression, in the form of a few weighted rows.

Among rows with the same variance, the log likelihood is a quadratic in z = (features, label). Its
sum depends only on the rows' total weight, mean and scatter matrix. So for z of k numbers, the
k + 1 corners of a simplex with those moments can stand for any number of rows.
"""

import numpy as np
from scipy import linalg

from bpd_models.backend import Data

# These may happen to be as long as the rows.
_NOT_BY_ROW = ("loadings", "spectrum", "distinct_sizes")


def compress_normal_rows(data: Data) -> Data:
    """Data with the same likelihood under the linear and shrinkage programs, in fewer rows.

    Rows are pooled only if they agree in all else that is given by row, such as the bag's size.
    The data are returned as they are unless that at least halves the rows.
    """
    features, y = data["features"], data["y"]
    n, d = features.shape
    weight = np.asarray(data["weight"], float) if data.get("weight") is not None else np.ones(n)
    skipped = ("features", "y", "weight", *_NOT_BY_ROW)
    by_row = [
        k for k, v in data.items() if k not in skipped and getattr(v, "shape", ())[:1] == (n,)
    ]
    kept = np.flatnonzero(weight > 0)
    keys = np.column_stack([np.zeros(n), *(data[name] for name in by_row)])[kept]
    _, group, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    corners = d + y.size // n + 1
    if not 0 < np.minimum(counts, corners).sum() <= n / 2:
        return data

    sources, points, weights = [], [], []
    for rows in np.split(kept[np.argsort(group, kind="stable")], counts.cumsum()[:-1]):
        z, w = np.column_stack([features[rows], y[rows]]), weight[rows]
        if len(rows) > corners:
            z, w = _simplex(z, w), np.full(corners, w.sum() / corners)
        sources.append(rows[:corners])
        points.append(z)
        weights.append(w)
    source, z = np.concatenate(sources), np.concatenate(points)
    return {
        **data,
        **{name: data[name][source] for name in by_row},
        "features": z[:, :d],
        "y": z[:, d:].reshape(-1, *y.shape[1:]),
        "weight": np.concatenate(weights),
    }


def _simplex(z: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Points [k + 1, k] with the same mean and covariance as the weighted rows z [n, k]."""
    share, corners = weight / weight.sum(), z.shape[1] + 1
    mean = share @ z
    # Features are nearly collinear, so forming their covariance would lose precision.
    root = np.linalg.qr((z - mean) * np.sqrt(share)[:, None], mode="r")
    return mean + np.sqrt(corners) * linalg.helmert(corners).T @ root
