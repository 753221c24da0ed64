"""Mean embeddings of bags, in one pass over their samples."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from bpd_prob.data import Bags, Chunk
from bpd_prob.embedding.encoder import Encoder


class FeatureMap(Protocol):
    """Features φ of an encoded sample. It is sent to workers, so it must be picklable."""

    def __len__(self) -> int:
        """The number of features."""

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, [bags, features]."""


def embed(
    bags: Bags, encoder: Encoder, maps: Sequence[FeatureMap], device: str = "auto"
) -> list[np.ndarray]:
    """μ̂_i = Σ_j w_ij φ(x_ij) / Σ_j w_ij under each map, as [bags, features]."""
    means = bags.reduce(partial(_sums, encoder, maps, device)) / bags.total_weights[:, None]
    return np.split(means, np.cumsum([len(features) for features in maps])[:-1], axis=1)


def _sums(encoder: Encoder, maps: Sequence[FeatureMap], device: str, chunk: Chunk) -> np.ndarray:
    x = encoder.transform(chunk.frame)
    return np.hstack([features.sums(x, chunk.offsets, chunk.weights, device) for features in maps])
