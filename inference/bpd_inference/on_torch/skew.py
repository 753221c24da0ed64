"""Fitting each side of the scales' evidence separately.

The logarithm of a scale that could be zero has a long lower tail and a wall above. One Gaussian
would put draws far past the wall, and inflate every predictive variance. So along each principal
axis, each side gets the width that matches the fall of the evidence at a probe on that side.
"""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.evidence import Optimum
from bpd_inference.on_torch.modes import ModeSearch
from bpd_inference.progress import Advance

# Probes sit this many standard deviations out, but no further than this in the log scale.
_REACH, _FURTHEST = 2.0, 1.5
# An axis this precise has no skew to speak of. Each of the others costs two Hessians.
_PRECISE = 100.0
_MOST_AXES = 4
_NARROWEST, _WIDEST = 0.25, 2.0


def skew_scales(density: Density, optimum: Optimum, white: Tensor, advance: Advance) -> Tensor:
    """Standard normal rows [n, size] with their scales' part skewed, for `Curvature.colour`."""
    precisions, axes = optimum.curvature.scale_axes()
    weights, scales = white.split([density.n_weights, len(axes)], dim=1)
    softest = precisions.argsort()[:_MOST_AXES]
    for j in softest[precisions[softest] < _PRECISE]:
        sd = float(precisions[j]) ** -0.5
        below, above = (_width(density, optimum, side * sd * axes[j], advance) for side in (-1, 1))
        along = scales @ axes[j]
        scales = scales + (_split_normal(along, below, above) - along).outer(axes[j])
    return torch.cat([weights, scales], dim=1)


def _width(density: Density, optimum: Optimum, deviation: Tensor, advance: Advance) -> float:
    """The evidence's standard deviation on one side, as a multiple of `deviation` [s]."""
    mode, reach = optimum.mode, min(_REACH, _FURTHEST / float(deviation.norm()))
    point = mode.point + mode.curvature.follow(reach * deviation)
    search = ModeSearch(density, 1, advance, dense=not mode.curvature.is_diagonal)
    objective = density.value_and_gradient
    if (known := objective(point))[0] == math.inf:
        return _NARROWEST
    point, _ = search.lower(objective, point, mode.curvature.solve_weights, known=known)
    if (probe := search.settle(point)) is None:
        return _NARROWEST
    fall = probe.loss - mode.loss - reach * float(optimum.slope @ deviation)
    return min(max(reach / math.sqrt(2 * fall), _NARROWEST), _WIDEST) if fall > 0 else _WIDEST


def _split_normal(z: Tensor, below: float, above: float) -> Tensor:
    """The quantile at Φ(z) of a continuous density with a normal half on each side of zero."""
    total = below + above
    low = below * ndtri(ndtr(z) * total / (2 * below))
    high = -above * ndtri(ndtr(-z) * total / (2 * above))
    return torch.where(ndtr(z) < below / total, low, high)
