"""MAP and Laplace: the mode of a posterior, and a Gaussian from the curvature there.

`density` evaluates a program in torch and `hessian` differentiates it twice, as `jax_density` does
for a NumPyro function. `modes` finds the weights' mode for given scales, and `marginal` chooses the
scales. A program that gives its own quadratic needs none of them, so they are imported on first
use.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bpd_inference.diagnostics import Diagnostics
from bpd_inference.engine import Gaussian, Init, check_fit, progress, require_counts
from bpd_inference.posterior import Posterior
from bpd_models.backend import Data, Program, cuda_index, torch_device

_NOT_NORMAL = (
    "The density falls far faster than its curvature at the mode says, as it does with a Laplace "
    "likelihood or prior, so the draws are too wide: use inference='nuts'."
)


class TorchEngine:
    """The base of the engines that compute with torch and Pyro."""

    def check_device(self, device: str) -> None:
        """Raise a ValueError unless torch can use `device`. Only "cuda" imports torch."""
        torch_device(device, work=0)


@dataclass(frozen=True)
class MAP(TorchEngine):
    """One draw, at the centre of the Laplace approximation.

    The joint mode of a hierarchical prior can sit at scale zero, so the sites in `program.scales`
    maximise the marginal likelihood instead. `max_iterations` bounds the number of Hessians that
    the search may take.
    """

    name: ClassVar[str] = "map"

    max_iterations: int = 60

    def __post_init__(self) -> None:
        require_counts(self, max_iterations=1)

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """See `Engine.fit`. The result does not depend on `seed`."""
        posterior = _approximate(self, program, data, device, init, seed, draws=None)
        posterior.diagnostics.warn()
        return posterior


@dataclass(frozen=True)
class Laplace(TorchEngine):
    """Antithetic draws from a Gaussian in unconstrained space, centred on `MAP`'s point.

    With s the scales, w the other sites, H the Hessian of the negative log joint and E the
    negative log marginal posterior of the scales,

        s ~ Normal(ŝ, E''(ŝ)⁻¹)        w | s ~ Normal(ŵ − H_ww⁻¹ H_ws (s − ŝ), H_ww⁻¹).

    A scale that the data barely determine has a skewed posterior, so its normal has a different
    width on each side. `max_iterations` bounds the number of Hessians that the search may take.
    """

    name: ClassVar[str] = "laplace"

    draws: int = 1000
    max_iterations: int = 60

    def __post_init__(self) -> None:
        require_counts(self, draws=1, max_iterations=1)

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """See `Engine.fit`."""
        posterior = _approximate(self, program, data, device, init, seed, self.draws)
        posterior.diagnostics.warn()
        return posterior


def _approximate(
    engine: MAP | Laplace,
    program: Program,
    data: Data,
    device: str,
    init: Init,
    seed: int,
    draws: int | None,
) -> Posterior:
    """Draws from the Laplace approximation, or its centre if `draws` is None."""
    check_fit(engine, program, device)
    if gaussian := Gaussian.of(program, data, init):
        if cuda_index(device) is None:
            return _from_quadratic(engine.name, gaussian, seed, draws)
        init = gaussian.mode
    from bpd_inference.laplace.density import open_density
    from bpd_inference.laplace.marginal import is_near_normal, maximise_marginal, skew_scales

    label = type(engine).__name__
    with open_density(program, data, device, init) as density, progress(label) as advance:
        optimum = maximise_marginal(density, engine.max_iterations, advance)
        points, diagnostics = optimum.centre[None], optimum.diagnostics(engine.name)
        if draws is not None:
            white = points.new_tensor(_antithetic(seed, draws, len(optimum.centre)))
            if program.library and not is_near_normal(density, optimum, white):
                diagnostics = replace(diagnostics, problems=(*diagnostics.problems, _NOT_NORMAL))
            white = skew_scales(density, optimum, white, advance)
            points = points + optimum.curvature.unwhiten(white)
        return Posterior(density.parameters(points), diagnostics)


def _from_quadratic(engine: str, gaussian: Gaussian, seed: int, draws: int | None) -> Posterior:
    """The same, in NumPy, for a program that has found its own mode and precision."""
    mode, _, log_joint, iterations = gaussian.quadratic
    points = np.concatenate([np.ravel(value) for value in mode.values()], dtype=float)[None]
    size = points.shape[1]
    if draws is not None:
        points = points + _antithetic(seed, draws, size) @ gaussian.root(mode)
    log_volume = size * math.log(2 * math.pi) / 2 - gaussian.half_log_det
    log_marginal = None if log_joint is None else float(log_joint) + log_volume
    return Posterior(
        {name: values.copy() for name, values in gaussian.layout.split(points[None]).items()},
        Diagnostics(engine, log_evidence=log_marginal, iterations=iterations),
    )


def _antithetic(seed: int, n: int, size: int) -> np.ndarray:
    """Standard normal rows [n, size], each odd one the negative of the one before."""
    half = np.random.default_rng(seed).standard_normal(((n + 1) // 2, size))
    return np.stack([half, -half], axis=1).reshape(-1, size)[:n]
