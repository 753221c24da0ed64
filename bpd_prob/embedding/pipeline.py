"""From `Bags` to numbers, for every bag model: encode the samples, and average their features.

An `Encoder` and the landmarks are learned from a subsample. `embed` then makes one pass over all
the samples, and `Covariates` adds what is known about each bag as a whole.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from bpd_models.features.landmarks import Landmarks, median_distance, place_landmarks
from bpd_models.features.sums import blocks, thread_count
from bpd_prob.data import Bags, Chunk, Schema, Standardiser

LOG_SIZE = "log bag size"
_PART_ROWS = 2**16
_ROWS = 20_000
# Wide samples get fewer rows, down to a floor, so that the matrix stays near this many values.
_VALUES, _FEWEST_ROWS = 2**23, 2_000
# The widths tried around the median heuristic, which may be several times off either way.
WIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Numbers centred and scaled, categories one-hot, and an indicator for columns with blanks."""

    schema: Schema
    standardiser: Standardiser

    @classmethod
    def fit(cls, schema: Schema, frame: pd.DataFrame) -> Self:
        return cls(schema, Standardiser.fit(schema.encode(frame)))

    @property
    def names(self) -> list[str]:
        return list(self.standardiser.names(self.schema))

    @property
    def sources(self) -> np.ndarray:
        """The position in `schema.columns` that each encoded feature comes from."""
        return self.standardiser.sources(self.schema)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Finite float64 [rows, len(names)]."""
        return self.standardiser.transform(self.schema.encode(frame))


@dataclass(frozen=True, eq=False)
class EncodedSample:
    """Encoded rows `x` [m, p] in random order, each with its `bag`'s position and its weight."""

    encoder: Encoder
    x: np.ndarray
    bag: np.ndarray
    weights: np.ndarray

    @classmethod
    def draw(
        cls, bags: Bags, seed: int, rows: int | None = None, encoder: Encoder | None = None
    ) -> Self:
        """Draw up to `rows` samples, and fit an encoder to them unless one is given."""
        schema = bags.schema()
        rows = rows or int(np.clip(_VALUES // max(len(schema.names), 1), _FEWEST_ROWS, _ROWS))
        frame, bag, weights = bags.subsample(rows, seed)
        encoder = encoder or Encoder.fit(schema, frame)
        weights = np.ones(len(bag)) if weights is None else weights
        return cls(encoder, encoder.transform(frame), bag, weights)

    def centres(self, count: Any, seed: int, argument: str = "n_landmarks") -> np.ndarray:
        """At most `count` k-means centres."""
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{argument} must be a positive integer, not {count!r}")
        return place_landmarks(self.x, self.bag, int(count), seed, self.weights)

    def landmarks(self, count: Any, kernel: Any, length_scale: Any, seed: int) -> list[Landmarks]:
        """Candidates at the same points: one for each width, or one if the width is settled.

        A GPyTorch kernel brings its own length scales.
        """
        points = self.centres(count, seed)
        if length_scale is None and isinstance(kernel, str):
            middle = Landmarks.at(points, median_distance(self.x), kernel)
            return [middle.widened(width) for width in WIDTHS]
        return [Landmarks.at(points, self._lengths(length_scale), kernel)]

    def _lengths(self, length_scale: Any) -> np.ndarray:
        """A length for each encoded feature, from one length or one for each column."""
        columns = list(self.encoder.schema.columns)
        if isinstance(length_scale, Mapping):
            if set(length_scale) != set(columns):
                raise ValueError(
                    f"length_scale names the columns {list(length_scale)}, but the features are "
                    f"{columns}: give one length for each"
                )
            length_scale = [length_scale[name] for name in columns]
        lengths = np.asarray(1.0 if length_scale is None else length_scale, dtype=float)
        if lengths.shape not in ((), (len(columns),)):
            raise ValueError(
                f"length_scale has shape {lengths.shape} for {len(columns)} features: give one "
                "number, or one for each feature"
            )
        return np.broadcast_to(lengths, len(columns))[self.encoder.sources]


class SampleMap(Protocol):
    """Features φ of an encoded sample. Threads share it and Dask pickles it."""

    def __len__(self) -> int:
        """The number of features."""

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, [bags, features]."""


def embed(
    bags: Bags, encoder: Encoder, maps: Sequence[SampleMap], device: str = "auto"
) -> list[np.ndarray]:
    """μ̂_i = Σ_j w_ij φ(x_ij) / Σ_j w_ij under each map, as [bags, features]."""
    means = bags.reduce(partial(_sums, encoder, maps, device))
    means /= bags.total_weights[:, None]
    return np.split(means, np.cumsum([len(features) for features in maps])[:-1], axis=1)


def _sums(encoder: Encoder, maps: Sequence[SampleMap], device: str, chunk: Chunk) -> np.ndarray:
    """The chunk's parts are shared among as many threads as BLAS may use, and summed in order."""

    def part_sums(part: tuple[slice, slice, np.ndarray]) -> np.ndarray:
        rows, _, starts = part
        x = encoder.transform(chunk.frame.iloc[rows])
        weights = None if chunk.weights is None else chunk.weights[rows]
        offsets = np.append(starts, len(x))
        sums = [features.sums(x, offsets, weights, device) for features in maps]
        return np.hstack(sums) if len(sums) > 1 else sums[0]

    # Parts of equal size keep every thread busy to the end.
    count = len(chunk.frame)
    parts = list(blocks(chunk.offsets, math.ceil(count / math.ceil(count / _PART_ROWS))))
    if len(parts) == 1:
        return part_sums(parts[0])
    total = np.empty((len(chunk.offsets) - 1, sum(map(len, maps))))
    reached = 0
    with ThreadPoolExecutor(thread_count()) as pool:
        for (_, bags, _), sums in zip(parts, pool.map(part_sums, parts), strict=True):
            if bags.start < reached:
                sums[0] += total[bags.start]
            total[bags], reached = sums, bags.stop
    return total


@dataclass(frozen=True, eq=False)
class Covariates:
    """Standardised bag-level features, the log of the number of samples being the last.

    `log_size` holds that logarithm's training mean and standard deviation. The deviation is
    infinite if all training bags had one size. Sizes beyond the `size_range` of the training bags
    count as its ends, because nothing says that a trend in size goes on.
    """

    encoder: Encoder | None
    log_size: tuple[float, float] | None
    size_range: tuple[float, float]

    @classmethod
    def fit(cls, bags: Bags, use_bag_size: bool) -> Self:
        table, logs = bags.covariates, np.log(bags.sizes)
        encoder = Encoder.fit(Schema.fit(table), table) if table.shape[1] else None
        sizes = float(bags.sizes.min()), float(bags.sizes.max())
        spread = float(logs.std()) if np.ptp(logs) else np.inf
        return cls(encoder, (float(logs.mean()), spread) if use_bag_size else None, sizes)

    @property
    def names(self) -> list[str]:
        return (self.encoder.names if self.encoder else []) + ([LOG_SIZE] if self.log_size else [])

    def transform(self, bags: Bags) -> np.ndarray:
        """[bags, len(names)], which may have no columns."""
        columns = [np.empty((len(bags), 0))]
        if self.encoder:
            if not bags.covariates.shape[1]:
                raise ValueError(
                    f"the model was fitted with the covariates {list(self.encoder.schema.columns)}"
                    ", but these bags have none: read them with the same covariates="
                )
            columns.append(self.encoder.transform(bags.covariates))
        if self.log_size:
            mean, spread = self.log_size
            columns.append((np.log(np.clip(bags.sizes, *self.size_range))[:, None] - mean) / spread)
        return np.hstack(columns)
