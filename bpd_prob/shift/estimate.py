"""From a fitted model and unlabelled inputs to the label distribution behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from bpd_models.priors import Binned
from bpd_prob.data import as_pandas
from bpd_prob.estimators.base import BayesianRegressor, fitted
from bpd_prob.estimators.mean_prediction import cell_probabilities, mean_prediction, spread_rows
from bpd_prob.shift.ratios import ShiftLikelihood, atom_cells, prior_factors, sample_ratios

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
    if np.ndim(fit.labels.scale):
        raise ValueError("a shift is estimated for scalar labels only: fit one label at a time")
    if fit.target.train is None:
        raise ValueError(f"{type(model).__name__} has no prior of its training labels to shift")
    train, rng = fit.target.train.to_binned(), np.random.default_rng(fit.seed)
    edges, counts = mean_prediction(fit)
    n_examples = X.shape[0] if sparse.issparse(X) else len(X)
    some = X if len(at := spread_rows(n_examples)) == n_examples else _take(X, at)
    predicted = cell_probabilities(fit.predict(*model.inputs(some), "train", model.device), edges)
    shares, covered = counts / counts.sum(), counts.sum()
    factors = prior_factors(
        train.standardised(fit.labels.shift, fit.labels.scale), fit.labels.standardise(edges)
    )
    for _ in range(2):
        # The model was learned from a sample too. New rows are worth no more than the training
        # rows that resemble them, whose number the first pass estimates.
        likelihood = ShiftLikelihood(predicted, shares, 1 / (1 / len(predicted) + 1 / covered))
        log_ratios, probability = sample_ratios(likelihood, factors, rng)
        ratio = special.softmax(log_ratios, axis=1).mean(axis=0)
        covered = counts.sum() * (shares @ ratio) ** 2 / (shares @ ratio**2)
    return _reweighted(train, edges, log_ratios, probability, n_examples)


def _take(X: Any, at: np.ndarray) -> Any:
    if isinstance(X, list | tuple):
        return [X[i] for i in at]
    X = as_pandas(X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[at]
    return (X.tocsr() if sparse.issparse(X) else X)[at]


def _reweighted(
    train: Binned, edges: np.ndarray, log_ratios: np.ndarray, probability: float, n_examples: int
) -> "Shift":
    """The training prior times each draw of the ratio, which keeps its atoms and its bounds."""
    reach = edges[[0, -1]] + _MARGIN * np.ptp(edges) * np.array([-1, 1])
    cuts = np.clip(np.r_[edges[1:-1], reach], *train.edges[[0, -1]])
    points = () if train.atoms is None else train.atoms.points
    fine = train.to_binned(np.unique(np.r_[train.edges, cuts, points]))
    labels, widths, mass = fine.pieces()
    cell, log_train = np.searchsorted(edges[1:-1], labels), np.log(np.maximum(mass, 1e-300))
    log_mass = special.log_softmax(log_train + log_ratios[:, cell], axis=1)
    # A rise in the last cell says nothing of labels far past it, which keep their training mass.
    beyond = (labels < reach[0]) | (labels > reach[1])
    for end in (0, len(edges) - 2):
        at = (cell == end) & ~beyond & (mass > 0)
        log_mass[:, at] = _flattened(log_mass[:, at], log_train[at], np.log(widths[at]))
    drawn = special.softmax(np.where(beyond, log_train, log_mass), axis=1) * (mass > 0)
    member = np.eye(len(edges) - 1)[cell]
    return Shift(
        prior=fine.with_masses(drawn.mean(axis=0)),
        train_prior=train,
        edges=edges,
        shares=drawn @ member,
        train_shares=mass @ member,
        means=drawn @ labels,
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
        `train_density` is the training prior's. `share` is the cell's probability. A cell that
        is one `atom`, such as zero among amounts, has probabilities in place of densities.
        """
        is_atom, share = atom_cells(self.train_prior, self.edges), self.shares.mean(axis=0)
        widths = np.where(is_atom, 1.0, np.diff(self.edges))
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
                "atom": is_atom,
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
