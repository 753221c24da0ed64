"""Two shortcuts in the shifted likelihood's normaliser, which keep a fit linear in the rows."""

from dataclasses import dataclass

import numpy as np

from bpd_models.backend import Array
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.priors import LabelPrior

# The table reaches 1,000 standard deviations of the labels either way.
_REACH = float(np.arcsinh(1e3))
_WIDEST_STEP = 0.15
_STEPS_PER_NOISE = 4


def knots_for(noise: float) -> np.ndarray:
    """Even steps in asinh(loc), fine enough for standardised labels with this much noise."""
    step = min(noise / _STEPS_PER_NOISE, _WIDEST_STEP)
    # A power of two, so that similar fits share a compiled program.
    return np.linspace(-_REACH, _REACH, 2 ** int(np.ceil(np.log2(2 * _REACH / step))))


def knots_suffice(knots: np.ndarray, noise: float) -> bool:
    """Whether a table is still accurate at the noise that the fit arrived at."""
    return bool(knots[1] - knots[0] <= 2 * noise / _STEPS_PER_NOISE)


@dataclass(frozen=True)
class ShiftedForFitting(Shifted):
    """`Shifted` for rows [n] or [n, D] that share one noise, with the prior's own normaliser.

    For point masses that is BMC's sum. If they are only some of the labels, each row's own label
    joins them with weight `own_share`: otherwise the ratio would have no upper bound.

    With `knots`, the normaliser of scalar labels is computed at sinh(knots) and read off a cubic
    spline, at a cost per row that does not depend on the prior.
    """

    own_share: Array | None = None
    knots: Array | None = None

    def log_prob(self, y: Array) -> Array:
        ops, xp, prior = self.ops, self.ops.xp, self.prior
        assert prior is not None
        evidence = self.log_evidence(y)
        if self.knots is None:
            log_normaliser = prior.log_normaliser(ops, self.loc, self.scale)
        else:
            log_normaliser = self._interpolated(prior, self.knots)
        if self.own_share is not None:
            others = xp.log1p(-self.own_share) + log_normaliser
            log_normaliser = xp.logaddexp(others, xp.log(self.own_share) + evidence)
        return evidence + prior.log_prob(y, ops) - log_normaliser

    def _interpolated(self, prior: LabelPrior, knots: Array) -> Array:
        xp = self.ops.xp
        table = prior.log_normaliser(self.ops, xp.sinh(knots), self.scale)
        # These B-spline coefficients reproduce cubics, and the spline has two derivatives.
        coefficients = (8 * table[1:-1] - table[:-2] - table[2:]) / 6
        place = (xp.asinh(self.loc) - knots[2]) / (knots[1] - knots[0])
        place = xp.clip(xp.nan_to_num(place), 0.0, knots.shape[0] - 5.001)
        cell = xp.astype(self.ops.constant(place), xp.int32)
        t = place - cell
        u = 1 - t
        a, b, c, d = (coefficients[cell + i] for i in range(4))
        return (
            a * u**3 + b * (4 - 3 * t**2 * (1 + u)) + c * (4 - 3 * u**2 * (1 + t)) + d * t**3
        ) / 6
