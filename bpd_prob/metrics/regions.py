"""Equal bins of the label range, or of the distance from the mean for vector labels."""

from dataclasses import dataclass

import numpy as np

from bpd_models.labels import LabelSummary


def distance_from_mean(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Euclidean distance [n] of each label in `y` from the mean of the `reference` labels.

    Isolated extreme labels do not move that mean.
    """
    return np.linalg.norm((y - LabelSummary.fit(reference).shift).reshape(len(y), -1), axis=1)


def position(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The number [n] by which a label is binned."""
    return y.reshape(-1) if y.size == len(y) else distance_from_mean(y, reference)


@dataclass(frozen=True)
class Regions:
    """Bins with the given edges. As in `np.histogram`, the last one includes its upper edge."""

    edges: np.ndarray

    @classmethod
    def fit(cls, positions: np.ndarray, bins: int, bounds: tuple[float, float] | None) -> "Regions":
        """Equal bins over `bounds`, by default the range without isolated extreme values."""
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        if bounds is None:
            summary = LabelSummary.fit(positions)
            bounds = float(summary.low), float(summary.high)
        elif not -np.inf < bounds[0] < bounds[1] < np.inf:
            raise ValueError(f"bounds must be finite (low, high) with low < high, not {bounds}")
        return cls(np.linspace(*bounds, bins + 1))

    def index(self, positions: np.ndarray) -> np.ndarray:
        """The bin of each position: −1 below the range, and the number of bins above it."""
        inside = np.searchsorted(self.edges[:-1], positions, side="right") - 1
        return np.where(positions > self.edges[-1], len(self.edges) - 1, inside)

    def occupancy(self, positions: np.ndarray, among: np.ndarray) -> np.ndarray:
        """How many of `among` share the bin of each position; 0 outside the range."""
        counts = np.pad(np.histogram(among, self.edges)[0], 1)
        return counts[self.index(positions) + 1]
