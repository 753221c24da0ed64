"""Labels that have a probability of their own.

A scalar prior is a few listed atoms plus a continuous part. If the labels lie on a lattice, as
whole numbers do, the continuous part is rounded to it, so that a range of millions of whole numbers
needs no list.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.priors.checks import PlainPickle, set_fields

# A change of units moves a label by a few rounding errors.
_ULPS = 16
_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True, eq=False)
class Atoms(PlainPickle):
    """Sorted `values` [A] with probabilities `masses` [A], and the continuous part's, `rest`.

    `lattice` is (origin, step) if the continuous part is rounded. Standardising leaves `values` and
    `lattice` alone and records the `units` (shift, scale), so that `restored` is exact. Everything
    else takes and gives labels in the standardised units.

    >>> atoms = Atoms([0.1], [0.3], rest=0.7).standardised(1 / 3, 7.0)
    >>> atoms.restored(atoms.points).tolist()
    [0.1]
    """

    values: Array
    masses: Array
    rest: Array = 0.0
    lattice: Array | None = None
    units: Array = field(default_factory=lambda: np.array([0.0, 1.0]))

    def __post_init__(self) -> None:
        values, masses = np.asarray(self.values, float), np.asarray(self.masses, float)
        total = masses.sum() + self.rest
        if values.ndim != 1 or masses.shape != values.shape or not np.all(np.diff(values) > 0):
            raise ValueError("atoms need increasing values, and one mass for each")
        if not (0 < total < np.inf and self.rest >= 0 and np.all(masses >= 0)):
            raise ValueError("the masses of atoms must be finite, non-negative and not all zero")
        lattice = None if self.lattice is None else np.asarray(self.lattice, float)
        set_fields(self, values=values[masses > 0], masses=masses[masses > 0] / total)
        set_fields(self, rest=np.array(self.rest / total), lattice=lattice)

    @property
    def points(self) -> Array:
        """The listed atoms [A]."""
        return (self.values - self.units[0]) / self.units[1]

    @property
    def spacing(self) -> Array:
        """The lattice's step, or 0 without one."""
        return 0.0 if self.lattice is None else self.lattice[1] / self.units[1]

    @property
    def is_discrete(self) -> bool:
        """Whether every possible label is an atom."""
        return self.lattice is not None or not self.rest

    def standardised(self, shift: Array, scale: Array) -> "Atoms":
        lattice = None if self.lattice is None else np.array([self.at(0.0), self.spacing])
        return Atoms(self.points, self.masses, self.rest, lattice, np.array([shift, scale], float))

    def unstandardised(self, shift: Array, scale: Array) -> "Atoms":
        """The atoms of shift + scale · y, which are exact if these were the `units`."""
        if self.units.tolist() == [shift, scale]:
            return replace(self, units=np.array([0.0, 1.0]))
        return self.standardised(-shift / scale, 1 / scale)

    def restored(self, z: np.ndarray) -> np.ndarray:
        """Labels in the units before `standardised`, with every atom exactly as it was."""
        y = self.units[0] + self.units[1] * z
        if self.lattice is not None:
            origin, step = self.lattice
            # The rounding makes the third tenth 0.3, and not 0.30000000000000004.
            exact = np.round(origin + step * np.round(self.index(z)), 9 - int(np.log10(step)))
            exact = np.round(y) if origin % 1 == step % 1 == 0 else exact
            y = np.where(self.on_lattice(z), exact + 0.0, y)
        if not len(self.values):
            return y
        nearest, is_listed = self.find(z)
        return np.where(is_listed, self.values[nearest], y)

    def contains(self, y: Array, ops: Ops = NUMPY) -> Array:
        """Whether each label is an atom."""
        listed = self.find(y, ops)[1] if self.values.shape[0] else y > math.inf
        return listed if self.lattice is None else listed | self.on_lattice(y, ops)

    def find(self, y: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        """The nearest listed atom to each label, and whether the label is that atom."""
        points = self.points
        nearest = ops.xp.searchsorted((points[1:] + points[:-1]) / 2, y + 0)
        return nearest, ops.xp.abs(y - points[nearest]) <= self._tolerance(points[nearest], ops)

    def just_above(self, y: Array, ops: Ops = NUMPY) -> Array:
        """A value that is past an atom at `y` in spite of rounding, and short of the next label."""
        return y + self._tolerance(y, ops) if self.lattice is None else self.edge_above(y, ops)

    def just_below(self, y: Array) -> Array:
        """A label so near below that only an atom at `y` lies between the two."""
        return y - (self.spacing / 4 or 4 * self._tolerance(y) + 1e-12)

    def index(self, y: Array) -> Array:
        """The place of each label on the lattice, which is whole at its points."""
        assert self.lattice is not None
        return (self.units[0] - self.lattice[0] + self.units[1] * y) / self.lattice[1]

    def at(self, index: Array) -> Array:
        """The inverse of `index`."""
        assert self.lattice is not None
        return (self.lattice[0] + self.lattice[1] * index - self.units[0]) / self.units[1]

    def on_lattice(self, y: Array, ops: Ops = NUMPY) -> Array:
        y = ops.xp.clip(y, -1e30, 1e30)
        index = self.index(y)
        return ops.xp.abs(index - ops.xp.round(index)) <= self._slack(y, ops)

    def rounded(self, u: Array) -> Array:
        """The label that a value of the continuous part stands for. A tie goes down."""
        return u if self.lattice is None else self.at(np.ceil(self.index(u) - 0.5 - 1e-9))

    def edge_above(self, y: Array, ops: Ops = NUMPY) -> Array:
        """The greatest value of the continuous part that gives a label of at most `y`."""
        if self.lattice is None:
            return y
        return self.at(ops.xp.floor(self.index(y) + self._slack(y, ops)) + 0.5)

    def edge_below(self, y: Array, ops: Ops = NUMPY) -> Array:
        """The least value of the continuous part that gives a label of at least `y`."""
        if self.lattice is None:
            return y
        return self.at(ops.xp.ceil(self.index(y) - self._slack(y, ops)) - 0.5)

    def within(self, low: float, high: float, share: float) -> "Atoms":
        """The atoms from `low` to `high`, where the continuous part has `share` of its mass."""
        tolerance = self._tolerance(self.points)
        inside = (self.points + tolerance >= low) & (self.points - tolerance <= high)
        if not (inside.any() or self.rest * share > 0):
            raise ValueError(f"the prior has no mass between {low:g} and {high:g}")
        return replace(self, masses=self.masses * inside, rest=self.rest * share)

    def _tolerance(self, y: Array, ops: Ops = NUMPY) -> Array:
        xp = ops.xp
        eps = _EPS if ops is NUMPY else xp.finfo(y.dtype).eps
        size = xp.clip(xp.abs(y), max=1e30)
        offset = xp.abs(self.units[0] / self.units[1])
        return _ULPS * (eps * size + _EPS * offset) + 1e-6 * self.spacing

    def _slack(self, y: Array, ops: Ops) -> Array:
        return ops.xp.clip(self._tolerance(y, ops) / self.spacing, max=0.1)
