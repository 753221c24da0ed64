"""Stochastic ascent of the ELBO, in the coordinates that Laplace's approximation whitens.

There a plain gradient is close to the natural one. The guide's own density is differentiated
through its draws alone, so the gradient's noise vanishes as the guide nears the posterior.
"""

import math
from typing import TypeAlias

import numpy as np
import pyro
import torch
from pyro import distributions
from pyro.infer import Trace_ELBO
from torch import Tensor

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.evidence import DENSE_LIMIT, Optimum
from bpd_inference.on_torch.guides import FullRank, LowRank
from bpd_inference.on_torch.noise import Noise
from bpd_inference.on_torch.sites import HANDLERS
from bpd_inference.progress import Advance
from bpd_models.backend import flatten, map_arrays, unflatten

Guide: TypeAlias = FullRank | LowRank

_LEVEL = 0.05  # nats gained in a window
_LONGEST_STEP = 0.5  # posterior standard deviations
_TOLERATED_FAILURES = 0.05


def maximise_elbo(
    density: Density, start: Optimum, noise: Noise, max_steps: int, rate: float, advance: Advance
) -> tuple[Guide, Diagnostics]:
    """The guide for x, where θ = centre + colour(x), averaged over the last window of steps."""
    family = LowRank if start.curvature.is_diagonal else FullRank
    guide: Guide = family.standard(torch.zeros_like(start.centre), noise)
    # A step moves the factor by a matrix of rank one, whose noise grows with the columns.
    rates = (rate, rate / 2, min(rate, 0.25 / guide.factor.shape[1]))
    steps, level, previous = 0, False, np.empty(0)
    while steps < max_steps and not level:
        leaves, structure = flatten(guide)
        totals, losses = [torch.zeros_like(leaf) for leaf in leaves], []
        for _ in range(count := min(guide.window, max_steps - steps)):
            leaves = [leaf.detach().requires_grad_() for leaf in leaves]
            loss = _loss(density, start, unflatten(structure, leaves), noise)
            if loss is not None:
                losses.append(float(loss.detach()))
                leaves = _step(leaves, torch.autograd.grad(loss, leaves), rates)
            totals = [total + leaf.detach() for total, leaf in zip(totals, leaves, strict=True)]
            advance(1)
        guide = unflatten(structure, (total / count for total in totals))
        steps, level, previous = steps + count, _is_level(previous, losses), np.array(losses)

    problems, notes = [], []
    if len(previous) < (1 - _TOLERATED_FAILURES) * count:
        problems.append(
            "The log density is not finite at many of the guide's draws: use inference='nuts'."
        )
    elif not level:
        problems.append(
            f"The ELBO had not levelled off after {steps:,} steps: raise max_steps, or use "
            "inference='nuts'."
        )
    if family is LowRank:
        notes.append(f"With more than {DENSE_LIMIT:,} unknowns the guide has low rank.")
    log_volume = -start.curvature.half_log_det - start.curvature.scale_axes()[0].log().sum() / 2
    elbo = float(log_volume - previous.mean()) if len(previous) else None
    return guide, Diagnostics("svi", tuple(problems), elbo=elbo, iterations=steps, notes=(*notes,))


def _loss(density: Density, start: Optimum, guide: Guide, noise: Noise) -> Tensor | None:
    """The negative ELBO on one antithetic pair, or None if the density fails there."""
    white = guide.sample(noise, 2)
    points = start.centre + start.curvature.colour(white)
    values, gradients = zip(*map(density.value_and_gradient, points), strict=True)
    if math.inf in values:
        return None
    # The joint is evaluated in blocks of rows, so it enters as its value and its gradient.
    log_joint = -(sum(values) + (torch.stack(gradients) * (points - points.detach())).sum()) / 2
    log_guide = map_arrays(Tensor.detach, guide).distribution().log_prob(white).mean()

    def site(log_density: Tensor) -> None:
        pyro.sample("x", distributions.Delta(white, log_density, event_dim=2))

    with HANDLERS, pyro.poutine.block():
        elbo = Trace_ELBO(max_plate_nesting=0)
        return elbo.differentiable_loss(lambda: site(log_joint), lambda: site(log_guide))


def _step(
    leaves: list[Tensor], gradients: tuple[Tensor, ...], rates: tuple[float, ...]
) -> list[Tensor]:
    moves = [rate * gradient for rate, gradient in zip(rates, gradients, strict=True)]
    # One draw far out in a light tail can have a gradient thousands of times the usual.
    longest = max(float(move.abs().max()) for move in moves)
    damping = _LONGEST_STEP / max(longest, _LONGEST_STEP)
    return [leaf.detach() - damping * move for leaf, move in zip(leaves, moves, strict=True)]


def _is_level(before: np.ndarray, after: list[float]) -> bool:
    """Whether a window's mean loss is no better than the last one's, beyond their noise."""
    if min(len(before), len(after)) < FullRank.window / 2:
        return False
    error = math.sqrt(np.var(before) / len(before) + np.var(after) / len(after))
    return bool(np.mean(before) - np.mean(after) < max(_LEVEL, error))
