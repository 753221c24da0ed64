"""The weights' mode for given scales, by L-BFGS that is preconditioned with the exact Hessian.

Starting from a known Hessian, L-BFGS finishes in a few gradients. Where it does not, the Hessian
is measured again. F is the negative log joint, and V is half the log determinant of its Hessian
in the weights.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from bpd_inference.engine import Advance
from bpd_inference.laplace.density import Density
from bpd_inference.laplace.hessian import Curvature, Expansion, measure_curvature

Objective: TypeAlias = Callable[[Tensor], tuple[float, Tensor]]
Solve: TypeAlias = Callable[[Tensor], Tensor]

# Nats left to gain at which a descent stops, and at which a fresh Hessian accepts its result.
_DESCENT_GAIN, _MODE_GAIN = 1e-4, 1e-2
# Steps of L-BFGS before the Hessian is measured again: more where it costs more, and many
# where only its diagonal is kept.
_STEPS, _WEIGHTS_PER_STEP, _DIAGONAL_STEPS = 10, 25, 400
# The steps that L-BFGS remembers, and the trials of one line search.
_MEMORY, _TRIALS = 30, 40


@dataclass(frozen=True, eq=False)
class Mode:
    """The weights' mode for some scales. `remaining` is what a Newton step would still gain."""

    point: Tensor
    expansion: Expansion
    curvature: Curvature
    remaining: float

    @property
    def loss(self) -> float:
        """E = F + V, the scales' negative log marginal posterior up to a constant."""
        return self.expansion.value - self.remaining + self.curvature.half_log_det

    def log_det_slope(self) -> Tensor:
        """dV/ds, with the weights following their mode."""
        if not self.curvature.shift.numel():
            return self.point.new_zeros(len(self.curvature.shift))
        gradient = self.expansion.trace_gradient(self.curvature.directions())
        return self.curvature.along_scales(gradient)

    def profile_slope(self) -> Tensor:
        """dF/ds, with the weights following their mode."""
        return self.curvature.along_scales(self.expansion.gradient)


class ModeSearch:
    """Finds conditional modes within a budget of Hessians, which are `dense` or diagonal."""

    def __init__(self, density: Density, budget: int, advance: Advance, *, dense: bool) -> None:
        self._density, self._budget, self._advance, self._dense = density, budget, advance, dense
        steps = _STEPS + density.n_weights // _WEIGHTS_PER_STEP if dense else _DIAGONAL_STEPS
        self.descend = partial(descend, steps=steps, tolerance=_DESCENT_GAIN)
        self.hessians = 0

    @property
    def exhausted(self) -> bool:
        """Whether the budget is used up."""
        return self.hessians >= self._budget

    def find(self, point: Tensor) -> Mode | None:
        """The mode for the point's scales, or None if the density cannot be expanded there."""
        objective, nudged = self._density.value_and_gradient, False
        mode = self._measure(point)
        while mode is not None and not self.exhausted:
            point = mode.point
            known: tuple[float, Tensor] | None = mode.expansion.value, mode.expansion.gradient
            if mode.remaining < _MODE_GAIN:
                if mode.curvature.downhill is None or nudged:
                    break
                point, known, nudged = point + 0.1 * mode.curvature.downhill, None, True
            point, gain = self.descend(objective, point, mode.curvature.solve_weights, known=known)
            if not gain > 0 or (better := self._measure(point)) is None:
                break
            mode = better
        return mode

    def _measure(self, point: Tensor) -> Mode | None:
        self.hessians += 1
        self._advance(1)
        try:
            expansion = self._density.expand(point)
            curvature = measure_curvature(expansion, self._density.n_weights, dense=self._dense)
        except torch.linalg.LinAlgError:
            return None
        remaining = float(expansion.gradient @ curvature.solve_weights(expansion.gradient)) / 2
        finite = math.isfinite(expansion.value + remaining) and curvature.precision.isfinite().all()
        return Mode(point, expansion, curvature, remaining) if finite else None


def descend(
    objective: Objective,
    point: Tensor,
    solve: Solve,
    *,
    steps: int,
    tolerance: float,
    known: tuple[float, Tensor] | None = None,
) -> tuple[Tensor, float]:
    """Minimise until less than `tolerance` is left to gain. Returns the point and the total gain.

    `solve` applies an approximate inverse Hessian. The objective is infinite where it fails, and
    its result at `point` may be `known` already.
    """
    first, gradient = known or objective(point)
    value = first
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
    for _ in range(steps):
        direction = -_two_loops(gradient, history, solve)
        slope = float(gradient @ direction)
        if not -slope / 2 > tolerance:
            break
        found = _search_line(objective, point, direction, value, slope)
        if found is None:
            break
        step, value, new_gradient = found
        change = new_gradient - gradient
        if step @ change > 0:
            history.append((step, change))
        point, gradient = point + step, new_gradient
    return point, first - value


def _two_loops(gradient: Tensor, history: Sequence[tuple[Tensor, Tensor]], solve: Solve) -> Tensor:
    weights = []
    for step, change in reversed(history):
        weights.append(step @ gradient / (step @ change))
        gradient = gradient - weights[-1] * change
    result = solve(gradient)
    if history:
        step, change = history[-1]
        result = result * (step @ change) / (change @ solve(change))
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        result = result + (weight - change @ result / (step @ change)) * step
    return result


def _search_line(
    objective: Objective, point: Tensor, direction: Tensor, value: float, slope: float
) -> tuple[Tensor, float, Tensor] | None:
    """A step that meets the weak Wolfe conditions or, failing that, any that descends."""
    low, high, length, best = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS):
        step = length * direction
        new_value, gradient = objective(point + step)
        if new_value > value + 1e-4 * length * slope:
            high = length
        else:
            low, best = length, (step, new_value, gradient)
            if gradient @ direction >= 0.9 * slope:
                break
        length = 4 * low if high == math.inf else low + (high - low) / 3
    return best
