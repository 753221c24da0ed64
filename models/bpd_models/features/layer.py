"""Kernels between examples, by Nyström's approximation: the cost is linear in the examples."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.anonymity import FEWEST_EXAMPLES, distinct_rows, shared_clusters
from bpd_models.features.sums import serial_product

ANCHORS = 400
"""The most points that a layer compares every example with."""
# The length scale, in root-mean-square distances between examples.
_WIDTH = 2.0

_BLOCK = 256


def anchor_rows(n: int, count: int) -> np.ndarray:
    """Evenly spaced rows. Among examples sorted by label, they span the labels."""
    return np.linspace(0, n - 1, min(n, count)).round().astype(int)


def variances(x: np.ndarray) -> np.ndarray:
    """Of each column of x [n, d], over the anchor rows and a few between each two."""
    return x[:: -(-len(x) // (4 * ANCHORS))].var(axis=0, dtype=float)


def whitening(gram: np.ndarray) -> np.ndarray:
    """W [m, r] with Wᵀ gram W = I, so that k(x, anchors) W are features of the kernel."""
    values, vectors = np.linalg.eigh(gram)
    keep = values > max(1e-7 * values[-1], 1e-12)
    return vectors[:, keep] / np.sqrt(values[keep])


def principal_span(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """x [n, d] along orthonormal directions [d, r] that span some of its rows, and those."""
    if x.shape[1] <= min(ANCHORS, len(x)):
        return x.astype(float, copy=False), np.eye(x.shape[1])
    anchors = x[anchor_rows(len(x), ANCHORS)] - x.mean(axis=0, dtype=float)
    directions = anchors.T @ whitening(anchors @ anchors.T)
    directions = directions if directions.size else np.eye(x.shape[1], 1)
    return (x @ directions.astype(x.dtype)).astype(float, copy=False), directions


@dataclass(frozen=True, eq=False)
class Layer:
    """The Matérn-3/2 kernel between embeddings [n, d] and `anchors` [m, d].

    Coordinates are multiplied by `stretch` [d], which holds the length scales.
    """

    anchors: np.ndarray
    stretch: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, importances: np.ndarray | None, owners: np.ndarray) -> Self:
        """Anchors are the means of the examples nearest to evenly spaced ones: one k-means step.

        `importances` [d] set a length scale for each coordinate, in its standard deviations.
        Equal rows count as one example, and so do rows with equal `owners` [n].
        """
        relevance = np.ones(x.shape[1])
        if importances is not None:
            relevance = np.sqrt(importances) / (np.sqrt(variances(x)) + 1e-3)
        stretch = relevance / (_WIDTH * max(np.sqrt(2 * variances(x) @ relevance**2), 1e-6))
        rows = anchor_rows(len(x), 8 * ANCHORS)
        rows = rows[np.sort(distinct_rows(x[rows] * stretch)[0])]
        points = ((x[rows] - x[rows].mean(axis=0, dtype=float)) * stretch).astype(x.dtype)
        seeds = points[anchor_rows(len(rows), min(ANCHORS, -(-len(rows) // FEWEST_EXAMPLES)))]
        pairs = np.array([np.arange(len(rows)), owners[rows]])
        means = shared_clusters(points, seeds, pairs, np.ones(len(rows)))
        return cls(means @ x[rows].astype(float), stretch)

    def features(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features [n, r] whose products approximate the kernel, and their weights [m, r]."""
        whiten = whitening(self(self.anchors, np.eye(len(self.anchors))))
        return self(x, whiten.astype(np.float32 if len(x) > 5 * ANCHORS else float)), whiten

    def __call__(self, embeddings: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The kernel (1 + √3 r) exp(−√3 r) times weights [m, k].

        Products have the weights' precision. The kernel's values need only single precision.
        """
        centre, stretch = self.anchors.mean(axis=0), np.sqrt(3) * self.stretch
        anchors = (self.anchors - centre) * stretch
        across = np.c_[-2 * anchors, np.ones(len(anchors)), np.sum(anchors**2, axis=1)]
        across = across.T.astype(weights.dtype, order="C")
        result = np.empty((len(embeddings), weights.shape[1]))
        for start in range(0, len(embeddings), _BLOCK):
            x = (embeddings[start : start + _BLOCK] - centre) * stretch
            x = np.column_stack([x, np.vecdot(x, x), np.ones(len(x))]).astype(weights.dtype)
            block = serial_product(x, across).astype(np.float32, copy=False)
            np.sqrt(np.abs(block, out=block), out=block)
            decay = np.negative(block)
            block += 1.0
            block *= np.exp(decay, out=decay)
            result[start : start + _BLOCK] = serial_product(
                block.astype(weights.dtype, copy=False), weights
            )
        return result
