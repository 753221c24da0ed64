"""A program and its data as a differentiable function of one unconstrained vector.

The likelihood is evaluated in blocks of rows. Its row fields are detached from the parameters, so
that derivatives in the rows and in the parameters can be taken separately.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from bpd_inference.engine import Init, SiteLayout, data_size, require_sites
from bpd_inference.laplace.hessian import Expansion, RowExpansion, pull_back
from bpd_inference.sites import Sites, to_numpy, to_tensors
from bpd_models.backend import (
    Data,
    Likelihood,
    Observed,
    Program,
    flatten,
    map_arrays,
    torch_device,
    torch_ops,
    unflatten,
)

# A Hessian passes over the data once for each unknown, and there are about this many.
_TYPICAL_UNKNOWNS = 100
# Rows in a block. A likelihood may hold a hundred numbers a row in each of its intermediates,
# which on a CPU should stay in cache.
_CPU_BLOCK, _GPU_BLOCK = 4096, 65536


class Rows:
    """A likelihood and its labels. `fields` [columns, n] stacks its parameter-dependent rows."""

    def __init__(self, likelihood: Likelihood, observed: Observed) -> None:
        self._observed, y = observed, observed.y
        self._leaves, self._structure = flatten(likelihood)
        declared = _row_leaves(likelihood)
        # A row field may only be broadcast over the rows, as a noise of shape [1] or [D] is.
        per_row = {id(a) for a in declared if a.shape[:1] == y.shape[:1] and a.shape != y.shape[1:]}
        self._per_row = [i for i, leaf in enumerate(self._leaves) if id(leaf) in per_row]
        self._free = [i for i in self._per_row if self._leaves[i].requires_grad]
        columns = [self._leaves[i].reshape(len(y), -1).T for i in self._free]
        self.fields = torch.cat([y.new_empty((0, len(y)), dtype=torch.float64), *columns])

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """`block` for consecutive runs of rows."""
        size = _CPU_BLOCK if self.fields.is_cpu else _GPU_BLOCK
        for start in range(0, self.fields.shape[1], size):
            yield self.block(slice(start, start + size))

    def block(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Some rows' fields as a new leaf, and those rows' negative log likelihood.

        The loss still depends on the parameters through whatever all rows share.
        """
        fields = self.fields.detach()[:, rows].requires_grad_()
        leaves = list(self._leaves)
        for i in self._per_row:
            leaves[i] = leaves[i].detach()[rows]
        widths = [math.prod(leaves[i].shape[1:]) for i in self._free]
        for i, columns in zip(self._free, fields.split(widths) if widths else (), strict=True):
            leaves[i] = columns.T.reshape(leaves[i].shape)
        observed = map_arrays(lambda values: values[rows], self._observed)
        return fields, -observed.log_likelihood(unflatten(self._structure, leaves)).sum()


def _row_leaves(node: Any) -> list[Tensor]:
    """The arrays in a likelihood's row fields, and in those of the likelihoods that it holds."""
    if isinstance(node, tuple):
        return [leaf for child in node for leaf in _row_leaves(child)]
    if not hasattr(node, "row_fields"):
        return []
    leaves: list[Tensor] = []
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        leaves += _row_leaves(value) or (flatten(value)[0] if field.name in node.row_fields else [])
    return leaves


class Density(ABC):
    """The negative log joint F(θ), where θ holds `n_weights` other unknowns, then the scales."""

    def __init__(self, start: dict[str, Tensor], scales: tuple[str, ...]) -> None:
        order = sorted(start, key=lambda name: name in scales)
        self.layout = SiteLayout({name: tuple(start[name].shape) for name in order})
        self.start = torch.cat([start[name].reshape(-1) for name in order])
        self.n_weights = self.layout.size(name for name in order if name not in scales)

    @abstractmethod
    def value_and_gradient(self, point: Tensor) -> tuple[float, Tensor]:
        """F and its gradient. The value is infinite wherever either cannot be computed."""

    @abstractmethod
    def expand(self, point: Tensor) -> Expansion:
        """F and its higher derivatives at a point."""

    @abstractmethod
    def parameters(self, points: Tensor) -> dict[str, np.ndarray]:
        """Every site and derived parameter [1, n, ...] at points [n, size]."""


@dataclasses.dataclass(frozen=True)
class _NothingMore:
    """The likelihood of a program whose prior has observed the labels already."""

    row_fields: ClassVar[tuple[str, ...]] = ()

    def log_prob(self, y: Tensor) -> Tensor:
        return y


