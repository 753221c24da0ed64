"""Stochastic variational inference with a Gaussian guide."""

from dataclasses import dataclass
from typing import ClassVar

from bpd_inference.layout import Init
from bpd_inference.map import MAP
from bpd_inference.options import require_counts
from bpd_inference.posterior import Posterior
from bpd_inference.progress import progress
from bpd_models.backend import Data, Program


@dataclass(frozen=True)
class SVI:
    """Antithetic draws from the Gaussian in unconstrained space that maximises the ELBO.

    The guide has full rank, or low rank plus a diagonal above 3,000 unknowns. It starts at the
    Laplace approximation and moves in the coordinates that this whitens, so one `learning_rate`
    suits every program. It stops when the ELBO has levelled off, or after `max_steps`.
    """

    name: ClassVar[str] = "svi"

    draws: int = 1000
    max_steps: int = 3000
    learning_rate: float = 0.1

    def __post_init__(self) -> None:
        require_counts(self, draws=1, max_steps=1)
        if not 0 < self.learning_rate <= 1:
            raise ValueError(f"learning_rate must lie in (0, 1], not {self.learning_rate!r}")

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """See `Engine.fit`."""
        from bpd_inference.on_torch.density import open_density
        from bpd_inference.on_torch.evidence import maximise_evidence
        from bpd_inference.on_torch.noise import Noise
        from bpd_inference.on_torch.variational import maximise_elbo

        with open_density(program, data, device, init) as density, progress("SVI") as advance:
            start = maximise_evidence(density, MAP.max_iterations, advance)
            noise = Noise(seed, density.start)
            guide, diagnostics = maximise_elbo(
                density, start, noise, self.max_steps, self.learning_rate, advance
            )
            white = guide.sample(noise, self.draws)
            draws = density.parameters(start.centre + start.curvature.colour(white))
        diagnostics.warn()
        return Posterior(draws, diagnostics)
