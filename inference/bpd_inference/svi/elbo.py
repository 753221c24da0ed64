"""Pyro's SVI and autoguides, in the coordinates that Laplace's approximation whitens.

There a plain gradient is close to the natural one. The guide's own density is differentiated
through its draws alone, so the gradient's noise vanishes as the guide nears the posterior.

Pyro would keep the guide's parameters in its global store, and draw from torch's global generator.
Here the guide keeps both to itself, so that a fit disturbs no other code.
"""

import math
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyro
import torch
from pyro import distributions, poutine
from pyro.distributions import constraints
from pyro.distributions.util import detach
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.optim import PyroOptim
from torch import Tensor

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.engine import Advance
from bpd_inference.laplace.density import Density
from bpd_inference.laplace.hessian import Curvature
from bpd_inference.laplace.marginal import DENSE_LIMIT
from bpd_inference.sites import HANDLERS, OwnGenerator

_RANK = 20
# Pyro gives each plate an axis for the whole process, so these are left free for the program's.
_MOST_PLATES = 6
_LEVEL = 0.05  # nats gained in a window
_LONGEST_STEP = 0.5  # posterior standard deviations
_TOLERATED_FAILURES = 0.05


class _NotFinite(Exception):
    """The log density could not be computed at one of the guide's draws."""


@dataclass(frozen=True, eq=False)
class WhitenedModel:
    """A program as a Pyro model of one site x, where θ = centre + unwhiten(x)."""

    density: Density
    centre: Tensor
    curvature: Curvature

    def unwhiten(self, white: Tensor) -> Tensor:
        return self.centre + self.curvature.unwhiten(white)

    def __call__(self) -> None:
        flat = distributions.ImproperUniform(constraints.real, (), self.centre.shape)
        points = self.unwhiten(pyro.sample("white", flat))
        pyro.factor("log_joint", _LogJoint.apply(points, self.density))


class _LogJoint(torch.autograd.Function):
    """The log joint at points [..., size].

    `Density` differentiates it one block of rows at a time, so that no graph of all rows is held.
    """

    @staticmethod
    def forward(context: Any, points: Tensor, density: Density) -> Tensor:
        with torch.enable_grad():
            values, gradients = zip(
                *map(density.value_and_gradient, points.reshape(-1, points.shape[-1])), strict=True
            )
        if math.inf in values:
            raise _NotFinite
        context.save_for_backward(torch.stack(gradients).reshape(points.shape))
        return -points.new_tensor(values).reshape(points.shape[:-1])

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return -cotangent[..., None] * context.saved_tensors[0], None


