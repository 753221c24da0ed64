"""The distribution of a user's site "y" under posterior draws, in NumPy.

`SiteLabels` is the site as the library has it. For predictions, a normal site gives its parameters
to the package's own likelihoods, and any other is read as evidence on each row's cells.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Backend, Data, Parameters, beside
from bpd_models.distributions.evidence import Evidence, unwrapped
from bpd_models.distributions.products import normal_vector
from bpd_models.distributions.quadrature import cuts_at, in_front
from bpd_models.likelihoods.cells import CellEvidence, Cells, Product, around_atoms, within_cuts
from bpd_models.priors import LabelPrior
from bpd_models.priors.mixed import EMPTY
from bpd_prob.estimators.own_model.function import ModelFunction, count_draws

# The cuts that follow the evidence, and the draws whose own cuts they are chosen from.
_N_CUTS, _FOLLOWED_DRAWS = 193, 12
# Further cuts follow the prior, and close in on its ends, for evidence that lies beyond it.
_PRIOR_LEVELS = np.linspace(0.01, 0.99, 32)
_FROM_ENDS = np.geomspace(1e-3, 4.0, 32)
_MISSING_MASS = 0.03


@dataclass(frozen=True, eq=False)
class SiteLabels:
    """The program's likelihood, in the labels' own units."""

    model: ModelFunction
    parameters: Parameters
    data: Data

    row_fields: ClassVar[tuple[str, ...]] = ()

    def log_prob(self, y: Array) -> Array:
        given = _inputs(self.data) | {"labels": y}
        found = self.model.ask(_log_prob, self.parameters, given)["log_prob"]
        return found.reshape(*found.shape[:2], -1).sum(axis=-1)

    def sample(self, rng: np.random.Generator) -> Array:
        seed = int(rng.integers(2**31))
        return self.model.ask(_sample, self.parameters, _inputs(self.data), seed)["y"].astype(float)


def normal_parameters(model: ModelFunction, draws: Parameters, data: Data) -> dict[str, np.ndarray]:
    """The "loc" and the "scale" or "covariance" [n, draws, ...] of a normal site or evidence."""
    found = {name: v.swapaxes(0, 1) for name, v in model.ask(_normal, draws, data).items()}
    for values in found.values():
        _require_defined(np.isfinite(values).reshape(len(values), -1).all(axis=1), data)
    return found


@dataclass(frozen=True, eq=False)
class SiteEvidence(Product):
    """The site's evidence for one `column` of the label, times a prior, on (y − shift) / scale.

    With `is_flat`, the prior only says which labels can occur, so the evidence is the answer.
    """

    model: ModelFunction
    draws: Parameters
    data: Data
    column: int
    shift: float
    scale: float
    prior: LabelPrior
    is_flat: bool

    row_fields: ClassVar[tuple[str, ...]] = ()
    # Far fewer than the cells, since every block of rows costs a run of the function for each draw.
    width: ClassVar[int] = 32

    def log_prob(self, y: Array) -> Array:
        labels = self.shift + self.scale * y
        labels = np.round(labels) if self.model.is_discrete else labels
        log_evidence = self._log_evidence(labels[:, None])[..., 0]
        if not self.is_flat:
            cells, on_cells = self._cells, self._on_cells[..., 1:-1]
            log_normaliser = NUMPY.logsumexp(on_cells + cells.log_mass[..., 1:-1], -1)
            return log_evidence + self.prior.log_prob(y) - log_normaliser
        if self.model.is_discrete:
            return np.where(self.prior.is_atom(y), log_evidence, -np.inf)
        return log_evidence + np.log(self.scale)

    @cached_property
    def summary(self) -> CellEvidence:
        _require_defined((self._on_cells > EMPTY).any(axis=-1).all(axis=0), self.data)
        return within_cuts(self._cells, self._on_cells.copy())

    def require_normalised(self) -> None:
        """Refuse a site whose density, read on the cells of a flat prior, does not sum to one."""
        low, high = self.prior.cumulative.edges[[0, -1]]
        stretch = self._cells.mass[..., 1:-1] * (high - low) * self.scale
        total = np.median(np.mean(np.sum(np.exp(self._on_cells[..., 1:-1]) * stretch, -1), 0))
        if not abs(total - 1) < _MISSING_MASS:
            raise ValueError(
                f"the density of the site 'y', a {self.model.kind}, sums to {total:.2g} and not 1, "
                "so it cannot be summarised. It may be censored, or give single values a "
                "probability: for those, use Shifted with a prior that has atoms"
            )

    @cached_property
    def _cells(self) -> Cells:
        low, high = self.prior.quantile([0.0, 1.0])
        parts = [own := self._own_cuts()]
        if not self.is_flat:
            spread = (own[:, [3 * _N_CUTS // 5]] - own[:, [2 * _N_CUTS // 5]]) * _FROM_ENDS
            levels = np.tile(self.prior.quantile(_PRIOR_LEVELS), (len(own), 1))
            parts += [levels, low + spread, high - spread]
        if self.model.is_discrete:
            # A count may be inflated at zero.
            parts.append(np.tile((np.array([-0.5, 0.5]) - self.shift) / self.scale, (len(own), 1)))
        cuts = np.sort(np.clip(np.hstack(parts), low, high))
        return Cells(self.prior, around_atoms(self.prior, cuts))

    def _own_cuts(self) -> np.ndarray:
        """Cuts [n, K] at even steps through those of several draws."""
        some = np.unique(np.linspace(0, count_draws(self.draws) - 1, _FOLLOWED_DRAWS).astype(int))
        each = self._ask(_cuts, {name: values[some] for name, values in self.draws.items()}, {})
        pooled = np.sort(np.concatenate(each, axis=-1), axis=-1)
        kept = np.linspace(0, pooled.shape[1] - 1, _N_CUTS).astype(int)
        return (pooled[:, kept] - self.shift) / self.scale

    @cached_property
    def _on_cells(self) -> np.ndarray:
        """The log evidence [draws, n, K] at the mean of each cell."""
        labels = self.shift + self.scale * self._cells.moments[0]
        if not self.model.is_discrete:
            return self._log_evidence(labels)
        whole = np.hstack([np.floor(labels + 1e-3), np.ceil(labels - 1e-3)])
        return np.logaddexp(*np.split(self._log_evidence(whole), 2, axis=-1)) - np.log(2)

    def _log_evidence(self, labels: np.ndarray) -> np.ndarray:
        """At labels [n, K]."""
        columns = labels.reshape(len(labels), *[1] * len(self.model.label_shape), -1)
        found = self._ask(_log_evidence, self.draws, {"labels": columns})
        return np.where(found > EMPTY, found, EMPTY)

    def _ask(self, question: Any, draws: Parameters, more: Data) -> np.ndarray:
        # Latent sites by row are drawn anew, and alike for every question about these rows.
        seed = int(self.data["position"][0])
        (found,) = self.model.ask(question, draws, {**self.data, **more}, seed).values()
        return found[:, :, self.column] if self.model.label_shape else found


def _require_defined(is_defined: Array, data: Data) -> None:
    if not is_defined.all():
        raise ValueError(
            f"the model gives row {data['position'][~is_defined][0]} (counted from 0) no possible "
            "label: check that its parameters are finite and valid for that input"
        )


def _inputs(data: Data) -> dict[str, Any]:
    return {name: values for name, values in data.items() if name not in ("y", "weight")}


def _site(
    model: ModelFunction, backend: Backend, draw: Parameters, data: Data
) -> tuple[Any, Array]:
    """The site's distribution, and zeros in the shape of the labels."""
    site = model.label_site(backend, data, lambda site: draw.get(site["name"]))
    shape = len(data["position"]), *model.label_shape
    return unwrapped(site["fn"]), beside(backend.ops, np.zeros(shape), data["unit"])


