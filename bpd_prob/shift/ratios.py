"""The posterior of w = new prior / training prior, on cells of the label.

If inputs given the label are distributed as in training, a new input has likelihood

    p(x | w) / p(x | training)  =  Σ_g P(g | x) w_g / Σ_g π_g w_g

where P(g | x) is the predictive under the training prior and π its mean over training inputs.
log w is a Gaussian process. Its size and length scale are averaged over by their evidence,
together with the hypothesis that nothing has shifted.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import optimize, special, stats

from bpd_models.priors import Binned

_SIZES = (0.1, 0.3, 1.0, 3.0)
_LENGTHS = (0.15, 0.4, 1.0)
# The far tails, as a probability and in standard deviations.
_TAIL, _REACH = 0.01, 2.5
_PROPOSALS = 600
_DRAWS = 1000
# Proposals are Student's t, to cover a posterior with longer tails than its curvature says.
_FREEDOM = 10
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class ShiftLikelihood:
    """`predicted` [n, G] is P and `reference` [G] is π. The rows weigh as `worth` rows in all."""

    predicted: np.ndarray
    reference: np.ndarray
    worth: float

    def log_likelihood(self, log_w: np.ndarray) -> np.ndarray:
        """For log ratios [draws, G]."""
        w = special.softmax(log_w, axis=-1).T
        blocks = np.array_split(self.predicted, -(-len(self.predicted) // _BLOCK_ROWS))
        mean = sum(np.log(block @ w).sum(axis=0) for block in blocks) / len(self.predicted)
        return self.worth * (mean - np.log(self.reference @ w))

    def derivatives(self, log_w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient [G] at log ratios [G], and the observed information [G, G]."""
        w = special.softmax(log_w)
        each = self.predicted * w / (self.predicted @ w)[:, None]
        overall = self.reference * w / (self.reference @ w)
        gap = each.mean(axis=0) - overall
        information = each.T @ each / len(each) - np.outer(overall, overall) - np.diag(gap)
        return self.worth * gap, self.worth * information


def sample_ratios(
    mixture: ShiftLikelihood, train: Binned, edges: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Draws [draws, G] of log w for the cells between `edges`, and the probability of a shift.

    A shift and none are equally likely beforehand.
    """
    factors = [size * _factor(train, edges, length) for size, length in product(_SIZES, _LENGTHS)]
    proposals, log_weights = map(
        np.concatenate, zip(*(_propose(mixture, factor, rng) for factor in factors), strict=True)
    )
    log_odds = special.logsumexp(log_weights) - np.log(len(log_weights))
    shifted = float(special.expit(log_odds))
    cumulative = np.cumsum(np.r_[1 - shifted, shifted * special.softmax(log_weights)])
    chosen = np.searchsorted(cumulative, (np.arange(_DRAWS) + 0.5) / _DRAWS)
    return np.vstack([np.zeros(len(edges) - 1), proposals])[chosen], shifted


def _factor(train: Binned, edges: np.ndarray, length: float) -> np.ndarray:
    """F [G, r] with F Fᵀ the covariance of a parabola in the label plus a smooth curve over cells.

    The parabola is what moving or scaling a normal population does to log w. Both level off in
    the training prior's far tails, where inputs look alike and a trend would run on unchecked.
    """
    centres = (edges[1:] + edges[:-1]) / 2
    inner = np.clip(centres, *train.quantile([_TAIL, 1 - _TAIL]))
    position = np.interp(inner, centres, np.linspace(0, 1, len(centres)))
    covariance = np.exp(-0.5 * ((position[:, None] - position) / length) ** 2)
    line = np.clip((centres - train.mean) / train.std, -_REACH, _REACH)
    trend = np.column_stack([line, line**2 / 2])
    values, vectors = np.linalg.eigh(covariance + trend @ trend.T)
    kept = values > 1e-4 * values[-1]
    return vectors[:, kept] * np.sqrt(values[kept]) * np.sign(vectors[0, kept])


def _propose(
    mixture: ShiftLikelihood, factor: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Importance samples of log w = F θ, θ ~ Normal(0, I), whose mean weight is the evidence."""
    rank = factor.shape[1]

    def log_joint(theta: np.ndarray) -> np.ndarray:
        return mixture.log_likelihood(theta @ factor.T) - 0.5 * np.sum(theta**2, axis=-1)

    def curvature(theta: np.ndarray) -> np.ndarray:
        return np.eye(rank) + factor.T @ mixture.derivatives(factor @ theta)[1] @ factor

    mode = optimize.minimize(
        lambda theta: -log_joint(theta[None])[0],
        np.zeros(rank),
        jac=lambda theta: theta - mixture.derivatives(factor @ theta)[0] @ factor,
        hess=curvature,
        method="trust-exact",
    ).x
    values, vectors = np.linalg.eigh(curvature(mode))
    spread = vectors / np.sqrt(np.maximum(values, 1.0)) @ vectors.T
    standard = stats.multivariate_t(np.zeros(rank), df=_FREEDOM, seed=rng)
    noise = standard.rvs(_PROPOSALS).reshape(_PROPOSALS, rank)
    theta = mode + noise @ spread
    log_proposal = standard.logpdf(noise) - np.linalg.slogdet(spread)[1]
    return theta @ factor.T, log_joint(theta) - 0.5 * rank * np.log(2 * np.pi) - log_proposal
