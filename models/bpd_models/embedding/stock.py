"""GPyTorch's RBF and Matérn kernels as one matrix product and an in-place exponential.

They are the defaults, so they run on NumPy: importing torch takes longer than embedding ten
million samples. The tests hold them equal to GPyTorch's own.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.introspect import opt_func_info

# Far enough for any kernel to vanish, and near enough for a square to fit in single precision.
_FARTHEST = 1e12
# exp2 is the quicker where NumPy has a vectorised one, and the slower elsewhere.
_HAS_EXP2 = "baseline" not in opt_func_info("^exp2$")["exp2"]["ff"]["current"]
_POWER, _LOG_E = (np.exp2, np.log2(np.e)) if _HAS_EXP2 else (np.exp, 1.0)


def _rbf(block: np.ndarray) -> np.ndarray:
    """exp(−r²/2), from its logarithm to the base of `_POWER`."""
    return _POWER(block, out=block)


def _matern(block: np.ndarray) -> np.ndarray:
    """(1 + √5 r + 5r²/3) exp(−√5 r), from 5r²."""
    root = np.sqrt(np.maximum(block, 0.0, out=block))
    block /= 3.0
    block += root
    block += 1.0
    block *= np.exp(np.negative(root, out=root), out=root)
    return block


# Each kernel as a function of a multiple of the squared distance.
PROFILES = {"rbf": (-0.5 * _LOG_E, _rbf), "matern": (5.0, _matern)}


def stock_kernel(
    name: str, x: np.ndarray, points: np.ndarray, length_scale: np.ndarray, dtype: type
) -> Callable[[slice], np.ndarray]:
    """A function from a slice of the rows of x [n, p] to their kernel with points [L, p].

    |x − u|² = (x, |x|², 1) · (−2u, 1, |u|²), so one product gives every squared distance.
    """
    multiple, profile = PROFILES[name]
    centre = points.mean(axis=0)
    scaled = (points - centre) / length_scale
    left = np.column_stack([-2.0 * scaled, np.ones(len(points)), np.sum(scaled**2, axis=1)])
    left = np.ascontiguousarray(multiple * left.T, dtype=dtype)

    # Samples run along the rows, so that every step works on long contiguous vectors.
    right: np.ndarray = np.empty((x.shape[1] + 2, len(x)), dtype=dtype)
    samples, right[-1] = right[:-2], 1.0
    with np.errstate(over="ignore"):
        np.subtract(x.T, centre[:, None], out=samples)
        samples *= (1.0 / length_scale[:, None]).astype(dtype)
    np.clip(samples, -_FARTHEST, _FARTHEST, out=samples)
    np.einsum("pn,pn->n", samples, samples, out=right[-2])
    return lambda rows: profile(right[:, rows].T @ left)