def _evidence(
    model: ModelFunction, backend: Backend, draw: Parameters, data: Data
) -> tuple[Any, Array]:
    distribution, zeros = _site(model, backend, draw, data)
    return (distribution if model.label_prior is None else distribution.evidence), zeros


def _log_prob(model: ModelFunction, backend: Backend, draw: Parameters, data: Data) -> dict:
    distribution, _ = _site(model, backend, draw, data)
    return {"log_prob": distribution.log_prob(model.observed(backend, data["labels"]))}


def _sample(model: ModelFunction, backend: Backend, draw: Parameters, data: Data) -> dict:
    distribution, zeros = _site(model, backend, draw, data)
    batch = tuple(zeros.shape[: zeros.ndim - len(distribution.event_shape)])
    return {"y": backend.sample("y", distribution.expand(batch))}


def _normal(model: ModelFunction, backend: Backend, draw: Parameters, data: Data) -> dict:
    normal, zeros = _evidence(model, backend, draw, data)
    if not normal.event_shape:
        return {"loc": normal.loc + zeros, "scale": normal.scale + zeros}
    loc, covariance = normal_vector(backend.ops, normal, zeros.shape[-1])
    return {"loc": loc + zeros, "covariance": covariance + zeros[..., None]}


def _cuts(model: ModelFunction, backend: Backend, draw: Parameters, data: Data) -> dict:
    """Labels [n, ..., K] that follow one draw's evidence."""
    xp, (distribution, zeros) = backend.ops.xp, _evidence(model, backend, draw, data)
    evidence = Evidence(backend, distribution, 0.0, 1.0)
    labels = evidence.label(cuts_at(evidence, _N_CUTS))
    return {"cuts": xp.moveaxis(in_front(labels, zeros.ndim + 1) + zeros, 0, -1)}


def _log_evidence(model: ModelFunction, backend: Backend, draw: Parameters, data: Data) -> dict:
    xp, (distribution, zeros) = backend.ops.xp, _evidence(model, backend, draw, data)
    labels = xp.moveaxis(data["labels"], -1, 0) + zeros
    found = Evidence(backend, distribution, 0.0, 1.0).log_density(labels)
    return {"log_evidence": xp.moveaxis(found, 0, -1)}
