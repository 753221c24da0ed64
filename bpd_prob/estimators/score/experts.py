"""Regressions of a standardised label on one view of the bags, each with out-of-sample scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.features.forest import Forest
from bpd_models.features.layer import ANCHORS, Layer, anchor_rows, variances, whitening
from bpd_models.ridge import Ridge
from bpd_prob.embedding.embeddings import Embeddings

# A covariate's prior weight, beside an embedding whose coordinates have a total variance of one.
_COVARIATE = 0.5
_LAYER_WIDTH = 2.0


@dataclass(frozen=True, eq=False)
class Design:
    """Embeddings side by side with the covariates, each view rescaled by its entry in `gains`."""

    gains: dict[str, float]

    @classmethod
    def fit(cls, embedded: Embeddings, shares: dict[str, float]) -> Self:
        """Give each named view the total variance `shares[name]`, or none if it is constant."""
        totals = {name: variances(getattr(embedded, name)).sum() for name in shares}
        return cls(
            {k: float(np.sqrt(shares[k] / v)) if v > 1e-12 else 0.0 for k, v in totals.items()}
        )

    def __call__(self, embedded: Embeddings) -> np.ndarray:
        parts = [*(getattr(embedded, name) for name in self.gains), embedded.covariates]
        x = np.hstack(parts, dtype=np.result_type(*parts[:-1]))
        gains = np.array([*self.gains.values(), _COVARIATE], x.dtype)
        x *= np.repeat(gains, [part.shape[1] for part in parts])
        return x


@dataclass(frozen=True, eq=False)
class LinearExpert:
    """Ridge regression on an embedding."""

    design: Design
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(
        cls, embedded: Embeddings, name: str, y: np.ndarray, precision: np.ndarray
    ) -> tuple[Self, np.ndarray, float]:
        """The expert, its leave-one-out scores and its effective number of weights."""
        design = Design.fit(embedded, {name: 1.0})
        weights, intercept, scores, freedom = _ridge(design(embedded), y, precision)
        return cls(design, weights, intercept), scores, freedom

    def __call__(self, embedded: Embeddings) -> np.ndarray:
        return self.intercept + self.design(embedded) @ self.weights


@dataclass(frozen=True, eq=False)
class LayerExpert:
    """Gaussian process regression on an embedding."""

    design: Design
    layer: Layer
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(
        cls,
        embedded: Embeddings,
        name: str,
        y: np.ndarray,
        precision: np.ndarray,
        importances: np.ndarray | None = None,
    ) -> tuple[Self, np.ndarray]:
        """`importances` set a length scale for each coordinate, in its standard deviations."""
        design = Design.fit(embedded, {name: 1.0})
        x = design(embedded)
        relevance = np.ones(x.shape[1])
        if importances is not None:
            relevance = np.sqrt(importances) / (np.sqrt(variances(x)) + 1e-3)
        layer = Layer.fit(x, relevance, _LAYER_WIDTH)
        whiten = whitening(layer(layer.anchors, np.eye(len(layer.anchors))))
        features = layer(x, whiten.astype(np.float32 if len(y) > 4 * ANCHORS else float))
        weights, intercept, scores, _ = _ridge(features, y, precision)
        return cls(design, layer, whiten @ weights, intercept), scores

    def __call__(self, embedded: Embeddings) -> np.ndarray:
        return self.intercept + self.layer(self.design(embedded), self.weights)


@dataclass(frozen=True, eq=False)
class ForestExpert:
    """A forest on the summaries."""

    forest: Forest

    @staticmethod
    def design(embedded: Embeddings) -> np.ndarray:
        return np.hstack([embedded.summaries, embedded.covariates])

    def __call__(self, embedded: Embeddings) -> np.ndarray:
        return self.forest.predict(self.design(embedded))[0]


def compress(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """x [n, d] along orthonormal directions [d, r] that span the anchor bags, and those."""
    if x.shape[1] <= min(ANCHORS, len(x)):
        return x.astype(float, copy=False), np.eye(x.shape[1])
    anchors = x[anchor_rows(len(x))] - x.mean(axis=0, dtype=float)
    directions = anchors.T @ whitening(anchors @ anchors.T)
    directions = directions if directions.size else np.eye(x.shape[1], 1)
    return (x @ directions.astype(x.dtype)).astype(float, copy=False), directions


def _ridge(
    x: np.ndarray, y: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray, float]:
    features, directions = compress(x)
    ridge = Ridge.fit(features, y, precision)
    intercept = float(ridge.intercept - ridge.basis.centre @ ridge.weights)
    freedom = float(ridge.spectrum @ ridge.basis.values / ridge.noise**2)
    scores = ridge.leave_one_out(features, y, precision)
    return directions @ ridge.weights, intercept, scores, freedom
