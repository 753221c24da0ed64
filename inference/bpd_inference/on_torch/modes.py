"""The weights' mode for given scales, by L-BFGS restarted from fresh Hessians."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bpd_inference.on_torch.curvature import Curvature, measure_curvature
from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.descent import descend
from bpd_inference.on_torch.expansion import Expansion
from bpd_inference.progress import Advance

# Nats left to gain at which a descent stops, and at which a fresh Hessian accepts its result.
_DESCENT_GAIN, _MODE_GAIN = 1e-4, 1e-2
# Steps of L-BFGS before the Hessian is measured again: more where it costs more, and many
# where only its diagonal is kept.
_STEPS, _WEIGHTS_PER_STEP, _DIAGONAL_STEPS = 10, 25, 400


@dataclass(frozen=True, eq=False)
class Mode:
    """The weights' mode for some scales. `left` is what a Newton step would still gain."""

    point: Tensor
    expansion: Expansion
    curvature: Curvature
    left: float

    @property
    def loss(self) -> float:
        """The negative log evidence E = F + V, up to a constant."""
        return self.expansion.value - self.left + self.curvature.half_log_det

    def volume_slope(self) -> Tensor:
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
        self.lower = partial(descend, steps=steps, tolerance=_DESCENT_GAIN)
        self.hessians = 0

    @property
    def spent(self) -> bool:
        """Whether the budget is used up."""
        return self.hessians >= self._budget

    def settle(self, point: Tensor) -> Mode | None:
        """The mode for the point's scales, or None if the density cannot be expanded there."""
        objective, nudged = self._density.value_and_gradient, False
        mode = self._measure(point)
        while mode is not None and not self.spent:
            point = mode.point
            known: tuple[float, Tensor] | None = mode.expansion.value, mode.expansion.gradient
            if mode.left < _MODE_GAIN:
                if mode.curvature.downhill is None or nudged:
                    break
                point, known, nudged = point + 0.1 * mode.curvature.downhill, None, True
            point, gain = self.lower(objective, point, mode.curvature.solve_weights, known=known)
            if not gain > 0 or (better := self._measure(point)) is None:
                break
            mode = better
        return mode

    def _measure(self, point: Tensor) -> Mode | None:
        self.hessians += 1
        self._advance(1)
        try:
            expansion = Expansion(self._density, point)
            curvature = measure_curvature(expansion, self._density.n_weights, dense=self._dense)
        except torch.linalg.LinAlgError:
            return None
        left = float(expansion.gradient @ curvature.solve_weights(expansion.gradient)) / 2
        finite = math.isfinite(expansion.value + left) and curvature.precision.isfinite().all()
        return Mode(point, expansion, curvature, left) if finite else None
