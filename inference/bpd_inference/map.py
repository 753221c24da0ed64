"""A point estimate: scales by the evidence, everything else at its conditional mode."""

from dataclasses import dataclass
from typing import ClassVar

from bpd_inference.layout import Init
from bpd_inference.options import require_counts
from bpd_inference.posterior import Posterior
from bpd_inference.progress import progress
from bpd_models.backend import Data, Program


@dataclass(frozen=True)
class MAP:
    """One draw, at the centre of the Laplace approximation.

    The joint mode of a hierarchical prior can sit at scale zero, so the sites in `program.scales`
    maximise the evidence instead. `max_iterations` bounds the Hessians that the search may take.
    """

    name: ClassVar[str] = "map"

    max_iterations: int = 60

    def __post_init__(self) -> None:
        require_counts(self, max_iterations=1)

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """See `Engine.fit`. The result does not depend on `seed`."""
        from bpd_inference.on_torch.density import open_density
        from bpd_inference.on_torch.evidence import maximise_evidence

        with open_density(program, data, device, init) as density, progress("MAP") as advance:
            optimum = maximise_evidence(density, self.max_iterations, advance)
            draws = density.parameters(optimum.centre[None])
        diagnostics = optimum.diagnostics(self.name)
        diagnostics.warn()
        return Posterior(draws, diagnostics)
