"""A user's NumPyro or Pyro function as a `Program`, and the ways in which it is run.

Its data are "x" [n, ...] or the fields of `ShrunkEmbeddings`, each row's "position", and a "unit"
[1] that tells the precision and the device. A fit adds the labels "y", in their own units, and
their "weight".
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from bpd_inference.engine import Task
from bpd_models.backend import Array, Backend, Data, Likelihood, Ops, Parameters, Program, beside
from bpd_models.distributions.evidence import LOCATION_SCALE, kind_of, unwrapped
from bpd_models.priors import LabelPrior
from bpd_models.shrinkage.embeddings import ShrunkEmbeddings

Site = dict[str, Any]
"""A library's message about one site."""

RUNNERS = {"numpyro": "bpd_inference.jax_sites", "pyro": "bpd_inference.sites"}
_SHARED = ("loadings", "spectrum", "unit")
# JAX compiles for each number of rows, so they are padded to a power of two, and at least this.
_FEWEST_ROWS = 64
# Their means are infinite, or far above their typical values.
_LONG_TAILED = ("HalfCauchy", "LogNormal")


class Reached(Exception):
    """Ends a run at a site, which it carries."""


@dataclass(frozen=True, eq=False)
class ModelFunction:
    """A `function` of a `library`, and what is known of its sites.

    `dims` names the axes of each site that is kept, `priors` the distribution of each latent one,
    and `row_axes` the axis that counts rows in those that have one. The labels have the shape
    (n, *label_shape). Their distribution is of some `kind`, times a `label_prior` if it is shifted.
    """

    function: Callable[..., Any]
    library: str
    dims: dict[str, tuple[str, ...]]
    priors: dict[str, str]
    row_axes: dict[str, int]
    scales: tuple[str, ...]
    kind: str
    is_discrete: bool
    label_shape: tuple[int, ...]
    label_prior: LabelPrior | None

    @cached_property
    def program(self) -> Program:
        return Program(self._whole, self._likelihood, self.dims, self.scales, library=self.library)

    def ask(self, question: Task, draws: Parameters, data: Data, seed: int = 0) -> dict[str, Any]:
        """A task's answers [draws, n, ...], which it gives by row.

        A latent site by row is read at the rows' positions if `draws` has it, and else drawn anew.
        """
        n = len(data["position"])
        padded = max(_FEWEST_ROWS, 1 << (n - 1).bit_length()) if self.library == "numpyro" else n
        data = rows_of(data, np.minimum(np.arange(padded), n - 1))
        latent = {name: values for name, values in draws.items() if name in self.priors}
        for name in latent.keys() & self.row_axes.keys():
            latent[name] = latent[name].take(data["position"], axis=1 + self.row_axes[name])
        answers = self._run_each(question, self, latent, data, seed, count_draws(draws))
        return {name: values[:, :n] for name, values in answers.items()}

    def device(self, device: str) -> str:
        """Pyro leaves the CPU only when asked to, since the function may hold its own tensors."""
        return "cpu" if self.library == "pyro" and device == "auto" else device

    def starting_values(self, data: Data) -> dict[str, np.ndarray]:
        """A typical value of each latent site under its prior."""
        found = self._run_each(ModelFunction._typical_sites, self, {}, data, 0, 1)
        return {name: values[0] for name, values in found.items()}

    def label_site(
        self, backend: Backend, data: Data, choose: Callable[[Site], Array | None]
    ) -> Site:
        """Run the function as far as "y". A latent site for which `choose` gives None is drawn."""

        def visit(site: Site) -> None:
            if is_label(site):
                raise Reached(site)
            if is_latent(site):
                site["value"] = choose(site)

        try:
            with backend.intercept(visit):
                call(self.function, backend, data, self.observed(backend, data.get("y")))
        except Reached as reached:
            return reached.args[0]
        raise ValueError("the model no longer has a site named 'y'")

    def observed(self, backend: Backend, y: Array | None) -> Array | None:
        """The labels as the function gets them. NumPyro indexes by those of a discrete site."""
        as_index = y is not None and self.is_discrete and self.library == "numpyro"
        return backend.ops.xp.astype(y, int) if as_index else y

    @property
    def _run_each(self) -> Callable[..., dict[str, np.ndarray]]:
        return import_module(RUNNERS[self.library]).run_each

    def _whole(self, backend: Backend, data: Data) -> Parameters:
        sites, y = [], self.observed(backend, data.get("y"))

        def visit(site: Site) -> None:
            sites.append(site)
            if is_label(site) and y is None:
                skip(backend, site, data)
            elif is_label(site) and "weight" in data:
                _weigh(site, data["weight"], len(self.label_shape))

        with backend.intercept(visit):
            call(self.function, backend, data, y)
        values = {site["name"]: site["value"] for site in sites if site.get("name") in self.dims}
        return {
            name: backend.ops.xp.asarray(v) if np.isscalar(v) else v for name, v in values.items()
        }

    def _typical_sites(self, backend: Backend, draw: Parameters, data: Data) -> dict[str, Array]:
        found = {}

        def visit(site: Site) -> None:
            if is_latent(site):
                site["value"] = found[site["name"]] = typical_value(backend, site["fn"], data)

        with backend.intercept(visit):
            self._whole(backend, data)
        return found

    def _likelihood(self, ops: Ops, parameters: Parameters, data: Data) -> Likelihood:
        from bpd_prob.estimators.own_model.labels import SiteLabels

        return SiteLabels(self, parameters, data)


