"""The posterior of w = new prior / training prior, on cells of the label.

If inputs given the label are distributed as in training, a new input has likelihood

    p(x | w) / p(x | training)  =  Σ_g P(g | x) w_g / Σ_g π_g w_g

where P(g | x) is the predictive under the training prior and π its mean over training inputs.
log w is a Gaussian process. Its size and length scale are averaged over by marginal likelihood,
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


def atom_cells(train: Binned, edges: np.ndarray) -> np.ndarray:
    """Which cells hold one listed atom and next to nothing else."""
    atoms = train.atoms
    if atoms is None or not len(atoms.values):
        return np.zeros(len(edges) - 1, dtype=bool)
    cell, size = np.searchsorted(edges[1:-1], atoms.points), len(edges) - 1
    mass = np.diff(train.cdf(edges[1:-1]), prepend=0.0, append=1.0)
    largest = np.zeros(size)
    np.maximum.at(largest, cell, atoms.masses)
    return largest > 0.9 * mass


def prior_factors(train: Binned, edges: np.ndarray) -> list[np.ndarray]:
    """F [G, r] for each size and length scale, where F Fᵀ is the prior covariance of log w.

    It is that of a parabola in the standardised label, which is what moving or scaling a normal
    population does to log w, plus a smooth curve over the cells. Both level off in the training
    prior's far tails, where inputs look alike and a trend would run on unchecked. An atom among
    continuous labels may also change on its own.
    """
    below = np.r_[0.0, train.cdf(edges[1:-1]), 1.0]
    middles = (below[1:] + below[:-1]) / 2
    position = np.interp(middles.clip(_TAIL, 1 - _TAIL), middles, np.linspace(0, 1, len(middles)))
    line = np.clip(train.quantile(middles), -_REACH, _REACH)
    trend = np.column_stack([line, line**2 / 2])
    alone = atom_cells(train, edges) * bool(train.atoms and train.atoms.rest)
    factors = []
    for length in _LENGTHS:
        smooth = np.exp(-0.5 * ((position[:, None] - position) / length) ** 2)
        values, vectors = np.linalg.eigh(smooth + trend @ trend.T + np.diag(alone))
        kept = values > 1e-4 * values[-1]
        factors.append(vectors[:, kept] * np.copysign(np.sqrt(values[kept]), vectors[0, kept]))
    return [size * factor for size, factor in product(_SIZES, factors)]


def prior_ratios(factors: list[np.ndarray], rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """As `posterior_ratios`, before any input is seen."""
    each = _DRAWS // len(factors)
    return np.vstack([rng.normal(size=(each, f.shape[1])) @ f.T for f in factors]), 0.5


def posterior_ratios(
    predicted: np.ndarray, counts: np.ndarray, factors: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Draws [draws, G] of log w given that there is a shift, and the probability that there is.

    `predicted` [n, G] is P for the new inputs, and `counts` [G] is its sum over the training ones.
    """
    shares, covered = counts / counts.sum(), counts.sum()
    for _ in range(2):
        # The model was learned from a sample too. New rows are worth no more than the training
        # rows that resemble them, whose number the first pass estimates.
        likelihood = ShiftLikelihood(predicted, shares, 1 / (1 / len(predicted) + 1 / covered))
        log_ratios, probability = _sample_ratios(likelihood, factors, rng)
        ratio = special.softmax(log_ratios, axis=1).mean(axis=0)
        ratio = probability * ratio + (1 - probability) / len(ratio)
        covered = counts.sum() * (shares @ ratio) ** 2 / (shares @ ratio**2)
    return log_ratios, probability


def _sample_ratios(
    likelihood: ShiftLikelihood, factors: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A shift and none are equally likely beforehand."""
    proposals, log_weights = map(
        np.concatenate, zip(*(_propose(likelihood, factor, rng) for factor in factors), strict=True)
    )
    log_odds = special.logsumexp(log_weights) - np.log(len(log_weights))
    cumulative = np.cumsum(special.softmax(log_weights))
    chosen = np.searchsorted(cumulative, (np.arange(_DRAWS) + 0.5) / _DRAWS)
    return proposals[chosen], float(special.expit(log_odds))


def _propose(
    likelihood: ShiftLikelihood, factor: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Importance samples of log w = F θ, θ ~ N(0, I). Weights average the marginal likelihood."""
    rank = factor.shape[1]

    def log_joint(theta: np.ndarray) -> np.ndarray:
        return likelihood.log_likelihood(theta @ factor.T) - 0.5 * np.sum(theta**2, axis=-1)

    def curvature(theta: np.ndarray) -> np.ndarray:
        return np.eye(rank) + factor.T @ likelihood.derivatives(factor @ theta)[1] @ factor

    mode = optimize.minimize(
        lambda theta: -log_joint(theta[None])[0],
        np.zeros(rank),
        jac=lambda theta: theta - likelihood.derivatives(factor @ theta)[0] @ factor,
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
