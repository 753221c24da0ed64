"""The evidence that a score gives about a label, times a label prior.

    p(y | score)  ∝  f((g(y) − loc) / scale) · prior(y)

`loc` rises with the score, g is increasing and f is log-concave. The likelihood ratio is then
monotone, so a higher score means a stochastically higher label under every prior. Where g is
steep the label is known closely, and where it is shallow loosely: g carries the noise's
dependence on the label, and the predictive's skew.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.cells import Cells, NearCells
from bpd_models.likelihoods.families import Huber


@dataclass(frozen=True)
class Warp:
    """Smooth increasing functions through the origin, with a free slope between each two knots.

    `knots` is [K], and `softness` the width over which one slope turns into the next.
    """

    knots: Array
    softness: Array

    def __call__(self, ops: Ops, x: Array, bends: Array) -> Array:
        """The function at x [..., n] whose log slope changes by `bends` [..., K] at the knots.

        The log slopes average zero, so that a scale beside the warp stays identified.
        """
        xp = ops.xp
        log_slopes = xp.cumulative_sum(bends, axis=-1, include_initial=True)
        slopes = xp.exp(log_slopes - xp.mean(log_slopes, axis=-1, keepdims=True))
        hinges = ops.softplus((x[..., None] - self.knots) / self.softness)
        hinges = self.softness * (hinges - ops.softplus(-self.knots / self.softness))
        turns = (slopes[..., 1:] - slopes[..., :-1])[..., None]
        return slopes[..., :1] * x + (hinges @ turns)[..., 0]


@dataclass(frozen=True)
class Evidence:
    """What is fixed in the likelihood: g's knots, the noise f, and the prior on cells."""

    warp: Warp
    family: Huber
    edges: Array
    log_density: Array


@dataclass(frozen=True)
class ScoreLikelihood:
    """`loc` and `scale` are [..., n], and `bends` [..., K] shape g."""

    ops: Ops
    loc: Array
    scale: Array
    bends: Array
    evidence: Evidence

    row_fields: ClassVar[tuple[str, ...]] = ("loc", "scale")

    @property
    def width(self) -> int:
        return self.evidence.edges.shape[0]

    @cached_property
    def _cells(self) -> Cells:
        fixed = self.evidence
        warped = fixed.warp(self.ops, fixed.edges, self.bends)
        cells = NearCells(
            self.ops, self.loc, self.scale, fixed.edges, fixed.log_density, fixed.family, warped
        )
        return cells.exact() if self.ops is NUMPY else cells

    def log_prob(self, y: Array) -> Array:
        return self._cells.log_prob(y)

    def cdf(self, y: Array) -> Array:
        return self._cells.cdf(y)

    def quantile(self, u: Array) -> Array:
        return self._cells.quantile(u)

    def moments(self) -> tuple[Array, Array]:
        return self._cells.moments()

    def sample(self, rng: np.random.Generator) -> Array:
        return self._cells.sample(rng)
