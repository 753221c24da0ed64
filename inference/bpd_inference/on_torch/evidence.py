"""Choosing the scales by the evidence, with the other sites integrated out.

By Laplace's method the negative log evidence of scales s is, up to a constant,

    E(s) = F(ŵ(s), s) + V(s)        V = ½ log det H_ww

Gradients of F are cheap and V costs a Hessian. So each round replaces V by a quadratic (its exact
slope, and a curvature learned from the rounds before) and minimises the sum over w and s at once.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.layout import BAD_START
from bpd_inference.on_torch.curvature import Curvature
from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.descent import Objective
from bpd_inference.on_torch.modes import Mode, ModeSearch
from bpd_inference.progress import Advance

DENSE_LIMIT = 3000
"""Above this many weights, only the diagonal of their Hessian is kept."""

# Gains in nats. Moving one posterior standard deviation from the optimum loses 0.5.
_EVIDENCE_GAIN, _HARMLESS_GAIN = 1e-2, 0.5
_RADIUS = 1.5
# With more weights than this, a search on the Hessian's diagonal goes first: all of it costs less
# than the dense rounds that it saves.
_SCOUT_ABOVE, _SCOUT_HESSIANS = 500, 12


@dataclass(frozen=True, eq=False)
class Optimum:
    """Where the search ended, with the last mode that it measured and dE/ds there."""

    centre: Tensor
    curvature: Curvature
    mode: Mode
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


def maximise_evidence(density: Density, max_hessians: int, advance: Advance) -> Optimum:
    """Minimise E(s), and F over the weights given s."""
    start, dense = density.start, density.n_weights <= DENSE_LIMIT
    bend = start.new_zeros((len(start) - density.n_weights,) * 2)
    if dense and density.n_weights > _SCOUT_ABOVE:
        rough = _climb(
            density, ModeSearch(density, _SCOUT_HESSIANS, advance, dense=False), start, bend
        )
        start, bend = rough.centre, rough.curvature.precision - rough.mode.curvature.precision
    return _climb(density, ModeSearch(density, max_hessians, advance, dense=dense), start, bend)


def _climb(density: Density, search: ModeSearch, start: Tensor, bend: Tensor) -> Optimum:
    """The rounds, from a point and a first guess at V's curvature."""
    mode = search.settle(start)
    if mode is None:
        raise ValueError(BAD_START)
    slope, radius = mode.volume_slope(), _RADIUS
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
