"""The exact inner product of mean embeddings, with no landmark approximation."""

from dataclasses import dataclass, replace

import numpy as np

from bpd_models.embedding.blocks import bag_sums
from bpd_models.embedding.landmarks import Landmarks

_POINTS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class DoubleSum:
    """The features φ_i(x) = μ̂_i(x), one for each stored bag, so that a bag's mean of them is

        ⟨μ̂, μ̂_i⟩ = Σ_j Σ_j' w_j w_ij' k(x_j, x_ij').

    `samples.points` holds every stored sample, bag i in rows `offsets[i]:offsets[i + 1]`, and
    `shares` their weights, which sum to one within a bag.
    """

    samples: Landmarks
    offsets: np.ndarray
    shares: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str = "auto"
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, [bags, stored bags]."""

        def inner_sums(stored: slice) -> np.ndarray:
            part = replace(self.samples, points=self.samples.points[stored])
            return part.sums(x, offsets, weights, device).T

        return bag_sums(inner_sums, self.offsets, self.shares, _POINTS_AT_ONCE).T
