"""The score model's likelihood: evidence that is linear in its parameters, times a label prior.

    p(y | x)  ∝  exp(Σ_m η_m(x) t_m(y, x)) · prior(y)

The statistics t are constant on each of a row's cells, so this is a conditional logit.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import Array, Ops
from bpd_models.likelihoods.cells import CellEvidence, Cells, Product
from bpd_models.likelihoods.observation import Observation
from bpd_models.priors import Atoms, Binned


@dataclass(frozen=True, eq=False)
class ScoreCells:
    """The K cells of each of n rows, which are parted by `cuts` [n, K − 1], and all that is fixed.

    `statistics` is [n, M, K]. `offset` [n, K] is the part of the log evidence that has no
    parameter, and `log_mass` [n, K] is the training `prior`'s. The natural parameters are
    η = (θ · `covariates`) @ `membership`, with covariates [n, F] and membership [F, M].

    `points` [n, K] stand for the cells. The labels were `seen` exactly, with errors or within
    limits, and any limits hold the `log_shares` [n, K] of the cells' mass.
    """

    prior: Binned
    cuts: Array
    points: Array
    log_mass: Array
    offset: Array
    statistics: Array
    covariates: Array
    membership: Array
    seen: Observation
    log_shares: Array | None

    def every(self, step: int) -> "ScoreCells":
        """Those of some evenly spaced rows."""
        whole = ("prior", "membership", "seen", "log_shares" * (self.log_shares is None))
        some = {name: rows[::step] for name, rows in vars(self).items() if name not in whole}
        return replace(self, seen=self.seen.take(slice(None, None, step)), **some)

    def natural(self, coefficients: Array) -> Array:
        """η [..., n, M] for θ [..., F]."""
        return self.covariates @ (coefficients[..., None] * self.membership)

    def log_evidence(self, ops: Ops, natural: Array) -> Array:
        """[..., n, K], up to a constant for each row."""
        if natural.ndim == 3 and ops.xp is np:
            # With the draws as the rows of one product for each example, BLAS does the work.
            return self.offset + np.swapaxes(np.swapaxes(natural, 0, 1) @ self.statistics, 0, 1)
        return self.offset + ops.xp.einsum("...nm,nmk->...nk", natural, self.statistics)

    def log_observation(self, ops: Ops, y: Array) -> Array:
        """log p(what was seen | cell) [n, K].

        An exact label's is the prior's own within its cell, and minus infinity elsewhere.
        """
        xp = ops.xp
        lower = xp.concat([self.cuts[:, :1] - np.inf, self.cuts], axis=1)
        upper = xp.concat([self.cuts, self.cuts[:, :1] + np.inf], axis=1)
        inside = (y[:, None] > lower) & (y[:, None] <= upper)
        exact = xp.where(inside, self.prior.log_prob(y, ops)[:, None] - self.log_mass, -1e30)
        if self.log_shares is not None:
            exact = xp.where(self.seen.is_censored[:, None], self.log_shares, exact)
        width = xp.where(xp.isfinite(upper - lower), upper - lower, 0.0)
        return self.seen.measured(ops, y, self.points, width, exact)


@dataclass(frozen=True)
class ScoreLikelihood(Product):
    """The labels' distribution under the training prior, for `natural` parameters [..., n, M]."""

    ops: Ops
    natural: Array
    cells: ScoreCells

    row_fields: ClassVar[tuple[str, ...]] = ("natural",)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.natural.shape[-2],)

    @property
    def atoms(self) -> Atoms | None:
        return self.cells.prior.atoms

    @cached_property
    def log_evidence(self) -> Array:
        return self.cells.log_evidence(self.ops, self.natural)

    @cached_property
    def summary(self) -> CellEvidence:
        return self.under(self.cells.prior)

    def under(self, prior: Binned) -> CellEvidence:
        """The distribution of the true label under any prior. NumPy only."""
        return CellEvidence.of(Cells(prior, self.cells.cuts), self.log_evidence)

    def log_prob(self, y: Array) -> Array:
        ops, xp, cells = self.ops, self.ops.xp, self.cells
        joint = self.log_evidence + cells.log_mass
        if not cells.seen.is_exact:
            observed = ops.logsumexp(joint + cells.log_observation(ops, y), -1)
            return observed - ops.logsumexp(joint, -1)
        rows, cell = xp.arange(y.shape[0]), xp.sum(y[:, None] > cells.cuts, axis=1)
        own = self.log_evidence[..., rows, cell]
        return own + cells.prior.log_prob(y, ops) - ops.logsumexp(joint, -1)

    def levels(self, y: np.ndarray) -> np.ndarray:
        levels, seen = super().levels(y), self.cells.seen
        if seen.limits is None:
            return levels
        return np.where(seen.is_censored, [self.summary.cdf(end) for end in seen.limits.T], levels)

    def sample(self, rng: np.random.Generator) -> Array:
        drawn, std = super().sample(rng), self.cells.seen.label_std
        return drawn if std is None else drawn + std * rng.standard_normal(drawn.shape)