class Guide(autoguide.AutoContinuous):
    """What we add to an autoguide: antithetic draws, and its own parameters and generator.

    It starts as the standard normal, and its progress is judged every `window` steps.
    """

    scale_constraint = constraints.positive
    window: ClassVar[int]

    def start(self, seed: int) -> None:
        """Create the parameters, and the generator of all later draws."""
        self.randomness = OwnGenerator(seed)
        with self.randomness:
            self.forward()
        for value in self.parameters():
            value.unconstrained = weakref.ref(value)

    def run(self) -> None:
        """The guide as `SVI` calls it. Calling the module would register it in the global store."""
        parameters = dict(self.named_parameters())
        with poutine.substitute(data=parameters):
            for name in parameters:
                pyro.param(name)
        self.forward()

    def sample_latent(self) -> Tensor:
        posterior = self.get_posterior()
        pair = self._antithetic(posterior, 2).reshape(2, *[1] * _MOST_PLATES, -1)
        drawn = distributions.Delta(pair, detach(posterior).log_prob(pair), event_dim=1)
        return pyro.sample("latent", drawn, infer={"is_auxiliary": True})

    def draw(self, n: int) -> Tensor:
        """Draws [n, size], each odd one the mirror image of the one before."""
        with torch.no_grad():
            return self._antithetic(self.get_posterior(), n)

    def _antithetic(self, posterior: distributions.TorchDistribution, n: int) -> Tensor:
        with self.randomness:
            half = posterior.rsample(((n + 1) // 2,))
        return torch.stack([half, 2 * posterior.mean - half], dim=1).flatten(0, 1)[:n]


class _FullRank(Guide, autoguide.AutoMultivariateNormal):
    window = 50


class _LowRank(Guide, autoguide.AutoLowRankMultivariateNormal):
    # Its start knows no correlations, so it has further to go.
    window = 200


class _ClippedSGD(PyroOptim):
    """Gradient descent with a rate for each parameter, and one limit on the length of a step.

    torch's optimisers would import its compiler, which takes longer than most fits.
    """

    def __init__(self, rates: dict[Tensor, float]) -> None:
        super().__init__(torch.optim.SGD, {})
        self._rates = rates

    @torch.no_grad()
    def __call__(self, params: Iterable[Any]) -> None:
        moves = {value: self._rates[value] * value.grad for value in params}
        # One draw far out in a light tail can have a gradient thousands of times the usual.
        longest = max(float(move.abs().max()) for move in moves.values())
        for value, move in moves.items():
            value -= move * _LONGEST_STEP / max(longest, _LONGEST_STEP)


def maximise_elbo(
    model: WhitenedModel, seed: int, max_steps: int, rate: float, advance: Advance
) -> tuple[Guide, Diagnostics]:
    """The guide for the model, averaged over the last window of steps."""
    guide = _standard_guide(model, seed)
    loc, log_scale, factor = parameters = list(guide.parameters())
    # A step moves the factor by a matrix of rank one, whose noise grows with the columns.
    rates = {loc: rate, log_scale: rate / 2, factor: min(rate, 0.25 / factor.shape[1])}
    elbo = Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=_MOST_PLATES)
    svi = SVI(model, guide.run, _ClippedSGD(rates), elbo)
    steps, level, previous = 0, False, np.empty(0)
    while steps < max_steps and not level:
        totals, losses = [torch.zeros_like(value) for value in parameters], []
        for _ in range(count := min(guide.window, max_steps - steps)):
            with HANDLERS, poutine.block(), suppress(_NotFinite):
                losses.append(svi.step())
            for total, value in zip(totals, parameters, strict=True):
                total += value.detach()
            advance(1)
        for total, value in zip(totals, parameters, strict=True):
            value.detach().copy_(total / count)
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
    if model.curvature.is_diagonal:
        notes.append(f"With more than {DENSE_LIMIT:,} unknowns the guide has low rank.")
    bound = float(model.curvature.log_volume - previous.mean()) if len(previous) else None
    return guide, Diagnostics("svi", tuple(problems), elbo=bound, iterations=steps, notes=(*notes,))


def _standard_guide(model: WhitenedModel, seed: int) -> Guide:
    """A guide at the standard normal: of low rank if the curvature ignores correlations."""
    origin = autoguide.init_to_value(values={"white": torch.zeros_like(model.centre)})
    if model.curvature.is_diagonal:
        guide = _LowRank(model, origin, init_scale=2**0.5, rank=_RANK)
    else:
        guide = _FullRank(model, origin, init_scale=1.0)
    with HANDLERS, poutine.block():
        guide.start(seed)
    if model.curvature.is_diagonal:
        # The factor starts small, but not at zero, which is a stationary point.
        guide.cov_factor.detach().mul_(0.1 * math.sqrt(_RANK / len(model.centre)))
    return guide


def _is_level(before: np.ndarray, after: list[float]) -> bool:
    """Whether a window's mean loss is no better than the last one's, beyond their noise."""
    if min(len(before), len(after)) < _FullRank.window / 2:
        return False
    error = math.sqrt(np.var(before) / len(before) + np.var(after) / len(after))
    return bool(np.mean(before) - np.mean(after) < max(_LEVEL, error))
