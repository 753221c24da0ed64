"""Stochastic variational inference with a Gaussian guide. `elbo` is imported on first use."""

from dataclasses import dataclass
from typing import ClassVar

from bpd_inference.engine import Gaussian, Init, check_fit, progress, require_counts
from bpd_inference.laplace import MAP, TorchEngine
from bpd_inference.posterior import Posterior
from bpd_models.backend import Data, Program


@dataclass(frozen=True)
class SVI(TorchEngine):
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
        from bpd_inference.laplace.density import open_density
        from bpd_inference.laplace.hessian import Curvature
        from bpd_inference.laplace.marginal import maximise_marginal
        from bpd_inference.svi.elbo import WhitenedModel, maximise_elbo

        check_fit(self, program, device)
        if gaussian := Gaussian.of(program, data, init):
            init = gaussian.mode
        data = program.compress(data) if program.compress else data
        with open_density(program, data, device, init) as density, progress("SVI") as advance:
            if gaussian:
                root = density.start.new_tensor(gaussian.root(density.layout.shapes))
                curvature = Curvature(root, gaussian.half_log_det, root[:0], root[:0, :0])
                model = WhitenedModel(density, density.start, curvature)
            else:
                optimum = maximise_marginal(density, MAP.max_iterations, advance)
                model = WhitenedModel(density, optimum.centre, optimum.curvature)
            guide, diagnostics = maximise_elbo(
                model, seed, self.max_steps, self.learning_rate, advance
            )
            draws = density.parameters(model.unwhiten(guide.draw(self.draws)))
        diagnostics.warn()
        return Posterior(draws, diagnostics)
