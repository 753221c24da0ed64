"""The aggregate program's normal family in NumPy alone, with the weights integrated out exactly.

Given the log scales θ the model is a linear regression, with prior standard deviations s_j(θ) and
noise variances v_i(θ). Fisher scoring maximises the posterior of θ, and its information gives θ a
normal proposal, which importance sampling corrects. This is the whole fit behind
`BagRegressor.predict_subgroups`, and the initial fit of every family, for which the labels are
first put on the link's scale.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from bpd_models.backend import NUMPY, Data
from bpd_models.programs.aggregate import AggregatePriors, named_scales

_MOST_STEPS, _GAIN, _LONGEST_STEP = 40, 0.01, 1.5
# The scales' proposals: as many as this many operations allow, and wider than the information says.
_FEWEST_PROPOSALS, _MOST_PROPOSALS, _OPERATIONS, _WIDER = 32, 128, 3e8, 1.25


class Conditional(NamedTuple):
    """The normal posterior of the intercept and weights, given scales with the coordinates `raw`.

    `root` is the Cholesky factor of the precision of the coefficients over their prior `std`, and
    `loss` is the scales' negative log posterior.
    """

    raw: np.ndarray
    scales: np.ndarray
    std: np.ndarray
    variances: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    loss: float

    @property
    def centring(self) -> np.ndarray:
        """The share of each weight's conditional precision that comes from the data."""
        return 1 - 1 / np.sum(self.root[1:] ** 2, axis=1)


