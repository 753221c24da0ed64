"""The training labels' names, range and units."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.backend import Array
from bpd_models.priors.tally import Tally


@dataclass(frozen=True)
class LabelSummary:
    """Scalars for labels [n], and vectors [D] for labels [n, D].

    `low` and `high` are the least and the greatest label. `shift` and `scale` are the units that
    models work in: the mean and standard deviation, winsorised so that one wild label barely moves
    them. `levels` has, for each label, the words that 0 and 1 stand for, or None.

    >>> labels = LabelSummary.fit(np.array([*range(1, 21), 900.0]))
    >>> float(labels.high), round(float(labels.shift))
    (900.0, 12)
    """

    shift: Array
    scale: Array
    low: Array
    high: Array
    count: int
    names: tuple[str, ...] = ()
    levels: tuple[tuple[str, str] | None, ...] = ()

    @classmethod
    def fit(
        cls,
        y: Array,
        names: tuple[str, ...] = (),
        *,
        weights: Any = None,
        levels: tuple[tuple[str, str] | None, ...] = (),
    ) -> Self:
        """Summarise labels. Those of weight zero count as examples, and for nothing else."""
        columns = [Tally.of(c, weights=weights) for c in np.reshape(y, (len(y), -1)).T]
        rows = [(*tally.units, *tally.values[[0, -1]]) for tally in columns]
        shift, scale, low, high = np.transpose(rows).reshape(4, *np.shape(y)[1:])
        # Constant labels have no spread, and rounding must not pass for one.
        scale = np.where(high > low, scale, np.where(low, 1e-6 * np.abs(low), 1e-6))
        return cls(shift, scale[()], low, high, len(y), names, levels)

    def standardise(self, y: Array) -> Array:
        return (y - self.shift) / self.scale

    def column(self, d: int) -> "LabelSummary":
        """The summary of the d-th label alone, which for scalar labels is this one."""
        if np.ndim(self.shift) == 0:
            return self
        values = self.shift[d], self.scale[d], self.low[d], self.high[d]
        return LabelSummary(*values, self.count, self.names[d : d + 1], self.levels[d : d + 1])

    def describe(self) -> dict[str, str]:
        lines = {"label": ", ".join(self.names)} if self.names else {}
        lines["label range"] = f"{show(self.low)} to {show(self.high)}"
        for d, words in enumerate(self.levels):
            if words is not None:
                which = "" if len(self.levels) == 1 else f" ({self.names[d] if self.names else d})"
                lines[f"yes/no label{which}"] = f"{words[1]!r} is 1 and {words[0]!r} is 0"
        return lines


def show(values: Array) -> str:
    """A number or a short list of them, to six digits."""
    return np.array2string(
        np.asarray(values), threshold=8, separator=", ", formatter={"all": "{:.6g}".format}
    )