class TorchDensity(Density):
    """A program under Pyro.

    `shared` indexes the entries of θ that reach the likelihood other than through its row fields.
    """

    def __init__(self, program: Program, data: Data, device: str, init: Init) -> None:
        self._program = program
        self._data = to_tensors(data, device)
        self._observed = Observed.of(torch_ops(), self._data)
        if program.library:
            self._observed = Observed(torch_ops(), torch.zeros(1, dtype=torch.float64), None)
        super().__init__(self._unconstrain(init or {}, device), program.scales)
        self.shared = self._find_shared()

    def evaluate(self, point: Tensor) -> tuple[Tensor, Rows]:
        """The negative log prior of θ and the likelihood there, both differentiable."""
        return self._evaluate(self.layout.split(point))

    def expand(self, point: Tensor) -> Expansion:
        return RowExpansion(self, point)

    def value_and_gradient(self, point: Tensor) -> tuple[float, Tensor]:
        point = point.detach().requires_grad_()
        try:
            penalty, rows = self.evaluate(point)
            value, gradient, slopes = penalty.detach(), torch.zeros_like(point), []
            for fields, loss in rows.blocks():
                slope, direct = pull_back(loss, [fields, point])
                value, gradient = value + loss.detach(), gradient + direct
                slopes.append(slope)
        except (ValueError, torch.linalg.LinAlgError):
            # Where JAX would give NaN, torch rejects a distribution's arguments or a matrix.
            return np.inf, torch.zeros_like(point)
        linearised = penalty + (torch.cat(slopes, dim=1) * rows.fields).sum()
        gradient = gradient + pull_back(linearised, [point])[0]
        finite = value.isfinite() & gradient.isfinite().all()
        return (float(value) if finite else np.inf), gradient

    def parameters(self, points: Tensor) -> dict[str, np.ndarray]:
        at_points = torch.vmap(lambda point: self._run(self.layout.split(point))[0])(points)
        return {name: values[None] for name, values in to_numpy(at_points).items()}

    def _run(self, free: dict[str, Tensor]) -> tuple[dict[str, Tensor], Sites, list[Tensor]]:
        log_jacobians = []

        def constrain(name: str, prior: Any) -> Tensor:
            transform = biject_to(prior.support)
            value = transform(free[name])
            log_jacobians.append(transform.log_abs_det_jacobian(free[name], value).sum())
            return value

        sites = Sites(constrain)
        return sites.run(self._program, self._data), sites, log_jacobians

    def _evaluate(self, free: dict[str, Tensor]) -> tuple[Tensor, Rows]:
        parameters, sites, log_jacobians = self._run(free)
        likelihood: Any = _NothingMore()
        if not self._program.library:
            likelihood = self._program.likelihood(torch_ops(), parameters, self._data)
        log_prior = torch.stack(list(sites.log_densities().values())).sum()
        return -log_prior - sum(log_jacobians), Rows(likelihood, self._observed)

    def _unconstrain(self, init: Any, device: str) -> dict[str, Tensor]:
        free = {}

        def choose(name: str, prior: Any) -> Tensor:
            transform = biject_to(prior.support)
            if name in init:
                value = torch.tensor(np.array(init[name], dtype=np.float64), device=device)
                free[name] = transform.inv(value.expand(prior.shape()))
            else:
                shape = transform.inverse_shape(prior.shape())
                free[name] = torch.zeros(shape, dtype=torch.float64, device=device)
            return transform(free[name])

        Sites(choose).run(self._program, self._data)
        require_sites(init, free)
        return free

    def _find_shared(self) -> Tensor:
        free = self.layout.split(self.start.clone().requires_grad_())
        _, rows = self._evaluate(free)
        _, loss = next(rows.blocks())
        if not loss.requires_grad:
            return torch.zeros(0, dtype=torch.long)
        reached = torch.autograd.grad(loss, list(free.values()), allow_unused=True)
        flags = [
            torch.full((value.numel(),), gradient is not None, device=value.device)
            for value, gradient in zip(free.values(), reached, strict=True)
        ]
        return torch.cat(flags).nonzero()[:, 0]


@contextmanager
def open_density(program: Program, data: Data, device: str, init: Init) -> Iterator[Density]:
    """The density on the chosen device, with gradients on whatever the caller's mode."""
    if program.library == "numpyro":
        from bpd_inference.laplace.jax_density import JaxDensity

        with torch.inference_mode(False), torch.enable_grad():
            yield JaxDensity(program, data, device, init)
        return
    device = torch_device(device, _TYPICAL_UNKNOWNS * data_size(data))
    with placement(torch.device(device)), torch.inference_mode(False), torch.enable_grad():
        yield TorchDensity(program, data, device, init)


def placement(device: torch.device) -> AbstractContextManager:
    """Puts the tensors that a program makes from plain numbers beside the data, in this thread."""
    return nullcontext() if device.type == "cpu" else device