@dataclass(frozen=True, eq=False)
class NormalRegression:
    """One output's regression. Row i has the variance known_i + Σ_s loadings_is scale_s².

    `y` has had the intercept's prior mean `offset` taken off, and `design` starts with a constant.
    """

    design: np.ndarray
    loadings: np.ndarray
    known: np.ndarray
    y: np.ndarray
    offset: float
    weights: np.ndarray
    priors: AggregatePriors

    @classmethod
    def of(cls, data: Data, outcomes: np.ndarray, k: int) -> Self:
        """From the program's data with one cell in each area, and the mean outcomes [n, K]."""
        priors, n = data["priors"], len(outcomes)
        design = np.column_stack([np.ones(n), data["features"][:, 0], data["area_features"]])
        loadings = variance_loadings(data, priors)
        offset, weights = priors.intercept_mean[k], data.get("weight", np.ones(n))
        known = data["label_variance"][:, k] + 1e-12
        return cls(design, loadings, known, outcomes[:, k] - offset, offset, weights, priors)

    def given(self, raw: np.ndarray) -> Conditional:
        priors = self.priors
        scales = np.exp(priors.log_scales(NUMPY, raw))
        std = np.r_[priors.intercept_std, priors.multipliers * scales[priors.weight_scales]]
        variances = self.known + self.loadings @ scales**2
        precision = self.weights / variances
        scaled = self.design * np.sqrt(precision)[:, None] * std
        gram = scaled.T @ scaled
        # The second term matters only for labels that the features give exactly.
        gram[np.diag_indices_from(gram)] += 1 + 1e-13 * np.diag(gram)
        root = np.linalg.cholesky(gram)
        whitened = linalg.cho_solve((root, True), scaled.T @ (np.sqrt(precision) * self.y))
        squares = precision @ (self.y - self.design @ (std * whitened)) ** 2 + whitened @ whitened
        loss = (squares + self.weights @ np.log(variances) + raw @ raw) / 2
        loss += np.log(np.diag(root)).sum()
        return Conditional(raw, scales, std, variances, std * whitened, root, float(loss))

    def optimum(self) -> tuple[Conditional, np.ndarray]:
        """The fit at the most probable scales, and the information about their coordinates."""
        fit = self.given(np.zeros(len(self.priors.spreads) + 1))
        for _ in range(_MOST_STEPS):
            gradient, information = self._score(fit)
            step = -np.linalg.solve(information, gradient)
            if -gradient @ step / 2 < _GAIN:
                break
            step *= min(1.0, _LONGEST_STEP / np.abs(self._jacobian(fit) @ step).max())
            trials = (self.given(fit.raw + step / 3**cuts) for cuts in range(4))
            if (better := next((each for each in trials if each.loss < fit.loss), None)) is None:
                break
            fit = better
        return fit, information

    def draws(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The program's parameters [n, ...] for this output. `n` must be even."""
        best, information = self.optimum()
        affordable = _OPERATIONS / (self.design.size * self.design.shape[1])
        count = int(np.clip(affordable, _FEWEST_PROPOSALS, _MOST_PROPOSALS))
        noise = _antithetic(rng, count, len(information))
        steps = _WIDER * linalg.solve_triangular(np.linalg.cholesky(information).T, noise.T).T
        fits = [self.given(best.raw + step) for step in steps]
        ratios = special.softmax(np.sum(noise**2, axis=1) / 2 - [fit.loss for fit in fits])
        # Truncated importance weights, so that no one proposal takes every draw.
        chances = np.minimum(ratios, len(fits) ** -0.5)
        coefficients, scales = [], []
        for fit, pairs in zip(fits, rng.multinomial(n // 2, chances / chances.sum()), strict=True):
            if not pairs:
                continue
            noise = _antithetic(rng, 2 * pairs, len(fit.mean))
            coefficients.append(fit.mean + fit.std * linalg.solve_triangular(fit.root.T, noise.T).T)
            scales.append(np.tile(fit.scales, (2 * pairs, 1)))
        order = rng.permutation(n)
        drawn = np.concatenate(coefficients)[order]
        named = named_scales(np.concatenate(scales)[order], self.priors)
        return {"intercept": self.offset + drawn[:, 0], "weights": drawn[:, 1:], **named}

    def _score(self, fit: Conditional) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of the loss in the scales' coordinates, and its Fisher information."""
        inverse = linalg.solve_triangular(fit.root, np.eye(len(fit.root)), lower=True)
        uncertain = np.sum((self.design @ (inverse * fit.std).T) ** 2, axis=1) / fit.variances
        surprise = (self.y - self.design @ fit.mean) ** 2 / fit.variances + uncertain
        shares = self.loadings * fit.scales**2 / fit.variances[:, None]
        learned = (np.eye(len(inverse)) - inverse.T @ inverse)[1:, 1:]
        members = np.eye(len(fit.scales))[self.priors.weight_scales]
        gradient = (self.weights * (1 - surprise)) @ shares
        gradient += (np.diag(learned) - (fit.mean / fit.std)[1:] ** 2) @ members
        free = self.weights * np.maximum(1 - self.weights * uncertain, 0.0)
        information = 2 * (shares.T @ (free[:, None] * shares) + members.T @ learned**2 @ members)
        slopes = self._jacobian(fit)
        return fit.raw + gradient @ slopes, np.eye(len(fit.raw)) + slopes.T @ information @ slopes

    def _jacobian(self, fit: Conditional) -> np.ndarray:
        """Of the log scales in their coordinates, [S, S + 1]."""
        priors = self.priors
        parts, in_sum = priors.shares * np.exp(2 * priors.spreads * fit.raw[:-1]), priors.shares > 0
        own = (np.eye(len(parts)) - np.outer(in_sum, parts / parts.sum())) * priors.spreads
        return np.column_stack([own, in_sum * priors.total_spread])


def variance_loadings(data: Data, priors: AggregatePriors) -> np.ndarray:
    """What each squared scale adds to the variance of each area's mean outcome, [n, S]."""
    loadings = data["effects"][:, 0] ** 2 @ np.eye(len(priors.spreads))[priors.effect_scales]
    loadings[:, -1] = priors.has_noise / data["sizes"]
    return loadings


def _antithetic(rng: np.random.Generator, n: int, size: int) -> np.ndarray:
    half = rng.standard_normal((n // 2, size))
    return np.concatenate([half, -half])
