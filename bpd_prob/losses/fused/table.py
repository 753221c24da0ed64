"""Tabulating the normaliser of scalar labels, so that its cost does not grow with the prior.

The value is a cubic Hermite spline through its exact values and slopes, and the spread is
quadratic on each cell. Every cell is checked against the exact value and slope at its middle,
where the spline's error peaks. Predictions in a cell that fails, or outside the table, are computed
exactly. In float32 the value is within about 2e-6, and the slope within 1e-4, of the exact ones.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from bpd_prob.losses.fused.scalars import Slopes, fill_gaps, in_blocks, mixture_slopes, point_slopes

# Under this many terms in all, a table saves nothing.
_WORTHWHILE = 2**17
# Predictions that share one window of labels.
_ROWS = 64


def cell_width(dtype: np.dtype) -> float:
    """In units of the noise scale. The spline's error is about its fourth power over 384."""
    return 1 / 10 if dtype == np.float32 else 1 / 100


def tabulated(slopes: Slopes, loc: np.ndarray, scale: float, width: int) -> Slopes:
    """`slopes`, a sum of `width` terms, through a table if that is less work for all of `loc`."""
    if len(loc) * width < _WORTHWHILE or len(loc) < 512:
        return slopes
    # Leaving the outermost few out keeps one wild prediction from stretching the table.
    low, high = np.sort(loc[:: len(loc) // 512])[[1, -2]].tolist()
    h = cell_width(loc.dtype)
    tolerance, needed = h**4 / 64, (high - low) / (h * scale)
    if not needed < len(loc) / 4:
        return slopes
    if needed < len(loc) / 256:
        # Cells are then cheap beside rows, and a wider, finer table leaves fewer rows out.
        h, low, high = h / 2, low - (high - low) / 4, high + (high - low) / 4
    step = h * scale
    origin = float(loc.dtype.type(low - step))
    n_cells = max(math.ceil((high - origin) / step), 1)
    nodes = slopes(origin + step * (1 + np.arange(2 * n_cells + 1) / 2))
    table = _coefficients(nodes, h, tolerance).astype(loc.dtype)
    return lambda rows: fill_gaps(_look_up(table, (rows - origin) / step, h), rows, slopes)


def _coefficients(nodes: np.ndarray, h: float, tolerance: float) -> np.ndarray:
    """Of the value a + b u + c u² + d u³ and the spread g0 + g1 u + g2 u², for u in [0, 1].

    There is a column for each cell and one beyond either end. A NaN `a` means no entry.
    """
    (v0, s0, g0), (v, s, g), (v1, s1, g1) = nodes[:, :-1:2], nodes[:, 1::2], nodes[:, 2::2]
    a, b = v0, h * s0
    c, d = 3 * (v1 - v0) - h * (2 * s0 + s1), h * (s0 + s1) - 2 * (v1 - v0)
    error = np.maximum(np.abs(a + b / 2 + c / 4 + d / 8 - v), np.abs(b + c + 0.75 * d - h * s))
    a = np.where(error < tolerance, a, np.nan)
    table = [a, d, g0, b, c, 4 * g - 3 * g0 - g1, 2 * (g0 + g1) - 4 * g]
    return np.pad(table, [(0, 0), (1, 1)], constant_values=np.nan)


def _look_up(table: np.ndarray, u: np.ndarray, h: float) -> np.ndarray:
    """Horner's rule in place, as fresh arrays would cost more than the arithmetic."""
    cell = np.floor(u)
    u -= cell
    found = table.take(cell.astype(np.intp), axis=1, mode="clip")
    a, d, g0, b, c, g1, g2 = found
    # The cubic's partial sums give its derivative too, which ends up in d.
    d *= u
    c += d
    d += c
    b += np.multiply(c, u, out=c)
    d *= u
    d += b
    d /= h
    a += np.multiply(b, u, out=b)
    g1 += np.multiply(g2, u, out=g2)
    g0 += np.multiply(g1, u, out=g1)
    return found[:3]


def windowed_slopes(loc: np.ndarray, scale: float, labels: np.ndarray) -> Slopes:
    """`point_slopes` of the sorted `labels`, for predictions like `loc`, in about linear time.

    Labels within σ/30 of each other merge into a normal of the same mean and variance, which leaves
    an error in the third cumulant, under 10⁻⁶ z³ for a prediction z noise scales away. The sum over
    them is tabulated, and takes only the labels near enough to count.
    """
    labels = labels.astype(float)
    cells = np.floor((labels - labels[len(labels) // 2]) / (cell_width(loc.dtype) * scale / 3))
    starts = np.flatnonzero(np.diff(cells, prepend=-np.inf))
    if 2 * len(starts) > len(labels):
        centres = labels

        def near(window: slice, rows: np.ndarray) -> np.ndarray:
            return point_slopes(rows, scale, labels[window].astype(rows.dtype), 1 / len(labels))
    else:
        counts = np.diff(starts, append=len(labels))
        centres = np.add.reduceat(labels, starts) / counts
        variances = np.add.reduceat((labels - centres.repeat(counts)) ** 2, starts) / counts
        weights = counts / len(labels)

        def near(window: slice, rows: np.ndarray) -> np.ndarray:
            components = weights[window], centres[window], variances[window]
            return mixture_slopes(rows.astype(float), scale, *components)

    # All the labels beyond this reach together weigh under e⁻²⁵ of the nearest one.
    reach = scale * math.sqrt(2 * (25 + math.log(len(labels))))
    return tabulated(partial(_in_windows, near, centres, reach), loc, scale, len(centres))


def _in_windows(
    near: Callable[[slice, np.ndarray], np.ndarray],
    centres: np.ndarray,
    reach: float,
    loc: np.ndarray,
) -> np.ndarray:
    """Visit the predictions in order, each few with the sorted `centres` that are within reach."""
    order = loc.argsort()
    found = np.empty((3, len(loc)), loc.dtype)
    padded = np.concatenate([centres[:1], centres, centres[-1:]])
    for start in range(0, len(loc), _ROWS):
        index = order[start : start + _ROWS]
        rows = loc[index]
        first, last = centres.searchsorted(rows[[0, -1]])
        low, high = centres.searchsorted([padded[first] - reach, padded[last + 1] + reach])
        found[:, index] = in_blocks(partial(near, slice(low, high + 1)), rows, high + 1 - low)
    return found
