"""BMC on thousands of scalar labels, without comparing every prediction with every label."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bpd_prob.losses.slopes import Slopes, in_blocks, mixture_slopes, point_slopes
from bpd_prob.losses.table import cell_width, tabulated

_ROWS = 64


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


def log_laplace_sum(loc: Tensor, scale: Tensor, labels: Tensor, log_weights: Tensor) -> Tensor:
    """log Σ_j w_j exp(−|y_j − μ| / b) / 2b, exactly, for `loc` [n], `labels` [B] and one scale.

    On either side of μ the terms factor into exp(∓μ/b) times a running sum over the sorted labels.
    """
    labels, order = labels.sort()
    centre = labels[len(labels) // 2]
    y, x, log_weights = (labels - centre) / scale, (loc - centre) / scale, log_weights[order]
    nothing = y.new_full((1,), -torch.inf)
    below = torch.cat([nothing, (log_weights + y).logcumsumexp(0)])
    above = torch.cat([(log_weights - y).flip(0).logcumsumexp(0).flip(0), nothing])
    split = torch.searchsorted(labels, loc.detach().contiguous())
    return torch.stack([below[split] - x, above[split] + x]).logsumexp(0) - torch.log(2 * scale)
