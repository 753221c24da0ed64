"""L-BFGS that starts from a known Hessian, so that it finishes in a few gradients."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

Objective: TypeAlias = Callable[[Tensor], tuple[float, Tensor]]
Solve: TypeAlias = Callable[[Tensor], Tensor]

_MEMORY = 30
_TRIALS = 40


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
