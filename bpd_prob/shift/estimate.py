"""From a fitted model and unlabelled inputs to the label distribution behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bpd_models.predictive import Predictive
from bpd_models.priors import Binned
from bpd_prob.estimators.base import BayesianRegressor, fitted
from bpd_prob.shift.ratios import ShiftLikelihood, sample_ratios

_CELLS = 24
# More rows than this would add little: the model's own calibration limits the estimate.
_MOST_ROWS = 4000
_RUN = 32
_MARGIN = 0.1


def estimate_shift(model: BayesianRegressor, X: Any) -> "Shift":
    """The label distribution of the population that the unlabelled rows or bags `X` come from.

    This assumes label shift: labels have become more or less common, while the inputs that go
    with each label look as they did in training. The result can be passed as `target=`.

    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_gamma_bags(400, sizes=100, random_state=0)
    >>> model = bp.BLR(n_landmarks=20, random_state=0).fit(X[:200], y[:200])
    >>> shift = bp.estimate_shift(model, X[200:][y[200:].to_numpy() > 6])
    >>> round(shift.prior.mean), shift.probability > 0.99
    (7, True)
    """
    if not isinstance(model, BayesianRegressor):
        raise TypeError(
            f"estimate_shift needs an estimator of this package, not a {type(model).__name__}: "
            "wrap it in bp.DebiasedRegressor"
        )
    fit = fitted(model)
    labels, rng = fit.labels, np.random.default_rng(fit.seed)
    if np.ndim(labels.scale):
        raise ValueError("a shift is estimated for scalar labels only: fit one label at a time")
    train: Binned = fit.target.train.to_binned()
    edges = _cell_edges(train, float(labels.low), float(labels.high))
    new = model.predict_dist(X, target="train")
    seen = fit.training_predictive("train", "estimate_shift")
    predicted, reference = (_cell_probabilities(dist, edges[1:-1]) for dist in (new, seen))
    shares, covered = reference.mean(axis=0), float(len(reference))
    for _ in range(2):
        # The model was learned from a sample too. New rows are worth no more than the training
        # rows that resemble them, whose number the first pass estimates.
        mixture = ShiftLikelihood(predicted, shares, 1 / (1 / len(predicted) + 1 / covered))
        log_ratios, probability = sample_ratios(mixture, train, edges, rng)
        ratio = special.softmax(log_ratios, axis=1).mean(axis=0)
        covered = len(reference) * (shares @ ratio) ** 2 / (shares @ ratio**2)
    return _reweighted(train, edges, log_ratios, probability, len(new))


def _cell_edges(train: Binned, low: float, high: float) -> np.ndarray:
    """Halfway between equal widths and equal masses, so that both crowd and tails are resolved."""
    ends = train.quantile([1e-3, 1 - 1e-3])
    low, high = (low, high) if high > low else ends
    grid = np.union1d(np.linspace(low, high, 200), np.clip(train.edges, low, high))
    position = train.cdf(grid) + (grid - low) / (high - low)
    edges = np.interp(np.linspace(position[0], position[-1], _CELLS + 1), position, grid)
    return np.unique(edges)


def _cell_probabilities(dist: Predictive, cuts: np.ndarray) -> np.ndarray:
    """[rows, G] for cells with open ends, of all rows or of evenly spread runs of them."""
    runs, z = np.arange(0, len(dist), _RUN), (cuts - dist.shift) / dist.scale
    kept = np.linspace(0, len(runs) - 1, min(len(runs), _MOST_ROWS // _RUN)).round().astype(int)
    below = []
    for start in runs[kept]:
        block, size = dist.likelihood(slice(start, start + _RUN)), min(_RUN, len(dist) - start)
        below.append(np.stack([block.cdf(np.full(size, cut)).mean(axis=0) for cut in z], axis=1))
    # The floor keeps an input that the model finds impossible from deciding the estimate.
    return np.maximum(np.diff(np.concatenate(below), prepend=0.0, append=1.0), 1e-9)


def _reweighted(
    train: Binned, edges: np.ndarray, log_ratios: np.ndarray, probability: float, n_examples: int
) -> "Shift":
    """The training prior times each draw of the ratio, which keeps its spikes and its bounds."""
    reach = edges[[0, -1]] + _MARGIN * np.ptp(edges) * np.array([-1, 1])
    cuts = np.r_[edges[1:-1], np.clip(reach, *train.edges[[0, -1]])]
    fine = train.to_binned(np.union1d(train.edges, cuts))
    cell = np.searchsorted(edges[1:-1], fine.centres)
    log_widths = np.log(np.diff(fine.edges))
    log_train = fine.log_density + log_widths
    log_mass = special.log_softmax(log_train + log_ratios[:, cell], axis=1)
    # A rise in the last cell says nothing of labels far past it, which keep their training mass.
    beyond = (fine.centres < reach[0]) | (fine.centres > reach[1])
    for end in (0, len(edges) - 2):
        at = (cell == end) & ~beyond
        log_mass[:, at] = _flattened(log_mass[:, at], log_train[at], log_widths[at])
    log_mass = special.log_softmax(np.where(beyond, log_train, log_mass), axis=1)
    log_density = special.logsumexp(log_mass, axis=0) - log_widths
    member, mass = np.eye(len(edges) - 1)[cell], np.exp(log_mass)
    return Shift(
        prior=Binned(fine.edges, log_density, train.bounds, train.extent),
        train_prior=train,
        edges=edges,
        shares=mass @ member,
        train_shares=fine.mass @ member,
        means=mass @ fine.centres,
        probability=probability,
        n_examples=n_examples,
    )


def _flattened(log_mass: np.ndarray, log_train: np.ndarray, log_widths: np.ndarray) -> np.ndarray:
    """Move some of an end cell's mass [draws, k] to its thin parts, the more as it has grown.

    Labels that have moved into a tail do not die away there as the training labels did.
    """
    total = special.logsumexp(log_mass, axis=1, keepdims=True)
    power = 1 / (1 + np.maximum(total - special.logsumexp(log_train), 0.0))
    typical = special.logsumexp(log_train) - special.logsumexp(log_widths)
    deficit = np.maximum(typical - (log_train - log_widths), 0.0)
    return total + special.log_softmax(log_train + (1 - power) * deficit, axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class Shift:
    """A new population's estimated label distribution. Pass it as `target=`.

    `prior` is the posterior mean. `shares` [draws, G] are posterior draws of the share of labels
    between `edges` [G + 1], and `means` [draws] of the mean label. `probability` is that of any
    shift at all, from even odds.
    """

    prior: Binned
    train_prior: Binned
    edges: np.ndarray
    shares: np.ndarray
    train_shares: np.ndarray
    means: np.ndarray
    probability: float
    n_examples: int

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """A row for each cell of the label, from `left` to `right`.

        `density` is the estimate, `lower` and `upper` are its pointwise credible band, and
        `train_density` is the training prior's. `share` is the cell's probability.
        """
        widths, share = np.diff(self.edges), self.shares.mean(axis=0)
        lower, upper = _band(self.shares, level) / widths
        return pd.DataFrame(
            {
                "left": self.edges[:-1],
                "right": self.edges[1:],
                "share": share,
                "density": share / widths,
                "lower": lower,
                "upper": upper,
                "train_density": self.train_shares / widths,
            }
        )

    def mean_interval(self, level: float = 0.9) -> tuple[float, float]:
        """(low, high) of a credible interval for the population's mean label."""
        low, high = _band(self.means, level)
        return float(low), float(high)

    def __repr__(self) -> str:
        low, high = self.mean_interval()
        return (
            f"Shift(from {self.n_examples:,} examples: mean label {self.prior.mean:.4g} "
            f"(90%: {low:.4g} to {high:.4g}), sd {self.prior.std:.4g}; in training "
            f"{self.train_prior.mean:.4g}, sd {self.train_prior.std:.4g}; "
            f"probability of a shift {self.probability:.2f})"
        )


def _band(draws: np.ndarray, level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
