"""Choosing the scales by the marginal likelihood, with the other sites integrated out.

By Laplace's method the negative log marginal posterior of scales s is, up to a constant,

    E(s) = F(ŵ(s), s) + V(s)        V = ½ log det H_ww

Gradients of F are cheap and V costs a Hessian. So each round replaces V by a quadratic (its exact
slope, and a curvature learned from the rounds before) and minimises the sum over w and s at once.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.engine import BAD_START, Advance
from bpd_inference.laplace.density import Density
from bpd_inference.laplace.hessian import Curvature
from bpd_inference.laplace.modes import Mode, ModeSearch, Objective

DENSE_LIMIT = 3000
"""Above this many weights, only the diagonal of their Hessian is kept."""

# Gains in nats. Moving one posterior standard deviation from the optimum loses 0.5.
_MARGINAL_GAIN, _HARMLESS_GAIN = 1e-2, 0.5
_RADIUS = 1.5
# With more weights than this, a search on the Hessian's diagonal goes first: all of it costs less
# than the dense rounds that it saves.
_DIAGONAL_FIRST_ABOVE, _DIAGONAL_HESSIANS = 500, 12
# Probes for skew sit this many standard deviations out, and at most this far in the log scale.
_REACH, _FURTHEST = 2.0, 1.5
# An axis this precise has no skew to speak of. Each of the others costs two Hessians.
_PRECISE = 100.0
_MOST_AXES = 4
_NARROWEST, _WIDEST = 0.25, 2.0
# A rise of this many times the normal's means that the draws are 1.5 times too wide.
_CHECKED_DRAWS, _STEEPEST = 16, 2.25


@dataclass(frozen=True, eq=False)
class Optimum:
    """Where the search ended, with the last mode that it measured and dE/ds there."""

    centre: Tensor
    curvature: Curvature
    mode: Mode
    slope: Tensor
    hessians: int

    def diagnostics(self, engine: str) -> Diagnostics:
        """Whether the point is a maximum, and whether only the Hessian's diagonal was kept."""
        precisions, axes = self.curvature.scale_axes()
        left = self.mode.remaining + float(((axes @ self.slope) ** 2 / precisions).sum()) / 2
        problems, notes = [], []
        if not left < _HARMLESS_GAIN:
            problems.append(
                f"The optimiser stopped after {self.hessians} iterations with about {left:.3g} "
                "nats still to gain: raise max_iterations, or use inference='nuts'."
            )
        elif self.curvature.downhill is not None:
            problems.append(
                "The posterior is flat or saddle-shaped at the point found: use a simpler model "
                "or firmer priors, or inference='nuts'."
            )
        if self.curvature.is_diagonal:
            notes.append(
                f"With more than {DENSE_LIMIT:,} unknowns the curvature is diagonal: correlations "
                "between them are ignored."
            )
        volume = len(self.curvature.root) * math.log(2 * math.pi) / 2
        return Diagnostics(
            engine,
            tuple(problems),
            log_evidence=volume - self.mode.loss,
            iterations=self.hessians,
            notes=tuple(notes),
        )


def maximise_marginal(density: Density, max_hessians: int, advance: Advance) -> Optimum:
    """Minimise E(s), and F over the weights given s."""
    start, dense = density.start, density.n_weights <= DENSE_LIMIT
    v_hessian = start.new_zeros((len(start) - density.n_weights,) * 2)
    if dense and density.n_weights > _DIAGONAL_FIRST_ABOVE:
        rough = _search_scales(
            density, ModeSearch(density, _DIAGONAL_HESSIANS, advance, dense=False), start, v_hessian
        )
        start, v_hessian = rough.centre, rough.curvature.precision - rough.mode.curvature.precision
    return _search_scales(
        density, ModeSearch(density, max_hessians, advance, dense=dense), start, v_hessian
    )


