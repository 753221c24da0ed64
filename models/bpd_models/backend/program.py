"""A generative program, and the sampling primitives of Pyro and NumPyro that it is written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from bpd_models.backend.arrays import Array, Ops, jax_ops, torch_ops

Data: TypeAlias = Mapping[str, Any]
"""Named arrays, or dataclasses of arrays such as label priors.

The labels are under "y". If there is a "weight" [n], it multiplies each row's log likelihood.
"""

Parameters: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False, repr=False)
class Backend:
    """Array functions, sampling primitives and distributions of one stack."""

    ops: Ops
    dist: Any
    sample: Callable[..., Array]
    factor: Callable[[str, Array], None]
    plate: Callable[..., Any]
    deterministic: Callable[[str, Array], Array]


def _backend(ops: Ops, library: Any) -> Backend:
    return Backend(
        ops,
        library.distributions,
        library.sample,
        library.factor,
        library.plate,
        library.deterministic,
    )


@cache
def pyro_backend() -> Backend:
    """Pyro on torch, imported on first use."""
    import pyro.distributions

    return _backend(torch_ops(), pyro)


@cache
def numpyro_backend() -> Backend:
    """NumPyro on JAX, imported on first use."""
    import numpyro.distributions

    return _backend(jax_ops(), numpyro)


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
class Observed:
    """The labels that a program is fitted to, and their weights [n] if they have any."""

    ops: Ops
    y: Array
    weight: Array | None

    @classmethod
    def of(cls, ops: Ops, data: Data) -> "Observed":
        y, weight, xp = data["y"], data.get("weight"), ops.xp
        if weight is not None:
            # A dropped row borrows another's label, since its own could make the gradient NaN.
            kept = xp.reshape(weight > 0, (-1,) + (1,) * (y.ndim - 1))
            y = xp.where(kept, y, y[xp.argmax(weight)])
        return cls(ops, y, weight)

    def log_likelihood(self, likelihood: Likelihood) -> Array:
        """Each row's log density times its weight. A weight of zero gives zero."""
        log_density = likelihood.log_prob(self.y)
        if self.weight is None:
            return log_density
        return self.weight * self.ops.xp.where(self.weight > 0, log_density, 0.0)


class Quadratic(NamedTuple):
    """The second-order expansion of a concave log posterior about its mode, in NumPy.

    `precision` is the Hessian of the negative log posterior in the sites of `mode`, flattened and
    concatenated in that order. `log_joint` is the normalised log prior plus the log likelihood at
    the mode, and `iterations` counts the steps that finding it took. Both are for diagnostics.
    """

    mode: dict[str, np.ndarray]
    precision: np.ndarray
    log_joint: float | None = None
    iterations: int | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """A prior over parameters and a likelihood given them.

    `prior(backend, data)` samples the latent sites and returns the parameters by name, those it
    derives being recorded with `backend.deterministic`. `likelihood(ops, parameters, data)` must
    accept parameters with a leading axis of draws, and must not read `data["y"]`: the same
    function then serves inference, prediction and simulation.

    `dims` names the axes of the parameters that are not scalars. `scales` lists the sites whose
    joint mode is misleading, which MAP and Laplace choose by the marginal likelihood.

    A program may give its own `quadratic(data)` if all its sites are unconstrained, its parameters
    are those sites, and its log posterior is concave. MAP and Laplace then need only NumPy, and
    SVI and NUTS start from it. Whoever replaces the prior or likelihood must clear this field.

    `compress(data)` may return fewer rows whose log likelihood is exactly that of all the rows,
    whatever the parameters. SVI and NUTS, which take thousands of gradients, then use those.

    Calling a program gives an ordinary Pyro or NumPyro model: `program(pyro_backend(), data)`.
    """

    prior: Callable[[Backend, Data], Parameters]
    likelihood: Callable[[Ops, Parameters, Data], Likelihood]
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scales: tuple[str, ...] = ()
    quadratic: Callable[[Data], Quadratic] | None = None
    compress: Callable[[Data], Data] | None = None

    def __post_init__(self) -> None:
        if self.scales and self.quadratic:
            raise ValueError("a program with a quadratic has one joint mode, so it lists no scales")

    def __call__(self, backend: Backend, data: Data) -> None:
        parameters = self.prior(backend, data)
        likelihood = self.likelihood(backend.ops, parameters, data)
        log_density = Observed.of(backend.ops, data).log_likelihood(likelihood)
        with backend.plate("row", log_density.shape[-1]):
            backend.factor("y", log_density)
