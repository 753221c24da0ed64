"""What `estimate_shift` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpd_models.priors import Binned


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
