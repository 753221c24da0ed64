"""Whether probabilities that should be uniform are."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.01


def uniformity(u: np.ndarray) -> float:
    """The p-value of values [n], or [n, k] with a Bonferroni correction, being uniform on (0, 1).

    Kolmogorov–Smirnov on u finds a bias, and on |2u − 1| a spread that is too wide or too narrow.

    >>> grid = (np.arange(200) + 0.5) / 200
    >>> uniformity(grid), uniformity(0.25 + grid / 2) < 1e-6
    (1.0, True)
    """
    both = np.column_stack([u, np.abs(2 * u - 1)])
    return float(min(1.0, both.shape[1] * stats.kstest(both, "uniform", axis=0).pvalue.min()))
