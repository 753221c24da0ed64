"""What was seen of a training label: its value, its value with a normal error, or two limits.

The likelihood is always the predictive's mass over what was seen, Σ_k p(cell k) · p(seen | cell k).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.backend import Array, Ops
from bpd_models.likelihoods.cells import Cells
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors import Binned

_IMPOSSIBLE = -700.0


@dataclass(frozen=True, eq=False)
class Observation:
    """One label of n rows, beside its values: any known errors [n], and any `limits` [n, 2].

    A label lies in (a, b], or has equal limits if it is not censored. With an error, it is the
    measurement that lies there.
    """

    label_std: Array | None = None
    limits: Array | None = None

    @property
    def is_exact(self) -> bool:
        return self.label_std is None and self.limits is None

    @property
    def is_censored(self) -> Array:
        assert self.limits is not None
        return self.limits[:, 0] < self.limits[:, 1]

    def take(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(None if each is None else each[rows] for each in vars(self).values()))

    def log_shares(self, prior: Binned, cuts: np.ndarray) -> np.ndarray | None:
        """The log share [n, K] of each cell's prior mass that is within the limits, if any."""
        if self.limits is None:
            return None
        low, high = self.limits[:, :1], self.limits[:, 1:]
        inside = Cells(prior, np.hstack([low, np.clip(cuts, low, high), high])).log_mass[:, 1:-1]
        return np.clip(
            inside - np.maximum(Cells(prior, cuts).log_mass, _IMPOSSIBLE), _IMPOSSIBLE, 0
        )

    def measured(
        self, ops: Ops, y: Array | None, points: Array, widths: Array, exact: Array
    ) -> Array:
        """log p(seen | cell) [n, K], which for rows without an error is given as `exact`.

        The cells have their `points` and `widths`. Without values y, all the rows are censored.
        """
        if self.label_std is None:
            return exact
        xp, error = ops.xp, self.label_std[:, None]
        scale, found = xp.sqrt(error**2 + widths**2 / 12 + 1e-30), exact
        if y is not None:
            found = GAUSSIAN.log_pdf(ops, (y[:, None] - points) / scale) - xp.log(scale)
        if self.limits is not None:
            low, high = ((self.limits[:, side, None] - points) / scale for side in (0, 1))
            found = xp.where(self.is_censored[:, None], GAUSSIAN.log_mass(ops, low, high), found)
        return xp.where(error > 0, found, exact)

    def log_overlap(self, ops: Ops, loc: Array, scale: Array, prior: Binned) -> Array:
        """log ∫ normal evidence × the prior × P(seen | label), [..., n], for censored rows."""
        assert self.limits is not None
        xp, atoms, limits = ops.xp, prior.atoms, self.limits
        limits = limits if atoms is None else atoms.just_above(limits, ops)
        low, high, loc, scale = limits[:, :1], limits[:, 1:], loc[..., None], scale[..., None]
        edges = xp.minimum(xp.maximum(prior.edges, low), high)
        if self.label_std is not None:
            edges = xp.where(self.label_std[:, None] > 0, prior.edges, edges)
        middles, widths = (prior.edges[1:] + prior.edges[:-1]) / 2, xp.diff(prior.edges)
        terms = GAUSSIAN.log_masses(ops, (edges - loc) / scale) + prior.log_density
        terms = terms + self.measured(ops, None, middles, widths, 0 * edges[:, 1:])
        if atoms is not None:
            points = atoms.points
            inside = xp.where((low < points) & (points <= high), 0.0, _IMPOSSIBLE)
            listed = GAUSSIAN.log_pdf(ops, (points - loc) / scale) - xp.log(scale / atoms.masses)
            listed = listed + self.measured(ops, None, points, 0 * points, inside)
            rest = xp.where(atoms.rest > 0, xp.log(atoms.rest + (atoms.rest == 0)), -1e30)
            terms = xp.concat([rest + terms, listed], axis=-1)
        return ops.logsumexp(terms, -1)
