"""The densities and normalisers of a prior that is a continuous part beside atoms."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.priors.atoms import Atoms
from bpd_models.priors.interface import LabelPrior

EMPTY = -1e30
"""The log of no mass. −inf would give NaN gradients."""

# The probability of a label that a fitted prior did not foresee. It keeps every score finite, and
# is left out of moments, quantiles and samples.
_LOG_UNFORESEEN = math.log(1e-7)


class MixedPrior(LabelPrior):
    """A continuous part, given by a subclass and normalised on its own, beside `atoms`."""

    @abstractmethod
    def log_unrounded(self, y: Array, ops: Ops) -> Array:
        """The continuous part's log density, before any rounding to a lattice."""

    @abstractmethod
    def _log_continuous(self, y: Array, ops: Ops) -> Array:
        """The continuous part's log density or, on a lattice, its log mass within half a step."""

    @abstractmethod
    def _log_overlap(
        self, ops: Ops, loc: Array, scale: Array, family: Family, around: Array | None = None
    ) -> Array:
        """log ∫ evidence × the continuous part, perhaps over only the steps `around` labels."""

    @abstractmethod
    def truncated(self, bounds: np.ndarray) -> Self:
        """The prior of the scalar labels that lie within `bounds` [2]."""

    def _log_prob(self, y: Array, ops: Ops) -> Array:
        log_prob = self._log_foreseen(y, ops)
        return self._or_unforeseen(log_prob, log_prob, y, ops)

    def log_normaliser(
        self, ops: Ops, loc: Array, scale: Array, family: Family = GAUSSIAN
    ) -> Array:
        xp, atoms = ops.xp, self.atoms
        if atoms is None:
            return self._log_overlap(ops, loc, scale, family)
        listed = []
        if atoms.values.shape[0]:
            listed = [ops.logsumexp(_log_atom_overlaps(ops, atoms, loc, scale, family), -1)]
        if ops is NUMPY and not atoms.rest:
            return listed[0]
        rest = _log(xp, atoms.rest) + self._log_overlap(ops, loc, scale, family)
        return _log_sum(ops, rest, listed[0]) if listed else rest

    def log_shifted(
        self, y: Array, ops: Ops, loc: Array, scale: Array, log_normaliser: Array, family: Family
    ) -> Array:
        """log evidence(y) · prior(y) − `log_normaliser`, for scalar labels."""
        evidence = family.log_pdf(ops, (y - loc) / scale) - ops.xp.log(scale)
        step = partial(self._log_overlap, ops, loc, scale, family, y)
        return self.log_product(y, ops, evidence, step, log_normaliser)

    def log_product(
        self, y: Array, ops: Ops, evidence: Array, step: Callable[[], Array], log_normaliser: Array
    ) -> Array:
        """The same for any log `evidence` at the labels.

        On a lattice, `step()` is log ∫ evidence × the continuous part over the step around each.
        """
        log_prior, atoms = self._log_foreseen(y, ops), self.atoms
        if atoms is None or atoms.lattice is None or (ops is NUMPY and not atoms.rest):
            joint = evidence + log_prior
        else:
            joint = self._combined(y, ops, step(), evidence)
        return self._or_unforeseen(joint - log_normaliser, log_prior, y, ops)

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
        continuous = self._log_continuous(y, ops)
        return continuous if self.atoms is None else self._combined(y, ops, continuous, 0.0)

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


def _log_atom_overlaps(ops: Ops, atoms: Atoms, loc: Array, scale: Array, family: Family) -> Array:
    """log mass · evidence [..., A] at each listed atom."""
    scale = (ops.xp.ones_like(atoms.rest) * scale)[..., None]
    z = (atoms.points - loc[..., None]) / scale
    return family.log_pdf(ops, z) - ops.xp.log(scale) + ops.xp.log(atoms.masses)


def _log_sum(ops: Ops, a: Array, b: Array) -> Array:
    # The second derivative of torch's logaddexp overflows where one term is negligible.
    return ops.logsumexp(ops.xp.stack(ops.xp.broadcast_arrays(a, b)), 0)


def _log(xp: Any, mass: Array) -> Array:
    return xp.where(mass > 0, xp.log(xp.where(mass > 0, mass, 1.0)), EMPTY)
