"""From a fitted model and unlabelled inputs to the label distribution behind them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from bpd_models.priors import Binned
from bpd_prob.data import listing
from bpd_prob.data.folds import take
from bpd_prob.estimators.base import BayesianRegressor, fitted
from bpd_prob.estimators.input_profile import InputProfile
from bpd_prob.estimators.input_statistics import Inputs
from bpd_prob.estimators.mean_prediction import cell_probabilities, mean_prediction, some_rows
from bpd_prob.shift.assumption import Assumption, check_assumption
from bpd_prob.shift.ratios import atom_cells, posterior_ratios, prior_factors, prior_ratios

_MARGIN = 0.1


def estimate_shift(model: BayesianRegressor, X: Inputs) -> "Shift":
    """The label distribution of the population that the unlabelled rows or bags `X` come from.

    This assumes label shift: labels have become more or less common, while the inputs that go
    with each label look as they did in training. That is tested: where it fails, a notice names the
    inputs that do not fit, and no shift is claimed. The result can be passed as `target=`.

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
    X, index = model.inputs(X)
    if len(at := some_rows(len(index))) < len(index):
        X = take(X, at)
    predicted = cell_probabilities(fit.predict(X, index[at], "train", model.device), edges)
    # Models from files of earlier versions have no profile.
    profile: InputProfile | None = getattr(model, "input_profile_", None)
    assumption, misfits = check_assumption(profile, X)
    factors = prior_factors(
        train.standardised(fit.labels.shift, fit.labels.scale), fit.labels.standardise(edges)
    )
    if misfits:
        log_ratios, probability = prior_ratios(factors, rng)
    else:
        log_ratios, probability = posterior_ratios(predicted, counts, factors, rng)
    fine, masses = _reweighted(train, edges, log_ratios)
    labels, _, train_mass = fine.pieces()
    mean = probability * masses.mean(axis=0) + (1 - probability) * train_mass
    count = float(fit.labels.count if train.count is None else train.count)
    count /= profile.label_effect if profile else 1.0
    drawn = _bootstrapped(masses, train_mass, count, rng)
    member = np.eye(len(edges) - 1)[np.searchsorted(edges[1:-1], labels)]
    return Shift(
        prior=train if misfits else fine.with_masses(mean),
        train_prior=train,
        edges=edges,
        shares=drawn @ member,
        train_shares=train_mass @ member,
        means=drawn @ labels,
        probability=probability,
        n_examples=len(index),
        assumption=assumption,
        misfits=misfits,
    )


def _reweighted(
    train: Binned, edges: np.ndarray, log_ratios: np.ndarray
) -> tuple[Binned, np.ndarray]:
    """The training prior cut at the `edges`, and its pieces' masses under each draw of the ratio.

    Reweighting pieces keeps the prior's atoms and its bounds.
    """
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
    return fine, special.softmax(np.where(beyond, log_train, log_mass), axis=1) * (mass > 0)


def _bootstrapped(
    masses: np.ndarray, train_mass: np.ndarray, count: float, rng: np.random.Generator
) -> np.ndarray:
    """Draws [draws, k] of the masses, with the sampling error of a prior from `count` labels.

    With no shift this is the Bayesian bootstrap, Dirichlet(count × training mass). Reweighted
    labels are worth fewer, by Kish's formula.
    """
    mean = masses.mean(axis=0)
    worth = count / np.sum(mean**2 / np.maximum(train_mass, 1e-300))
    drawn = rng.gamma(max(worth, 1.0) * masses)
    return drawn / drawn.sum(axis=1, keepdims=True)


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

    `prior` is the posterior mean. `probability` is that of any shift at all, from even odds.
    `shares` [draws, G] are posterior draws of the share of labels between `edges` [G + 1], and
    `means` [draws] of the mean label. They carry the training prior's sampling error. They give no
    weight to a shift of exactly zero, which would make intervals miss small shifts.

    `assumption` says whether the test of label shift "passed" or "failed", or that it is
    "untested". If it failed, `misfits` names the inputs that do not fit. The inputs then say
    nothing about the labels: `prior` is the training prior, and the draws span every shift that
    was plausible beforehand.
    """

    prior: Binned
    train_prior: Binned
    edges: np.ndarray
    shares: np.ndarray
    train_shares: np.ndarray
    means: np.ndarray
    probability: float
    n_examples: int
    assumption: Assumption = "untested"
    misfits: tuple[str, ...] = ()

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """A row for each cell of the label, from `left` to `right`.

        `density` is the estimate, `lower` and `upper` are its pointwise credible band, and
        `train_density` is the training prior's. `share` is the cell's probability. A cell that
        is one `atom`, such as zero among amounts, has probabilities in place of densities.
        """
        is_atom = atom_cells(self.train_prior, self.edges)
        share = np.diff(self.prior.cdf(self.edges[1:-1]), prepend=0.0, append=1.0)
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
        if self.misfits:
            return (
                f"Shift(from {self.n_examples:,} examples: none claimed, since a label shift does "
                f"not explain {listing(self.misfits)}; mean label unknown (90%: {low:.4g} to "
                f"{high:.4g}); in training {self.train_prior.mean:.4g}, "
                f"sd {self.train_prior.std:.4g})"
            )
        caveat = "; label shift is assumed, and could not be tested" * (self.assumption != "passed")
        return (
            f"Shift(from {self.n_examples:,} examples: mean label {self.prior.mean:.4g} "
            f"(90%: {low:.4g} to {high:.4g}), sd {self.prior.std:.4g}; in training "
            f"{self.train_prior.mean:.4g}, sd {self.train_prior.std:.4g}; "
            f"probability of a shift {self.probability:.2f}{caveat})"
        )


def _band(draws: np.ndarray, level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
