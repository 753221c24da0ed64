"""Kernels between embeddings, by Nyström's approximation: the cost is linear in the bags."""

from dataclasses import dataclass
from typing import Self

import numpy as np

ANCHORS = 512
"""The most bags that a layer compares every other with."""

_BLOCK = 256


def anchor_rows(n: int) -> np.ndarray:
    """Evenly spaced rows. Among bags sorted by label, they span the labels."""
    return np.linspace(0, n - 1, min(n, ANCHORS)).round().astype(int)


def variances(x: np.ndarray) -> np.ndarray:
    """Of each column of x [n, d], over the anchor rows and a few between each two."""
    return x[:: -(-len(x) // (4 * ANCHORS))].var(axis=0, dtype=float)


def whitening(gram: np.ndarray) -> np.ndarray:
    """W [m, r] with Wᵀ gram W = I, so that k(x, anchors) W are features of the kernel."""
    values, vectors = np.linalg.eigh(gram)
    keep = values > max(1e-7 * values[-1], 1e-12)
    return vectors[:, keep] / np.sqrt(values[keep])


@dataclass(frozen=True, eq=False)
class Layer:
    """The Matérn-3/2 kernel between embeddings [n, d] and `anchors` [m, d].

    Coordinates are multiplied by `stretch` [d], which holds the length scales.
    """

    anchors: np.ndarray
    stretch: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, relevance: np.ndarray, width: float) -> Self:
        """`width` is the length scale, in root-mean-square distances between bags."""
        typical = np.sqrt(2 * variances(embeddings) @ relevance**2)
        stretch = relevance / (width * max(typical, 1e-6))
        return cls(embeddings[anchor_rows(len(embeddings))].astype(float), stretch)

    def __call__(self, embeddings: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The kernel (1 + √3 r) exp(−√3 r) times weights [m, ...], in the weights' precision."""
        centre, stretch = self.anchors.mean(axis=0), np.sqrt(3) * self.stretch
        anchors = (self.anchors - centre) * stretch
        anchors = anchors.astype(weights.dtype)
        across, lengths = -2 * anchors.T, np.sum(anchors**2, axis=1)
        result = np.empty((len(embeddings), *weights.shape[1:]))
        for start in range(0, len(embeddings), _BLOCK):
            x = embeddings[start : start + _BLOCK] - centre
            x = np.multiply(x, stretch, out=x).astype(weights.dtype, copy=False)
            block = x @ across
            block += lengths
            block += np.einsum("nd,nd->n", x, x)[:, None]
            decay = np.exp(-np.sqrt(np.maximum(block, 0.0, out=block), out=block))
            block += 1.0
            block *= decay
            result[start : start + _BLOCK] = block @ weights
        return result