def call(function: Callable[..., Any], backend: Backend, data: Data, y: Array | None) -> None:
    """Run the user's function, or a `Program` that reads its inputs as "x"."""
    shrunk = (data[field.name] for field in fields(ShrunkEmbeddings))
    X = data["x"] if "x" in data else ShrunkEmbeddings(*shrunk)
    if isinstance(function, Program):
        function(backend, {"x": X, "y": y})
    else:
        function(X, y)


def count_draws(draws: Parameters) -> int:
    """One, if no site is given."""
    return len(next(iter(draws.values()), [None]))


def rows_of(data: Data, at: np.ndarray) -> Data:
    return {name: values if name in _SHARED else values[at] for name, values in data.items()}


def is_label(site: Site) -> bool:
    return site["type"] == "sample" and site["name"] == "y"


def is_latent(site: Site) -> bool:
    """Pyro's plates are sample sites too."""
    is_drawn = site["type"] == "sample" and not site["is_observed"]
    return is_drawn and not is_label(site) and kind_of(site["fn"]) != "_Subsample"


def skip(backend: Backend, site: Site, data: Data) -> None:
    """Give a site a value of zero that no outer handler scores."""
    zeros = beside(backend.ops, np.zeros(tuple(site["fn"].shape())), data["unit"])
    site.update(value=zeros, is_observed=True, stop=True)


def typical_value(backend: Backend, prior: Any, data: Data, offset: float = 0.0) -> Array:
    """The middle of a prior, moved by an `offset` in unconstrained space, or else zero there."""
    xp, inner, transform = backend.ops.xp, unwrapped(prior), backend.biject_to(prior.support)
    shape = tuple(prior.shape())
    free, zeros = (
        beside(backend.ops, np.zeros(each), data["unit"])
        for each in (transform.inverse_shape(shape), shape)
    )
    with suppress(NotImplementedError):
        if kind_of(inner) in LOCATION_SCALE:
            middle = inner.loc
        else:
            middle = inner.icdf(zeros + 0.5) if kind_of(inner) in _LONG_TAILED else inner.mean
        found = transform.inv(middle + zeros)
        free = xp.where(xp.isfinite(found), found, free)
    return transform(free + offset)


def _weigh(site: Site, weight: Array, label_dims: int) -> None:
    """Multiply each row's log density by its weight, however the rows are declared."""
    # The rows of `to_event` would be summed first.
    while len(site["fn"].event_shape) > label_dims:
        site["fn"] = site["fn"].base_dist
    weight = weight[:, None] if len(site["fn"].event_shape) < label_dims else weight
    site["scale"] = weight if site["scale"] is None else weight * site["scale"]