def _search_scales(
    density: Density, search: ModeSearch, start: Tensor, v_hessian: Tensor
) -> Optimum:
    """Run the rounds from a starting point and a first guess at the Hessian of V."""
    mode = search.find(start)
    if mode is None:
        raise ValueError(BAD_START)
    slope, radius = mode.log_det_slope(), _RADIUS
    while True:
        surrogate = _surrogate(density, mode.point, slope, v_hessian, radius)
        point, gain = search.descend(
            surrogate, mode.point, mode.curvature.with_scale_curvature(v_hessian).solve
        )
        if not gain > _MARGINAL_GAIN:
            break
        if search.exhausted:
            point = mode.point
            break
        trial = search.find(point)
        step = (point - mode.point)[density.n_weights :]
        if not step.any():
            mode = trial or mode
            continue
        if trial is None or trial.loss > mode.loss + _MARGINAL_GAIN:
            radius = min(radius, float(step.abs().max())) / 3
            continue
        new_slope = trial.log_det_slope()
        v_hessian = _secant_update(v_hessian, step, new_slope - slope)
        mode, slope, radius = trial, new_slope, min(2 * radius, _RADIUS)
    curvature = mode.curvature.with_scale_curvature(v_hessian)
    return Optimum(point, curvature, mode, mode.profile_slope() + slope, search.hessians)


def _surrogate(
    density: Density, origin: Tensor, slope: Tensor, v_hessian: Tensor, radius: float
) -> Objective:
    """F plus V's quadratic, with a quartic penalty that keeps steps within a trust region."""
    scales = slice(density.n_weights, None)

    def objective(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = density.value_and_gradient(point)
        step = (point - origin)[scales]
        gradient[scales] += slope + v_hessian @ step + 4 * step**3 / radius**4
        return value + float(step @ (slope + v_hessian @ step / 2 + step**3 / radius**4)), gradient

    return objective


def _secant_update(hessian: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The nearest symmetric matrix that maps `step` to `change` (Powell's update)."""
    unit = step / (step @ step)
    miss = change - hessian @ step
    return hessian + miss.outer(unit) + unit.outer(miss) - (miss @ step) * unit.outer(unit)


def is_near_normal(density: Density, optimum: Optimum, white: Tensor) -> bool:
    """Whether F rises about as a normal's does, at a few standard normal rows and fixed scales."""
    some = white[:_CHECKED_DRAWS].clone()
    some[:, density.n_weights :] = 0
    points = optimum.centre + optimum.curvature.unwhiten(some)
    rises = some.new_tensor([density.value_and_gradient(point)[0] for point in points])
    rises = rises - density.value_and_gradient(optimum.centre)[0]
    return bool((rises / (some.square().sum(1) / 2)).median() < _STEEPEST)


def skew_scales(density: Density, optimum: Optimum, white: Tensor, advance: Advance) -> Tensor:
    """Standard normal rows [n, size] with their scales' part skewed, for `Curvature.unwhiten`.

    The logarithm of a scale that could be zero has a long lower tail and a short upper one. One
    Gaussian would draw scales that are far too large, and inflate every predictive variance. So on
    each principal axis, each side gets the width that matches the rise of E at a probe there.
    """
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
    """The posterior's standard deviation on one side, as a multiple of `deviation` [s]."""
    mode, reach = optimum.mode, min(_REACH, _FURTHEST / float(deviation.norm()))
    point = mode.point + mode.curvature.follow(reach * deviation)
    search = ModeSearch(density, 1, advance, dense=not mode.curvature.is_diagonal)
    objective = density.value_and_gradient
    if (known := objective(point))[0] == math.inf:
        return _NARROWEST
    point, _ = search.descend(objective, point, mode.curvature.solve_weights, known=known)
    if (probe := search.find(point)) is None:
        return _NARROWEST
    fall = probe.loss - mode.loss - reach * float(optimum.slope @ deviation)
    return min(max(reach / math.sqrt(2 * fall), _NARROWEST), _WIDEST) if fall > 0 else _WIDEST


def _split_normal(z: Tensor, below: float, above: float) -> Tensor:
    """The quantile at Φ(z) of a continuous density with a normal half on each side of zero."""
    total = below + above
    low = below * ndtri(ndtr(z) * total / (2 * below))
    high = -above * ndtri(ndtr(-z) * total / (2 * above))
    return torch.where(ndtr(z) < below / total, low, high)
