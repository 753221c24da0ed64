"""What a generative program declares, so that an engine needs to know nothing else about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from bpd_models.backend.arrays import Array, Ops
from bpd_models.backend.sampling import Backend

Data: TypeAlias = Mapping[str, Any]
"""Named arrays, or dataclasses of arrays such as label priors. The labels are under "y"."""

Parameters: TypeAlias = Mapping[str, Array]


class Likelihood(Protocol):
    """A frozen dataclass: the distribution of each row's label, the rows being independent.

    Its batch shape is [..., n], where leading axes count posterior draws. `row_fields` names the
    fields that hold one entry (or vector) per row: row i's density depends on their row i alone,
    which lets an engine find a Hessian in a few passes, however many weights there are.
    """

    row_fields: ClassVar[tuple[str, ...]]

    def log_prob(self, y: Array) -> Array:
        """The whole normalised log density [..., n] of labels [n] or [n, D]."""

    def sample(self, rng: np.random.Generator) -> Array:
        """One label for each batch element. NumPy only."""


@dataclass(frozen=True, eq=False)
class Program:
    """A prior over parameters and a likelihood given them.

    `prior(backend, data)` samples the latent sites and returns the parameters by name, those it
    derives being recorded with `backend.deterministic`. `likelihood(ops, parameters, data)` must
    accept parameters with a leading axis of draws, and must not read `data["y"]`: the same
    function then serves inference, prediction and simulation.

    `dims` names the axes of the parameters that are not scalars. `scales` lists the sites whose
    joint mode is misleading, which MAP and Laplace choose by the evidence.

    Calling a program gives an ordinary Pyro or NumPyro model: `program(pyro_backend(), data)`.
    """

    prior: Callable[[Backend, Data], Parameters]
    likelihood: Callable[[Ops, Parameters, Data], Likelihood]
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scales: tuple[str, ...] = ()

    def __call__(self, backend: Backend, data: Data) -> None:
        parameters = self.prior(backend, data)
        log_density = self.likelihood(backend.ops, parameters, data).log_prob(data["y"])
        with backend.plate("row", log_density.shape[-1]):
            backend.factor("y", log_density)
