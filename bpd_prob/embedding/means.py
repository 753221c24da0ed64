"""Mean embeddings of bags, in one pass over their samples."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from bpd_models.embedding.blocks import blocks
from bpd_prob.data import Bags, Chunk
from bpd_prob.embedding.encoder import Encoder

_PART_ROWS = 2**16


class FeatureMap(Protocol):
    """Features φ of an encoded sample. Threads share it and Dask pickles it."""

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
    means = bags.reduce(partial(_sums, encoder, maps, device))
    means /= bags.total_weights[:, None]
    return np.split(means, np.cumsum([len(features) for features in maps])[:-1], axis=1)


def _sums(encoder: Encoder, maps: Sequence[FeatureMap], device: str, chunk: Chunk) -> np.ndarray:
    """The chunk's parts are shared among as many threads as BLAS may use, and summed in order."""

    def part_sums(part: tuple[slice, slice, np.ndarray]) -> np.ndarray:
        rows, _, starts = part
        x = encoder.transform(chunk.frame.iloc[rows])
        weights = None if chunk.weights is None else chunk.weights[rows]
        offsets = np.append(starts, len(x))
        sums = [features.sums(x, offsets, weights, device) for features in maps]
        return np.hstack(sums) if len(sums) > 1 else sums[0]

    parts = list(blocks(chunk.offsets, _PART_ROWS))
    if len(parts) == 1:
        return part_sums(parts[0])
    threads = max((library["num_threads"] for library in _blas().info()), default=1)
    total = np.empty((len(chunk.offsets) - 1, sum(map(len, maps))))
    reached = 0
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        for (_, bags, _), sums in zip(parts, pool.map(part_sums, parts), strict=True):
            if bags.start < reached:
                sums[0] += total[bags.start]
            total[bags], reached = sums, bags.stop
    return total


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
