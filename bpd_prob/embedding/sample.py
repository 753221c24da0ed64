"""The subsample from which scalings, landmarks and covariances are learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from bpd_models.embedding.landmarks import Landmarks
from bpd_models.embedding.placement import median_distance, place_landmarks
from bpd_prob.data import Bags
from bpd_prob.embedding.encoder import Encoder

_ROWS = 20_000
# Wide samples get fewer rows, down to a floor, so that the matrix stays near this many values.
_VALUES, _FEWEST_ROWS = 2**23, 2_000
# The widths tried around the median heuristic, which may be several times off either way.
WIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


@dataclass(frozen=True, eq=False)
class Sample:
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
        return place_landmarks(self.x, int(count), seed, self.weights)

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
