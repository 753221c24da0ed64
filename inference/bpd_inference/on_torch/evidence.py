"""Choosing the scales by the evidence, with the other sites integrated out.

By Laplace's method the negative log evidence of scales s is, up to a constant,

    E(s) = F(ŵ(s), s) + V(s)        V = ½ log det H_ww

Gradients of F are cheap and V costs a Hessian. So each round replaces V by a quadratic (its exact
slope, and a curvature learned from the rounds before) and minimises the sum over w and s at once.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.layout import BAD_START
from bpd_inference.on_torch.curvature import DENSE_LIMIT, Curvature, measure_curvature
from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.descent import Objective, Solve, descend
from bpd_inference.on_torch.expansion import Expansion
from bpd_inference.progress import Advance

# Gains in nats. Moving one posterior standard deviation from the optimum loses 0.5.
_DESCENT_GAIN, _MODE_GAIN, _EVIDENCE_GAIN, _HARMLESS_GAIN = 1e-6, 1e-3, 1e-2, 0.5
# Steps of L-BFGS before the Hessian is measured again. A diagonal one helps less.
_STEPS, _DIAGONAL_STEPS = 40, 400
_RADIUS = 1.5
_MOST_PROBES = 8


@dataclass(frozen=True, eq=False)
class _Mode:
    """The weights' mode for some scales. `left` is what a Newton step would still gain."""

    point: Tensor
    expansion: Expansion
    curvature: Curvature
    left: float

    @property
    def loss(self) -> float:
        return self.expansion.value + self.curvature.half_log_det

    def volume_slope(self) -> Tensor:
        """dV/ds, with the weights following their mode."""
        if not self.curvature.shift.numel():
            return self.point.new_zeros(len(self.curvature.shift))
        gradient = self.expansion.trace_gradient(self.curvature.directions())
        return self.curvature.along_scales(gradient)

    def profile_slope(self) -> Tensor:
        """dF/ds, with the weights following their mode."""
        return self.curvature.along_scales(self.expansion.gradient)


@dataclass(frozen=True, eq=False)
class Optimum:
    """Where the search ended, with the last mode that it measured and dE/ds there."""

    centre: Tensor
    curvature: Curvature
    mode: _Mode
    slope: Tensor
    hessians: int

    def diagnostics(self, engine: str) -> Diagnostics:
        """Whether the point is a maximum, and whether the curvature is whole."""
        precisions, axes = self.curvature.scale_axes()
        left = self.mode.left + float(((axes @ self.slope) ** 2 / precisions).sum()) / 2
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


class _Search:
    """Finds conditional modes within a budget of Hessians."""

    def __init__(self, density: Density, budget: int, advance: Advance) -> None:
        self._density, self._budget, self._advance = density, budget, advance
        self._steps = _STEPS if density.n_weights <= DENSE_LIMIT else _DIAGONAL_STEPS
        self.hessians = 0

    @property
    def spent(self) -> bool:
        return self.hessians >= self._budget

    def lower(self, objective: Objective, point: Tensor, solve: Solve) -> tuple[Tensor, float]:
        return descend(objective, point, solve, steps=self._steps, tolerance=_DESCENT_GAIN)

    def settle(self, point: Tensor) -> _Mode | None:
        """The mode for the point's scales, or None if the density cannot be expanded there."""
        objective, nudged = self._density.value_and_gradient, False
        mode = self._measure(point)
        while mode is not None and not self.spent:
            point = mode.point
            if mode.left < _MODE_GAIN:
                if mode.curvature.downhill is None or nudged:
                    break
                point, nudged = point + 0.1 * mode.curvature.downhill, True
            point, gain = self.lower(objective, point, mode.curvature.solve_weights)
            if not gain > 0 or (better := self._measure(point)) is None:
                break
            mode = better
        return mode

    def _measure(self, point: Tensor) -> _Mode | None:
        self.hessians += 1
        self._advance(1)
        try:
            expansion = Expansion(self._density, point)
            curvature = measure_curvature(expansion, self._density.n_weights)
        except torch.linalg.LinAlgError:
            return None
        left = float(expansion.gradient @ curvature.solve_weights(expansion.gradient)) / 2
        finite = math.isfinite(expansion.value + left) and curvature.precision.isfinite().all()
        return _Mode(point, expansion, curvature, left) if finite else None


def maximise_evidence(density: Density, max_hessians: int, advance: Advance) -> Optimum:
    """Minimise E(s), and F over the weights given s."""
    search = _Search(density, max_hessians, advance)
    mode = search.settle(density.start)
    if mode is None:
        raise ValueError(BAD_START)
    slope, bend, radius = mode.volume_slope(), torch.zeros_like(mode.curvature.precision), _RADIUS
    while True:
        surrogate = _surrogate(density, mode.point, slope, bend, radius)
        point, gain = search.lower(surrogate, mode.point, mode.curvature.bent(bend).solve)
        if not gain > _EVIDENCE_GAIN:
            break
        if search.spent:
            point = mode.point
            break
        trial = search.settle(point)
        step = (point - mode.point)[density.n_weights :]
        if not step.any():
            mode = trial or mode
            continue
        if trial is None or trial.loss > mode.loss + _EVIDENCE_GAIN:
            radius = min(radius, float(step.abs().max())) / 3
            continue
        new_slope = trial.volume_slope()
        bend = _secant_update(bend, step, new_slope - slope)
        mode, slope, radius = trial, new_slope, min(2 * radius, _RADIUS)
    curvature = mode.curvature.bent(bend)
    return Optimum(point, curvature, mode, mode.profile_slope() + slope, search.hessians)


def measure_spread(density: Density, optimum: Optimum, advance: Advance) -> Curvature:
    """The curvature at the optimum, with E's own measured where V can matter.

    Each weight bends V by at most about ½, so along a stiffer axis F's curvature is E's. Along
    the others E's slope is measured a standard deviation away, which also suits a skewed E.
    """
    mode, curvature = optimum.mode, optimum.curvature
    precisions, axes = curvature.scale_axes()
    precision = torch.diag(precisions)
    softest = precisions.argsort()[:_MOST_PROBES]
    for j in softest[precisions[softest] < 2 * density.n_weights]:
        length = min(float(precisions[j]) ** -0.5, 0.5)
        point = mode.point + curvature.follow(length * axes[j])
        if density.value_and_gradient(point)[0] == math.inf:
            continue
        search = _Search(density, 1, advance)
        point, _ = search.lower(density.value_and_gradient, point, curvature.solve_weights)
        if (probe := search.settle(point)) is not None:
            change = probe.profile_slope() + probe.volume_slope() - optimum.slope
            precision[j] = precision[:, j] = axes @ change / length
    return replace(curvature, precision=axes.T @ precision @ axes)


def _surrogate(
    density: Density, origin: Tensor, slope: Tensor, bend: Tensor, radius: float
) -> Objective:
    """F plus V's quadratic, with a quartic wall because that model holds only nearby."""
    scales = slice(density.n_weights, None)

    def objective(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = density.value_and_gradient(point)
        step = (point - origin)[scales]
        gradient[scales] += slope + bend @ step + 4 * step**3 / radius**4
        return value + float(step @ (slope + bend @ step / 2 + step**3 / radius**4)), gradient

    return objective


def _secant_update(bend: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The nearest symmetric matrix that maps `step` to `change` (Powell's update)."""
    unit = step / (step @ step)
    miss = change - bend @ step
    return bend + miss.outer(unit) + unit.outer(miss) - (miss @ step) * unit.outer(unit)
