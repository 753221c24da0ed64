"""Coordinates in which the posterior of collinear weights is close to a standard normal."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.backend import Array, Backend

# Up to this many columns, working with all of them is quick however few the rows are.
_NARROW = 512
_SKETCH = 32


def row_blocks(matrix: np.ndarray) -> list[slice]:
    """Runs of rows whose temporaries reuse memory: new pages cost as much as the products."""
    step = max(2**19 // max(matrix.shape[1], 1), matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


@dataclass(frozen=True, eq=False)
class Basis:
    """The eigendecomposition Q diag(e) Qᵀ of the Gram matrix of centred features.

    Weights with prior Normal(0, κ²) are written as

        z ~ Normal(0, sd = sqrt(1 + κ² e)),    weights = Q (z / sqrt(e + 1/κ²)).

    This is the same prior for any Q and e. When rows are weighted by their rough inverse
    predictive variances, the posterior of z has unit variance whatever κ is, so there is neither
    a ridge nor a funnel for a sampler to follow.

    `centre` and `values` (descending) are [d], and `vectors` is [d, d].
    """

    centre: Array
    vectors: Array
    values: Array

    @classmethod
    def fit(cls, features: np.ndarray, precision: np.ndarray | float = 1.0) -> Self:
        """Decompose features [n, d] whose rows have the given precisions, scalar or [n].

        >>> Basis.fit(np.array([[0.0, 5.0], [2.0, 5.0]]), precision=3.0).values.round(6)
        array([6., 0.])
        """
        precision = np.broadcast_to(precision, len(features))
        centre = precision @ features / precision.sum()
        gram = np.zeros((len(centre), len(centre)))
        for rows in row_blocks(features):
            scaled = features[rows] - centre
            scaled *= np.sqrt(precision[rows, None])
            gram += scaled.T @ scaled
        values, vectors = np.linalg.eigh(gram)
        return cls(centre, _with_fixed_signs(vectors[:, ::-1]), np.maximum(values[::-1], 0.0))

    def rotate(self, features: Array) -> Array:
        """Centred features [n, d] in the eigenbasis."""
        return (features - self.centre) @ self.vectors

    def sample_weights(
        self, backend: Backend, name: str, scale: Array, outputs: int | None = None
    ) -> Array:
        """Weights ~ Normal(0, scale²) of shape [d], or [d, outputs], inside a program's prior.

        The latent site is `name + "_raw"` and the weights are recorded as `name`. `scale` is a
        scalar or [outputs]. Apply them to `features - centre`, beside an intercept.
        """
        xp = backend.ops.xp
        values = self.values
        if outputs is not None:
            values = xp.broadcast_to(values[:, None], (values.shape[0], outputs))
        spread = xp.sqrt(1.0 + scale**2 * values)
        site = backend.dist.Normal(xp.zeros_like(spread), spread).to_event(spread.ndim)
        raw = backend.sample(f"{name}_raw", site)
        return backend.deterministic(name, self.vectors @ (raw * scale / spread))

    def initial(
        self, name: str, weights: np.ndarray, scale: np.ndarray | float
    ) -> dict[str, np.ndarray]:
        """The entry of an engine's `init` at which `sample_weights` returns `weights`."""
        values = self.values if weights.ndim == 1 else self.values[:, None]
        return {f"{name}_raw": self.vectors.T @ weights * np.sqrt(values + 1.0 / np.square(scale))}


@dataclass(frozen=True, eq=False)
class RowSpace:
    """Few coordinates for features that have many more columns than there are training rows.

    Labels tell only of the weights along the `components` [d, r], which span the centred training
    rows. The other weights keep their prior, and add to a new row's prediction a normal term whose
    sd is proportional to that row's distance from the span. A few more coordinates with that
    length, which are zero for the training rows, carry it.
    """

    centre: np.ndarray
    components: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> Self | None:
        """From features [n, d], in time n² d. None if they have few enough columns as they are."""
        if features.shape[1] <= max(len(features) + _SKETCH, _NARROW):
            return None
        centre = features.mean(axis=0)
        centred = features - centre
        values, vectors = np.linalg.eigh(centred @ centred.T)
        kept = np.flatnonzero(values > 1e-10 * values[-1])[::-1]
        return cls(centre, _with_fixed_signs(centred.T @ (vectors[:, kept] / values[kept] ** 0.5)))

    @property
    def names(self) -> list[str]:
        inside = [f"component {i}" for i in range(self.components.shape[1])]
        return inside + [f"remainder {i}" for i in range(_SKETCH)]

    def transform(self, features: np.ndarray) -> np.ndarray:
        """[rows, d] -> [rows, len(names)], with each centred row's length kept."""
        rest = features - self.centre
        inside = rest @ self.components
        rest -= inside @ self.components.T
        sketch = np.add.reduceat(rest, np.arange(_SKETCH) * rest.shape[1] // _SKETCH, axis=1)
        lengths = [np.linalg.norm(each, axis=1, keepdims=True) for each in (rest, sketch)]
        return np.hstack([inside, sketch * lengths[0] / np.maximum(lengths[1], 1e-150)])


def _with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    """LAPACK's signs flip with rounding, which would change every seeded draw."""
    return vectors * np.where(np.cos(np.arange(len(vectors))) @ vectors < 0, -1.0, 1.0)
