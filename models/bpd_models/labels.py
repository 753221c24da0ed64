"""The training labels' names, range and units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.backend import Array
from bpd_models.priors import Atoms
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


@dataclass(frozen=True, eq=False)
class LabelUnits:
    """Labels of the given `shape`, () or (D,), that are `shift` + `scale` · z.

    `atoms` are those of z, for each dimension.
    """

    shift: Array
    scale: Array
    atoms: tuple[Atoms | None, ...]
    shape: tuple[int, ...]

    @property
    def label_atoms(self) -> tuple[Atoms | None, ...]:
        """The atoms in the label's units."""
        units = (np.broadcast_to(each, len(self.atoms)) for each in (self.shift, self.scale))
        columns = zip(self.atoms, *units, strict=True)
        return tuple(atoms and atoms.unstandardised(*own) for atoms, *own in columns)

    def restore(self, z: Array) -> Array:
        """The labels for z [..., *shape], with exact atoms."""
        y = self.shift + self.scale * z
        exact = self._by_column(Atoms.restored, z, y)
        # Atoms that were standardised in other units than these restore to those.
        return np.where(np.abs(exact - y) <= 1e-9 * self.scale + 1e-14 * np.abs(y), exact, y)

    def log_jacobian(self, z: Array, is_censored: Array = False) -> Array:
        """[n]. A change of units stretches a density, and leaves a mass alone."""
        is_atom = self._by_column(Atoms.contains, z, np.zeros(z.shape, dtype=bool))
        return (
            np.where(is_atom | is_censored, 0.0, np.log(self.scale)).reshape(len(z), -1).sum(axis=1)
        )

    def _by_column(self, method: Callable[[Atoms, Array], Array], z: Array, other: Array) -> Array:
        """A method of each dimension's atoms on its part of `z`, or `other` if it has none."""
        found, columns = (each.reshape(-1, len(self.atoms)) for each in (np.array(other), z))
        for d, atoms in enumerate(self.atoms):
            if atoms is not None:
                found[:, d] = method(atoms, columns[:, d])
        return found.reshape(z.shape)


def show(values: Array) -> str:
    """A number or a short list of them, to six digits."""
    return np.array2string(
        np.asarray(values), threshold=8, separator=", ", formatter={"all": "{:.6g}".format}
    )
