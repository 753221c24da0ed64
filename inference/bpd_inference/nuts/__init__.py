"""The No-U-Turn sampler.

`transitions` is the function that JAX compiles, `kernel` compiles it and places the data, and
`chains` runs the warm-up and the sampling. `bridge` lets it call a Pyro function. They are imported
on first use.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from bpd_inference.diagnostics import Diagnostics, bulk_ess, r_hat, tail_ess
from bpd_inference.engine import Gaussian, Init, check_fit, progress, require_counts
from bpd_inference.posterior import Posterior
from bpd_models.backend import Data, Program, cuda_index

# The thresholds of Vehtari et al. (2021).
_MOST_R_HAT, _LEAST_ESS_PER_CHAIN = 1.01, 100
_MOST_SATURATED = 0.1
_WARMUP, _SHORT_WARMUP = 500, 150


@dataclass(frozen=True)
class NUTS:
    """NumPyro's NUTS transition, in `chains` parallel chains of `warmup` and `draws` iterations.

    `warmup` is 500 by default, and 150 for a program that gives its own mode and Hessian.
    Our own warm-up tunes the step size towards `target_accept`. By default that is 0.8, and if a
    transition diverges, sampling starts again at 0.95, with at most half the step. The mass matrix
    is learned from all chains' draws and gradients. It is dense if `dense_mass` says so, and by
    default up to 500 unknowns. A second fit of the same program to data of the same shapes compiles
    nothing.
    """

    name: ClassVar[str] = "nuts"

    draws: int = 1000
    warmup: int | None = None
    chains: int = 4
    target_accept: float | None = None
    max_tree_depth: int = 10
    dense_mass: bool | None = None

    def __post_init__(self) -> None:
        require_counts(self, draws=4, chains=1, max_tree_depth=1)
        if self.warmup is not None:
            require_counts(self, warmup=1)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie in (0, 1), not {self.target_accept!r}")

    def check_device(self, device: str) -> None:
        """Raise a ValueError unless JAX can use `device`. Only "cuda" imports JAX."""
        if cuda_index(device) is not None:
            from bpd_inference.jax_runtime import jax_device

            jax_device(device, size=0)

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """See `Engine.fit`."""
        check_fit(self, program, device)
        if program.library == "pyro":
            from bpd_inference.nuts.bridge import sample_from_torch

            posterior = sample_from_torch(
                partial(self._sample, seed=seed), program, data, device, init
            )
        else:
            posterior = self._sample(program, data, device, init, seed)
        posterior.diagnostics.warn()
        return posterior

    def _sample(
        self, program: Program, data: Data, device: str, init: Init, seed: int
    ) -> Posterior:
        from bpd_inference.nuts.chains import run_chains
        from bpd_inference.nuts.kernel import prepare_kernel

        warmup = self.warmup or (_SHORT_WARMUP if program.quadratic else _WARMUP)
        with progress("NUTS", self.chains * (warmup + self.draws)) as advance:
            if gaussian := Gaussian.of(program, data, init):
                init = gaussian.mode
            data = program.compress(data) if program.compress else data
            kernel = prepare_kernel(
                program, data, init, device, self.chains, self.max_tree_depth, self.dense_mass
            )
            root = gaussian.root(kernel.sites) if gaussian else None
            draws, stats = run_chains(
                kernel, root, seed, self.chains, warmup, self.draws, self._targets, advance
            )
        sampled = [draws[name].reshape(self.chains, self.draws, -1) for name in kernel.sites]
        diagnostics = self._diagnose(np.concatenate(sampled, axis=-1), stats, warmup)
        return Posterior(draws, diagnostics, stats)

    @property
    def _targets(self) -> tuple[float, ...]:
        return (0.8, 0.95) if self.target_accept is None else (self.target_accept,)

    def _diagnose(
        self, sampled: np.ndarray, stats: dict[str, np.ndarray], warmup: int
    ) -> Diagnostics:
        # Entries that cannot vary, such as the zeros of a Cholesky factor, have no statistics.
        worst = float(np.fmax.reduce(r_hat(sampled)))
        bulk, tail = (float(np.fmin.reduce(ess(sampled))) for ess in (bulk_ess, tail_ess))
        divergences = int(stats["diverging"].sum())
        saturated = np.mean(stats["n_steps"] >= 2**self.max_tree_depth - 1)
        longer = f"NUTS(draws={2 * self.draws}, warmup={2 * warmup})"
        problems, notes = [], []
        if divergences:
            problems.append(
                f"{divergences:,} of {stats['diverging'].size:,} transitions diverged, so the "
                f"draws may be biased: pass NUTS(target_accept={1 - (1 - self._targets[-1]) / 5:g}"
                "), or use firmer priors."
            )
        if not worst < _MOST_R_HAT:
            problems.append(f"The chains disagree (R-hat {worst:.3f}): pass {longer}.")
        if not min(bulk, tail) >= _LEAST_ESS_PER_CHAIN * self.chains:
            problems.append(
                f"The least effective sample size is only {min(bulk, tail):.0f}: pass {longer}."
            )
        if saturated > _MOST_SATURATED:
            notes.append(
                f"{saturated:.0%} of the trajectories were cut short, which slows mixing: raise "
                "max_tree_depth or warmup."
            )
        return Diagnostics(
            self.name, tuple(problems), worst, bulk, divergences, tail, notes=tuple(notes)
        )
