"""Tabulating the normaliser of scalar labels, so that its cost does not grow with the prior.

The value is a cubic Hermite spline through its exact values and slopes, and the spread is
quadratic on each cell. Every cell is checked against the exact value and slope at its middle,
where the spline's error peaks. Predictions in a cell that fails, or outside the table, are computed
exactly. In float32 the value is within about 2e-6, and the slope within 1e-4, of the exact ones.
"""

import math
from functools import partial

import numpy as np

from bpd_prob.losses.slopes import Slopes, fill_gaps, in_blocks

# Under this many terms in all, a table saves nothing.
_WORTHWHILE = 2**17


def cell_width(dtype: np.dtype) -> float:
    """In units of the noise scale. The spline's error is about its fourth power over 384."""
    return 1 / 10 if dtype == np.float32 else 1 / 100


def tabulated(slopes: Slopes, loc: np.ndarray, scale: float, width: int) -> np.ndarray:
    """`slopes(loc)` for a sum of `width` terms, through a table where that is less work."""
    if len(loc) * width < _WORTHWHILE or len(loc) < 512:
        return slopes(loc)
    # Leaving the outermost few out keeps one wild prediction from stretching the table.
    low, high = np.sort(loc[:: len(loc) // 512])[[1, -2]].tolist()
    step = cell_width(loc.dtype) * scale
    if not (high - low) / step < len(loc) / 4:
        return slopes(loc)
    n_cells = math.floor((high - low) / step) + 1
    nodes = slopes(low + step / 2 * np.arange(2 * n_cells + 1))
    table = _coefficients(nodes, cell_width(loc.dtype)).astype(loc.dtype)
    return fill_gaps(in_blocks(partial(_look_up, table, low, step), loc, 2), loc, slopes)


def _coefficients(nodes: np.ndarray, h: float) -> np.ndarray:
    """Polynomial coefficients [7, cells + 2] in the position within a cell; NaN marks no entry."""
    (v0, s0, g0), (v, s, g), (v1, s1, g1) = nodes[:, :-1:2], nodes[:, 1::2], nodes[:, 2::2]
    a, b = v0, h * s0
    c, d = 3 * (v1 - v0) - h * (2 * s0 + s1), h * (s0 + s1) - 2 * (v1 - v0)
    error = np.maximum(np.abs(a + b / 2 + c / 4 + d / 8 - v), np.abs(b + c + 0.75 * d - h * s))
    a = np.where(error < h**4 / 64, a, np.nan)
    table = [a, b, c, d, g0, 4 * g - 3 * g0 - g1, 2 * (g0 + g1) - 4 * g]
    return np.pad(table, [(0, 0), (1, 1)], constant_values=np.nan)


def _look_up(table: np.ndarray, low: float, step: float, loc: np.ndarray) -> np.ndarray:
    u = (loc - low) / step
    cell = np.floor(u)
    u -= cell
    a, b, c, d, g0, g1, g2 = table.take((cell + 1).astype(np.intp), axis=1, mode="clip")
    # Horner's rule for the cubic passes through the terms of its derivative.
    d *= u
    c += d
    b += c * u
    slope = (b + (c + d) * u) / cell_width(loc.dtype)
    return np.array([a + b * u, slope, g0 + (g1 + g2 * u) * u])
