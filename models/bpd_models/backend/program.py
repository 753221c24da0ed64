"""A generative program, and the sampling primitives of Pyro and NumPyro that it is written in."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from bpd_models.backend.arrays import NUMPY, Array, Ops, flatten, map_arrays, unflatten

Data: TypeAlias = Mapping[str, Any]
"""Named arrays, or dataclasses of arrays such as label priors.

The labels are under "y". If there is a "weight" [n], it multiplies each row's log likelihood.
"""

Parameters: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False, repr=False)
class Backend:
    """Array functions, sampling primitives and distributions of one stack.

    `scale`, `mask` and `intercept` are effect handlers. `intercept(visit)` shows a function each
    site's message on its way to the outer handlers. `labels` makes `RowLabels` a distribution.
    """

    ops: Ops
    dist: Any
    sample: Callable[..., Array]
    factor: Callable[[str, Array], None]
    plate: Callable[..., Any]
    deterministic: Callable[[str, Array], Array]
    scale: Callable[..., Any]
    mask: Callable[..., Any]
    intercept: Callable[[Callable[[dict[str, Any]], None]], Any]
    biject_to: Callable[[Any], Any]
    labels: Callable[["RowLabels"], Any]


def pyro_backend() -> Backend:
    """Pyro on torch, imported on first use."""
    from bpd_models.backend.on_pyro import BACKEND

    return BACKEND


def numpyro_backend() -> Backend:
    """NumPyro on JAX, imported on first use."""
    from bpd_models.backend.on_numpyro import BACKEND

    return BACKEND


class Likelihood(Protocol):
    """A frozen dataclass: the distribution of each row's label, the rows being independent.

    Its batch shape is [..., n], where leading axes count posterior draws. `row_fields` names the
    fields that hold one entry (or vector) per row: row i's density depends on their row i alone,
    which lets an engine find a Hessian in a few passes, however many weights there are.

    To be simulated without labels it needs their shape. That is the shape of its first row field,
    unless it has a `label_shape`. It may also offer itself as a library's `distribution(backend)`.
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


@dataclass(frozen=True, eq=False)
class RowLabels:
    """The labels of all rows under one value of the parameters, with a `likelihood` on a library.

    `arrays` are all that `build` made it from, which `structure` puts together again.
    """

    likelihood: Likelihood
    shape: tuple[int, ...]
    build: Callable[[Ops, Parameters, Data], Likelihood]
    arrays: list[Array]
    structure: Any

    def simulate(self, arrays: Iterable[np.ndarray], seed: int, count: tuple[int, ...]) -> Array:
        """Labels [*count, *shape], given the `arrays` in NumPy."""
        doubles = (a.astype(float) if a.dtype.kind == "f" else a for a in arrays)
        parameters, data = unflatten(self.structure, doubles)
        likelihood = self.build(NUMPY, map_arrays(lambda value: value[None], parameters), data)
        rng = np.random.default_rng(seed)
        return np.reshape([likelihood.sample(rng) for _ in np.ndindex(count)], count + self.shape)


def label_shape(likelihood: Any) -> tuple[int, ...]:
    """(n,) or (n, D), for a likelihood of one value of the parameters."""
    if hasattr(likelihood, "label_shape"):
        return likelihood.label_shape
    return tuple(getattr(likelihood, likelihood.row_fields[0]).shape)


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

    A program that was made from a "numpyro" or a "pyro" function names that `library`, and runs
    under no other. Its `prior` is the whole function: it observes any labels that `data` has, and
    returns every site. Its `likelihood` serves NumPy alone.

    Calling a program gives an ordinary Pyro or NumPyro model: `program(pyro_backend(), data)`. It
    observes the site "y", and simulates it if `data` has no labels.
    """

    prior: Callable[[Backend, Data], Parameters]
    likelihood: Callable[[Ops, Parameters, Data], Likelihood]
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scales: tuple[str, ...] = ()
    quadratic: Callable[[Data], Quadratic] | None = None
    compress: Callable[[Data], Data] | None = None
    library: str | None = None

    def __post_init__(self) -> None:
        if self.scales and self.quadratic:
            raise ValueError("a program with a quadratic has one joint mode, so it lists no scales")

    def __call__(self, backend: Backend, data: Data) -> None:
        ops, given = backend.ops, {name: v for name, v in data.items() if name != "y"}
        data = map_arrays(partial(_in_library, ops), data)
        parameters = self.prior(backend, data)
        if self.library:
            return
        likelihood = self.likelihood(ops, parameters, data)
        seen = Observed(ops, None, None) if data.get("y") is None else Observed.of(ops, data)
        shape = label_shape(likelihood) if seen.y is None else tuple(seen.y.shape)
        if hasattr(likelihood, "distribution"):
            distribution = likelihood.distribution(backend)
        else:
            sources = flatten((parameters, given))
            distribution = backend.labels(RowLabels(likelihood, shape, self.likelihood, *sources))
        with backend.plate("row", shape[0]), weighted(backend, seen.weight):
            backend.sample("y", distribution, obs=seen.y)


@contextmanager
def weighted(backend: Backend, weight: Array | None) -> Iterator[None]:
    """Multiplies the log density of the sites within by weights, which may be zero."""
    if weight is None:
        yield
        return
    with (
        backend.mask(mask=weight > 0),
        backend.scale(scale=backend.ops.xp.where(weight > 0, weight, 1.0)),
    ):
        yield


def _in_library(ops: Ops, array: Array) -> Array:
    return ops.xp.asarray(np.array(array)) if isinstance(array, np.ndarray | np.generic) else array
