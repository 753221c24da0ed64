"""A program's prior: draws from it, and its density at a posterior's draws."""

from collections.abc import Mapping

import numpy as np

from bpd_models.backend import Backend, Data, Parameters, Program


def sample_prior(program: Program, data: Data, n: int, seed: int) -> dict[str, np.ndarray]:
    """`n` independent draws [n, ...] of every site and parameter. `data` needs no labels."""
    data = _without_labels(data)
    if program.library == "numpyro":
        from bpd_inference.jax_sites import run_each

        return run_each(_run_prior, program, {}, data, seed, n)
    import torch

    from bpd_inference.sites import OwnGenerator, Sites, to_numpy, to_tensors

    data = to_tensors(data, "cpu")
    # One by one, because vmap cannot batch torch's in-place samplers.
    with OwnGenerator(seed):
        draws = [
            Sites(lambda _, prior: prior.sample().double()).run(program, data) for _ in range(n)
        ]
    return to_numpy({name: torch.stack([one[name] for one in draws]) for name in draws[0]})


def log_prior(
    program: Program, data: Data, draws: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The log prior density [chain, draw] of each site, given the sites sampled before it.

    `draws` [chain, draw, ...] must hold every site that the program samples. Densities are in the
    sites' own space, and together with any factors they sum to the joint log prior.
    """
    data = _without_labels(data)
    if program.library == "numpyro":
        from bpd_inference.jax_sites import log_densities, run_each

        chains, length = next(iter(draws.values())).shape[:2]
        pooled = {name: np.concatenate(values) for name, values in draws.items()}
        found = run_each(log_densities, program, pooled, data, 0, chains * length)
        return {name: values.reshape(chains, length) for name, values in found.items()}
    import torch

    from bpd_inference.sites import Sites, to_numpy, to_tensors

    data = to_tensors(data, "cpu")

    def of_one_draw(values: Data) -> dict[str, torch.Tensor]:
        def choose(name: str, _: object) -> torch.Tensor:
            if name not in values:
                raise ValueError(f"the program samples {name!r}, which the draws do not hold")
            return values[name]

        sites = Sites(choose)
        sites.run(program, data)
        return sites.log_densities()

    return to_numpy(torch.vmap(torch.vmap(of_one_draw))(to_tensors(draws, "cpu")))


def _without_labels(data: Data) -> Data:
    return {name: value for name, value in data.items() if name != "y"}


def _run_prior(program: Program, backend: Backend, draw: Parameters, data: Data) -> dict:
    return dict(program.prior(backend, data))
