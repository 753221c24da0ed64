"""Running a program's prior under Pyro, without touching what other threads share."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bpd_inference.engine import Task, each_draw, in_double, stacked
from bpd_models.backend import Backend, Data, Parameters, Program, map_arrays, pyro_backend

# Pyro keeps one handler stack for the whole process.
HANDLERS = threading.RLock()
# The functions through which torch's distributions draw, less any underscores around their names.
_SAMPLERS = frozenset(
    {"bernoulli", "binomial", "cauchy", "exponential", "multinomial", "normal", "poisson"}
    | {"rand", "randn", "sample_dirichlet", "standard_gamma", "uniform"}
)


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
            parameters = program.prior(_backend(), data)
        return {**self.values, **parameters}

    def log_densities(self) -> dict[str, Tensor]:
        """The log density of each site and factor in the last run."""
        return {
            s["name"]: scale_and_mask(s["fn"].log_prob(s["value"]), s["scale"], s["mask"]).sum()
            for s in self._scored
        }


@cache
def _backend() -> Backend:
    """Pyro's backend, without the sites that only record what the prior returns anyway."""
    return replace(pyro_backend(), deterministic=lambda name, value: value)


class OwnGenerator(TorchFunctionMode):
    """Makes torch's samplers use a generator of their own, in the present thread alone.

    Distributions take no generator, and seeding the global one would disturb other threads. The
    generator is on the CPU, so that filling a tensor in place gives the same draws on any device.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(int(seed))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.strip("_") not in _SAMPLERS:
            return function(*args, **kwargs)
        kwargs = {**kwargs, "generator": self._generator}
        if name.endswith("_"):
            return args[0].copy_(function(args[0].cpu(), *args[1:], **kwargs))
        return function(*args, **kwargs)


@torch.no_grad()
def run_each(
    task: Task, owner: Hashable, draws: Parameters, data: Data, seed: int, count: int
) -> Any:
    """See `engine.Task`. It runs on the CPU."""
    draws, data = to_tensors(draws, "cpu"), to_tensors(data, "cpu")
    with HANDLERS, poutine.block(), OwnGenerator(seed):
        results = [task(owner, pyro_backend(), draw, data) for draw in each_draw(draws, count)]
    return stacked(results, Tensor.numpy)


def run_for_shapes(function: Callable[[Backend, Data], None], data: Data) -> None:
    """Run a function for what it notes of its sites."""
    with HANDLERS, poutine.block(), OwnGenerator(0), torch.no_grad():
        function(pyro_backend(), to_tensors(data, "cpu"))


def to_tensors(data: Data, device: str) -> Data:
    """The data in torch, with floats in double precision."""
    return map_arrays(lambda array: torch.as_tensor(in_double(array), device=device), data)


def to_numpy(draws: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Arrays that own their memory, as a broadcast tensor does not."""
    return {name: values.detach().cpu().numpy().copy() for name, values in draws.items()}
