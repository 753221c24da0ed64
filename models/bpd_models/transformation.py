"""A quick regression for censored labels, which says where in its limits each label may lie.

    h(y) = x·w + ε,        ε ~ Normal(0, 1),        w ~ Normal(0, 1/α) in each group of features

h rises, and is linear in y or in log y, in one piece or in several: the evidence chooses. With one
piece this is the Tobit or the log-normal model. Past the last limit the last piece carries on. The
log likelihood is concave in the slopes of h and in w.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors.support import Support
from bpd_models.priors.tally import Tally
from bpd_models.programs.closed_form import even_levels

_MOST_ROWS, _MOST_PIECES, _MOST_STEPS = 4000, 8, 60
# A slope's gamma prior, around the mean slope, is worth this many labels.
_SLOPE_SHAPE = 10.0
# No label is e¹⁵ times the last limit, and squares must stay finite.
_FURTHEST = 15.0


class Completion(NamedTuple):
    """Labels [n] with each censored one `drawn` from within its limits, or at its `centre`."""

    drawn: np.ndarray
    centre: np.ndarray


@dataclass(frozen=True, eq=False)
class Transformation:
    """h has the `slopes` between the `knots`, which are in y or in log y."""

    in_logs: bool
    knots: np.ndarray
    slopes: np.ndarray

    @classmethod
    def straight(cls, values: np.ndarray, in_logs: bool, pieces: int) -> Self:
        """With knots at quantiles of some distinct values, which it takes to about ±1.5."""
        u = np.log(values[values > 0]) if in_logs else values
        knots = np.unique(np.quantile(u, np.linspace(0, 1, pieces + 1), method="nearest"))
        return cls(in_logs, knots, np.full(len(knots) - 1, 3 / np.ptp(knots)))

    def ramps(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[n, pieces] with h = ramps @ slopes + ends, and the `ends` [n], which are 0 or ±inf."""
        with np.errstate(divide="ignore"):
            u = np.log(np.maximum(y, 0.0)) if self.in_logs else y
        ends, inner = np.where(np.isinf(u), u, 0.0), self.knots[1:-1]
        u = np.where(np.isinf(u), self.knots[0], u)[:, None]
        return np.clip(u, np.r_[-np.inf, inner], np.r_[inner, np.inf]) - self.knots[:-1], ends

    def __call__(self, y: np.ndarray) -> np.ndarray:
        ramps, ends = self.ramps(y)
        return ramps @ self.slopes + ends

    def inverse(self, z: np.ndarray) -> np.ndarray:
        starts = np.r_[0.0, np.cumsum(self.slopes * np.diff(self.knots))[:-1]]
        piece = np.searchsorted(starts[1:], z)
        u = self.knots[piece] + (z - starts[piece]) / self.slopes[piece]
        return np.exp(np.minimum(u, self.knots[-1] + _FURTHEST)) if self.in_logs else u


@dataclass(frozen=True, eq=False)
class TransformationModel:
    """The mode of h and of the `weights`, the weights' `covariance`, and the log `evidence`."""

    h: Transformation
    weights: np.ndarray
    covariance: np.ndarray
    evidence: float

    @classmethod
    def fit(
        cls, h: Transformation, x: np.ndarray, group: np.ndarray, limits: np.ndarray, w: np.ndarray
    ) -> Self:
        """By Newton's method from `h`, for labels within `limits` [2, n] that have the weights w.

        The columns of x are in the groups `group` [p], whose α follow MacKay's rule. Group 0 is the
        intercept, whose prior is wide.
        """
        k, parts = len(h.slopes), [h.ramps(each) for each in limits]
        # Slopes are in units of the starting one, so that the labels' units do not matter.
        design = np.array([np.hstack([ramps * h.slopes, -x]) for ramps, _ in parts])
        ends = np.array([each for _, each in parts])
        theta = np.r_[np.ones(k), 1.5 * (group == 0)]
        alpha = np.r_[1e-4, np.bincount(group, x.var(axis=0))[1:] + 1e-6]

        def log_posterior(theta: np.ndarray, mean_slope: float) -> float:
            if (slopes := theta[:k] / mean_slope).min() <= 0:
                return -np.inf
            prior = _SLOPE_SHAPE * np.sum(np.log(slopes) - slopes + 1)
            prior -= alpha[group] @ theta[k:] ** 2 / 2
            return w @ GAUSSIAN.log_mass(NUMPY, *(design @ theta + ends)) + prior

        evidence = -np.inf
        for _ in range(_MOST_STEPS):
            mean = theta[:k].mean()
            gradient, precision = _derivatives(design, design @ theta + ends, w)
            gradient += np.r_[_SLOPE_SHAPE * (1 / theta[:k] - 1 / mean), -alpha[group] * theta[k:]]
            precision += np.diag(np.r_[_SLOPE_SHAPE / theta[:k] ** 2, alpha[group]])
            covariance = np.linalg.inv(precision)
            step, before = covariance @ gradient, log_posterior(theta, mean)
            while (value := log_posterior(theta + step, mean)) < before and gradient @ step > 1e-9:
                step = step / 2
            theta = theta + step
            occam = np.sum(np.log(alpha[group])) - np.linalg.slogdet(precision)[1]
            last, evidence = (
                evidence,
                value + (occam + (k - 1) * np.log(_SLOPE_SHAPE)) / 2 - k * np.log(mean),
            )
            if max(gradient @ step, abs(evidence - last)) < 0.03:
                break
            determined = np.bincount(group, 1 - alpha[group] * np.diag(covariance)[k:])
            squares = np.bincount(group, theta[k:] ** 2)
            alpha[1:] = np.clip((determined + 1e-9) / (squares + 1e-12), 1e-4, 1e8)[1:]
        # Given the slopes, which move every row's score alike.
        given = linalg.inv(precision[k:, k:])
        return cls(
            Transformation(h.in_logs, h.knots, h.slopes * theta[:k]), theta[k:], given, evidence
        )

    def within(self, x: np.ndarray, limits: np.ndarray) -> Completion:
        """Stratified draws of labels within their `limits` [2, n], and h's mean there as labels."""
        from scipy.stats import truncnorm

        loc, sd = x @ self.weights, np.sqrt(1 + np.vecdot(x @ self.covariance, x))
        z, levels = (np.array([self.h(each) for each in limits]) - loc) / sd, np.empty(len(x))
        levels[np.lexsort([loc.round(9), *limits])] = even_levels(len(x))
        low, high = np.exp(GAUSSIAN.log_pdf(NUMPY, z) - GAUSSIAN.log_mass(NUMPY, *z))
        found = np.array([truncnorm.ppf(levels, *z), low - high])
        return Completion(*np.clip(self.h.inverse(loc + sd * found), *limits))


