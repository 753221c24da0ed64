"""Kernels between embeddings, by Nyström's approximation: the cost is linear in the bags."""

from dataclasses import dataclass
from typing import Self

import numpy as np

ANCHORS = 512
"""The most bags that a layer compares every other with."""

_BLOCK = 128


def anchor_rows(n: int) -> np.ndarray:
    """Evenly spaced rows. Among bags sorted by label, they span the labels."""
    return np.linspace(0, n - 1, min(n, ANCHORS)).round().astype(int)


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
        typical = np.sqrt(2 * embeddings.var(axis=0) @ relevance**2)
        stretch = relevance / (width * max(typical, 1e-6))
        return cls(embeddings[anchor_rows(len(embeddings))], stretch)

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        centre = self.anchors.mean(axis=0)
        anchors = (self.anchors - centre) * self.stretch
        lengths, kernel = np.sum(anchors**2, axis=1), np.empty((len(embeddings), len(anchors)))
        for start in range(0, len(embeddings), _BLOCK):
            x = (embeddings[start : start + _BLOCK] - centre) * self.stretch
            squares = np.sum(x**2, axis=1)[:, None] + lengths - 2 * (x @ anchors.T)
            distance = np.sqrt(3 * np.maximum(squares, 0.0))
            kernel[start : start + _BLOCK] = (1 + distance) * np.exp(-distance)
        return kernel
