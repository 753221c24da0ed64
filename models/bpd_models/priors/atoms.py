"""Labels that have a probability of their own, and the arithmetic of a prior that has some.

A scalar prior is a few listed atoms plus a continuous part. If the labels lie on a lattice, as
whole numbers do, the continuous part is rounded to it, so that a range of millions of whole numbers
needs no list.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.priors.interface import PlainPickle, Seed, as_levels, require_scalar, set_fields

EMPTY = -1e30
"""The log of no mass. −inf would give NaN gradients."""

# A change of units moves a label by a few rounding errors.
_ULPS = 16
_EPS = float(np.finfo(float).eps)
# The probability of a label that a fitted prior did not foresee. It keeps every score finite, and
# is left out of moments, quantiles and samples.
_LOG_UNFORESEEN = math.log(1e-7)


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

    def count_up_to(self, y: Array) -> Array:
        """How many listed atoms are at or below each label."""
        return np.searchsorted(self.points - self._tolerance(self.points), y, side="right")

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


class MixedPrior(PlainPickle, ABC):
    """A continuous density, given by a subclass and normalised on its own, beside `atoms`.

    A fitted prior also records the range of its labels (`extent`), their effective number
    (`count`), and the `limits` that they pile up against, which are infinite on an open side.
    """

    atoms: Atoms | None
    bounds: np.ndarray | None
    extent: np.ndarray | None
    count: Array | None
    limits: np.ndarray | None

    @property
    @abstractmethod
    def dim(self) -> int: ...

    @abstractmethod
    def _log_density(self, y: Array, ops: Ops) -> Array:
        """The continuous part's log density."""

    @abstractmethod
    def _log_step_mass(self, y: Array, ops: Ops) -> Array:
        """The continuous part's log mass within half a step of the lattice points `y`."""

    @abstractmethod
    def _log_overlap(self, ops: Ops, loc: Array, scale: Array, family: Family) -> Array:
        """The log integral of evidence × the continuous part."""

    @abstractmethod
    def _log_step_overlap(
        self, y: Array, ops: Ops, loc: Array, scale: Array, family: Family
    ) -> Array:
        """`_log_overlap` within half a step of the lattice points `y`."""

    @abstractmethod
    def _cdf(self, y: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _quantile(self, levels: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _moments(self) -> tuple[Array, Array]:
        """The mean and variance of the continuous part, rounded if there is a lattice."""

    @abstractmethod
    def truncated(self, bounds: np.ndarray) -> Self:
        """The prior of the scalar labels that lie within `bounds` [2]."""

    @property
    def mean(self) -> Array:
        mean, atoms = self._moments()[0], self.atoms
        return mean if atoms is None else atoms.rest * mean + atoms.masses @ atoms.points

    @property
    def std(self) -> Array:
        (own, variance), atoms = self._moments(), self.atoms
        if atoms is not None:
            variance = atoms.rest * (variance + (own - self.mean) ** 2)
            variance += atoms.masses @ (atoms.points - self.mean) ** 2
        return np.sqrt(variance)

    def is_atom(self, y: ArrayLike) -> np.ndarray:
        """Whether `log_prob(y)` is the log of a probability, and not of a density."""
        y = np.asarray(y, dtype=float)
        return np.zeros(y.shape, dtype=bool) if self.atoms is None else self.atoms.contains(y)

    def log_prob(self, y: Array, ops: Ops = NUMPY) -> Array:
        y = np.asarray(y, dtype=float) if ops is NUMPY else y
        log_prob = self._log_foreseen(y, ops)
        return self._or_unforeseen(log_prob, log_prob, y, ops)

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array, family: Family = GAUSSIAN) -> Any:
        xp, atoms = ops.xp, self.atoms
        if atoms is None:
            return self._log_overlap(ops, loc, scale, family)
        listed = []
        if atoms.values.shape[0]:
            listed = [ops.logsumexp(log_atom_overlaps(ops, atoms, loc, scale, family), -1)]
        if ops is NUMPY and not atoms.rest:
            return listed[0]
        rest = _log(xp, atoms.rest) + self._log_overlap(ops, loc, scale, family)
        return _log_sum(ops, rest, listed[0]) if listed else rest

    def log_shifted(
        self,
        y: Array,
        ops: Ops,
        loc: Array,
        scale: Array,
        log_normaliser: Array,
        family: Family = GAUSSIAN,
    ) -> Array:
        """log evidence(y) · prior(y) − `log_normaliser`, for scalar labels."""
        evidence = family.log_pdf(ops, (y - loc) / scale) - ops.xp.log(scale)
        log_prior = self._log_foreseen(y, ops)
        if (
            self.atoms is None
            or self.atoms.lattice is None
            or (ops is NUMPY and not self.atoms.rest)
        ):
            joint = evidence + log_prior
        else:
            rounded = self._log_step_overlap(y, ops, loc, scale, family)
            joint = self._combined(y, ops, rounded, evidence)
        return self._or_unforeseen(joint - log_normaliser, log_prior, y, ops)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        require_scalar(self.dim, "cdf")
        y, atoms = np.asarray(y, dtype=float), self.atoms
        if atoms is None:
            return self._cdf(y)
        listed = np.r_[0.0, np.cumsum(atoms.masses)][atoms.count_up_to(y)]
        rest = atoms.rest * self._cdf(atoms.edge_above(y)) if atoms.rest else 0.0
        return np.minimum(listed + rest, 1.0)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        require_scalar(self.dim, "quantile")
        levels, atoms = as_levels(q), self.atoms
        if atoms is None:
            return self._quantile(levels)
        listed = np.r_[0.0, np.cumsum(atoms.masses)]
        if not atoms.rest:
            return atoms.points[np.searchsorted(listed[1:-1], levels - 4 * _EPS)]
        tops = listed[1:] + atoms.rest * self._cdf(atoms.points)
        passed = np.searchsorted(tops, levels - 4 * _EPS)
        found = atoms.rounded(self._quantile(np.clip((levels - listed[passed]) / atoms.rest, 0, 1)))
        # A level inside the next atom's jump has overshot that atom, unless a gap follows it.
        on_atom = levels >= np.r_[tops - atoms.masses, np.inf][passed]
        return np.where(on_atom, np.r_[atoms.points, np.nan][passed], found)[()]

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        return self.quantile(np.random.default_rng(random_state).random(n))

    def _rescaled_fields(self, shift: Array, scale: Array) -> dict[str, Any]:
        """The fields of this class in standardised units."""
        ranges = {name: getattr(self, name) for name in ("bounds", "extent", "limits")}
        moved = {name: None if v is None else (v - shift) / scale for name, v in ranges.items()}
        return moved | {"atoms": self.atoms and self.atoms.standardised(shift, scale)}

    def _narrowed(self, bounds: np.ndarray) -> np.ndarray:
        """The part of `bounds` that lies within the prior's own."""
        ends = bounds if self.bounds is None else np.clip(bounds, *self.bounds)
        if not ends[0] < ends[1]:
            raise ValueError(f"the prior has no mass between {bounds[0]:g} and {bounds[1]:g}")
        return ends

    def _describe_atoms(self) -> str:
        if self.atoms is None:
            return ""
        if not self.atoms.rest:
            return f"{len(self.atoms.values)} atoms"
        listed = f" and {len(self.atoms.values)} atoms" if len(self.atoms.values) else ""
        return (
            f" rounded to steps of {self.atoms.spacing:g}" if self.atoms.spacing else ""
        ) + listed

    def _log_foreseen(self, y: Array, ops: Ops) -> Array:
        if self.atoms is None:
            return self._log_density(y, ops)
        own = self._log_density if self.atoms.lattice is None else self._log_step_mass
        return self._combined(y, ops, own(y, ops), 0.0)

    def _combined(self, y: Array, ops: Ops, continuous: Array, at_atom: Array) -> Array:
        """rest · exp(continuous), and at a listed atom its mass · exp(at_atom), in logs."""
        xp, atoms = ops.xp, self.atoms
        assert atoms is not None
        total = _log(xp, atoms.rest) + xp.clip(continuous, min=EMPTY)
        if atoms.lattice is not None:
            total = xp.where(atoms.on_lattice(y, ops), total, EMPTY)
        if not atoms.values.shape[0]:
            return total
        nearest, is_listed = atoms.find(y, ops)
        listed = _log(xp, atoms.masses)[nearest] + at_atom
        # On a lattice both are masses. Elsewhere a density adds nothing to a mass.
        listed = listed if atoms.lattice is None else _log_sum(ops, listed, total)
        return xp.where(is_listed, listed, total)

    def _or_unforeseen(self, values: Array, log_prior: Array, y: Array, ops: Ops) -> Array:
        """`values` where the prior has mass. A fitted one gives other labels a Cauchy density."""
        xp = ops.xp
        if self.dim > 1:
            return values
        if self.extent is None:
            return xp.where(log_prior > EMPTY / 2, values, -np.inf)
        width = self.extent[1] - self.extent[0]
        z = xp.clip((y - xp.mean(self.extent)) / width, -1e18, 1e18)
        rare = _LOG_UNFORESEEN - xp.log(math.pi * width) - xp.log1p(z**2)
        if self.atoms is not None:
            step = width if self.atoms.lattice is None else self.atoms.spacing
            rare = xp.where(self.atoms.contains(y, ops), rare + xp.log(step), rare)
        if self.bounds is not None:
            rare = xp.where((y >= self.bounds[0]) & (y <= self.bounds[1]), rare, -np.inf)
        return xp.where(log_prior > EMPTY / 2, values, rare)


def log_atom_overlaps(ops: Ops, atoms: Atoms, loc: Array, scale: Array, family: Family) -> Array:
    """log mass · evidence [..., A] at each listed atom."""
    scale = (ops.xp.ones_like(atoms.rest) * scale)[..., None]
    z = (atoms.points - loc[..., None]) / scale
    return family.log_pdf(ops, z) - ops.xp.log(scale) + ops.xp.log(atoms.masses)


def _log_sum(ops: Ops, a: Array, b: Array) -> Array:
    # The second derivative of torch's logaddexp overflows where one term is negligible.
    return ops.logsumexp(ops.xp.stack(ops.xp.broadcast_arrays(a, b)), 0)


def _log(xp: Any, mass: Array) -> Array:
    return xp.where(mass > 0, xp.log(xp.where(mass > 0, mass, 1.0)), EMPTY)