def completed(
    limits: np.ndarray, strict: np.ndarray, features: list[np.ndarray], weights: np.ndarray
) -> Completion:
    """Labels within `limits` [2, n], given some groups of centred features [n, p].

    Where the exact labels and the limits lie on a lattice, the drawn ones do too.
    """
    is_exact, values = limits[0] == limits[1], np.unique(limits[np.isfinite(limits)])
    lattice = Support.of(Tally.of(limits[np.isfinite(limits)])).lattice if is_exact.any() else None
    half = 0.0 if lattice is None else lattice[1] / 2
    seen = limits + np.where(strict, -half, half) * np.array([[-1], [1]])
    # An exact label stands for the stretch that is nearer to it than to any other value.
    gaps = np.maximum(np.diff(values) / 2, 1e-9 * np.ptp(values))
    place = np.searchsorted(values, limits[0, is_exact])
    seen[:, is_exact] = values[place] + [-np.r_[gaps[0], gaps][place], np.r_[gaps, gaps[-1]][place]]

    x = np.hstack([np.ones((len(weights), 1)), *features])
    group = np.repeat(np.arange(len(features) + 1), [1, *(each.shape[1] for each in features)])
    known = np.flatnonzero(np.isfinite(seen).any(axis=0))
    known = known[np.lexsort([x[known] @ np.cos(np.arange(x.shape[1])), *seen[:, known]])]
    at = known[:: -(-len(known) // _MOST_ROWS)]
    pieces = int(np.clip(np.sqrt(len(at)) / 4, 1, _MOST_PIECES))
    is_positive = bool(values[0] >= 0 and seen[1].min() > 0 and np.sum(values > 0) > 1)
    forms = product(sorted({False, is_positive}), sorted({1, pieces}))
    starts = (Transformation.straight(values, *form) for form in forms)
    fits = (TransformationModel.fit(h, x[at], group, seen[:, at], weights[at]) for h in starts)
    found = max(fits, key=lambda fit: fit.evidence).within(x[~is_exact], seen[:, ~is_exact])

    drawn, centre = limits[0].copy(), limits[0].copy()
    drawn[~is_exact], centre[~is_exact] = found
    if lattice is not None:
        steps = np.round((drawn - lattice[0]) / lattice[1])
        drawn = np.where(is_exact, drawn, lattice[0] + lattice[1] * steps)
    return Completion(np.clip(drawn, *limits), np.clip(centre, *limits))


def _derivatives(design: np.ndarray, z: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and minus the Hessian of Σ w log(Φ(z₁) − Φ(z₀)), for z [2, n] = design @ θ."""
    ratios = np.exp(GAUSSIAN.log_pdf(NUMPY, z) - GAUSSIAN.log_mass(NUMPY, *z)) * [[-1], [1]]
    scores = np.einsum("sn,snp->np", ratios, design)
    bends = w * ratios * np.where(np.isinf(z), 0.0, z)
    return w @ scores, scores.T * w @ scores + np.sum(design.mT * bends[:, None] @ design, axis=0)
