"""A Gaussian posterior from the curvature at the optimum."""

from dataclasses import dataclass
from typing import ClassVar

from bpd_inference.layout import Init
from bpd_inference.options import require_counts
from bpd_inference.posterior import Posterior
from bpd_inference.progress import progress
from bpd_models.backend import Data, Program


@dataclass(frozen=True)
class Laplace:
    """Antithetic draws from a Gaussian in unconstrained space, centred on `MAP`'s point.

    With s the scales, w the other sites, H the Hessian of the negative log joint and E the
    negative log evidence,

        s ~ Normal(ŝ, E''(ŝ)⁻¹)        w | s ~ Normal(ŵ − H_ww⁻¹ H_ws (s − ŝ), H_ww⁻¹).

    A scale that the data barely determine has a skewed evidence, so its normal has a different
    width on each side. `max_iterations` bounds the Hessians that the search may take.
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
        from bpd_inference.on_torch.density import open_density
        from bpd_inference.on_torch.evidence import maximise_evidence
        from bpd_inference.on_torch.noise import Noise
        from bpd_inference.on_torch.skew import skew_scales

        with open_density(program, data, device, init) as density, progress("Laplace") as advance:
            optimum = maximise_evidence(density, self.max_iterations, advance)
            noise = Noise(seed, density.start).antithetic(self.draws, len(optimum.centre))
            noise = skew_scales(density, optimum, noise, advance)
            draws = density.parameters(optimum.centre + optimum.curvature.colour(noise))
        diagnostics = optimum.diagnostics(self.name)
        diagnostics.warn()
        return Posterior(draws, diagnostics)
