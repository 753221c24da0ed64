"""Running a program's prior under Pyro, with its latent sites chosen by the caller."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from bpd_inference.layout import in_double
from bpd_models.backend import Data, Program, map_arrays, pyro_backend

# Pyro keeps one handler stack for the whole process.
HANDLERS = threading.RLock()


class Sites(Messenger):
    """Sets each latent site to `choose(name, distribution)`, hidden from any outer handler."""

    def __init__(self, choose: Callable[[str, Any], Tensor]) -> None:
        super().__init__()
        self._choose = choose
        self._scored: list[dict[str, Any]] = []
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        site["stop"] = True
        if site_is_subsample(site) or site["infer"].get("_deterministic"):
            return
        if not site["is_observed"]:
            site["value"] = self.values[site["name"]] = self._choose(site["name"], site["fn"])
        self._scored.append(site)

    def run(self, program: Program, data: Data) -> dict[str, Tensor]:
        """Every site's value and every parameter that the prior returns."""
        with HANDLERS, self:
            parameters = program.prior(pyro_backend(), data)
        return {**self.values, **parameters}

    def log_prior(self) -> Tensor:
        """The log density of the last run, its factors included."""
        return torch.stack([s["fn"].log_prob(s["value"]).sum() for s in self._scored]).sum()


def to_tensors(data: Data, device: str) -> Data:
    """The data in torch, with floats in double precision."""
    return map_arrays(lambda array: torch.as_tensor(in_double(array), device=device), data)


def to_numpy(draws: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Arrays that own their memory, as a broadcast tensor does not."""
    return {name: values.detach().cpu().numpy().copy() for name, values in draws.items()}


def draw_prior(program: Program, data: Data, n: int, seed: int) -> dict[str, np.ndarray]:
    """`n` runs of the prior, one by one because vmap cannot batch torch's in-place samplers."""
    # Distributions take no generator, so the global one is borrowed and put back.
    with HANDLERS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        draws = [
            Sites(lambda _, prior: prior.sample().double()).run(program, data) for _ in range(n)
        ]
    return to_numpy({name: torch.stack([one[name] for one in draws]) for name in draws[0]})
