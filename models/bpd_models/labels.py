"""The training labels' units and range, judged so that one typo changes neither."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.backend import Array

# A label is isolated when the gap that parts it from the rest is wider than all of the rest.
_GAP = 1.0
# At most this share of the labels (and always at least one) can be isolated at either end.
_SHARE = 0.005


@dataclass(frozen=True)
class LabelSummary:
    """Scalars for labels [n], and vectors [D] for labels [n, D].

    `low` and `high` are the training range without the `isolated` extreme labels. `shift` and
    `scale` are the mean and standard deviation of the labels, clipped to that range.

    >>> labels = LabelSummary.fit(np.array([*range(1, 21), 900.0]))
    >>> float(labels.high), labels.isolated.tolist()
    (20.0, [900.0])
    """

    shift: Array
    scale: Array
    low: Array
    high: Array
    isolated: Array
    count: int
    names: tuple[str, ...] = ()

    @classmethod
    def fit(cls, y: Array, names: tuple[str, ...] = ()) -> Self:
        low, high = np.apply_along_axis(_connected_range, 0, y)
        clipped = np.clip(y, low, high)
        shift = clipped.mean(axis=0)
        # Constant labels have no spread, and rounding must not pass for one.
        scale = np.where(high > low, clipped.std(axis=0), np.where(low, 1e-6 * np.abs(low), 1e-6))
        isolated = y[(clipped != y).reshape(len(y), -1).any(axis=1)]
        return cls(shift, scale[()], low, high, isolated, len(y), names)

    def standardise(self, y: Array) -> Array:
        return (y - self.shift) / self.scale

    def column(self, d: int) -> "LabelSummary":
        """The summary of the d-th label alone, which for scalar labels is this one."""
        if np.ndim(self.shift) == 0:
            return self
        values = (self.shift[d], self.scale[d], self.low[d], self.high[d], self.isolated[:, d])
        return LabelSummary(*values, self.count, self.names[d : d + 1])

    def clip(self, y: Array) -> Array:
        """Labels with the isolated ones moved to the end of the range."""
        return np.clip(y, self.low, self.high)

    def describe(self) -> dict[str, str]:
        lines = {"label": ", ".join(self.names)} if self.names else {}
        lines["label range"] = f"{show(self.low)} to {show(self.high)}"
        if len(self.isolated):
            lines["isolated labels"] = (
                f"{show(self.isolated)}: left out of the range; check that they are not typos"
            )
        return lines


def _connected_range(y: Array) -> Array:
    ordered = np.sort(y)
    reach = max(1, int(_SHARE * len(y)))
    core = ordered[reach : len(y) - reach]
    if len(core) < 5 or core[0] == core[-1]:
        return ordered[[0, -1]]
    high = _last_connected(ordered[len(y) - reach - 1 :], core[0])
    low = -_last_connected(-ordered[reach::-1], -core[-1])
    return np.array([low, high])


def _last_connected(tail: Array, other_end: float) -> float:
    breaks = np.flatnonzero(np.diff(tail) > _GAP * (tail[:-1] - other_end))
    return tail[breaks[0] if len(breaks) else -1]


def show(values: Array) -> str:
    """A number or a short list of them, to six digits."""
    return np.array2string(
        np.asarray(values), threshold=8, separator=", ", formatter={"all": "{:.6g}".format}
    )
