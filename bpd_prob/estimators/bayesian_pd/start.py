"""What ordinary ridge regression says before the shifted likelihood is fitted."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.basis import Basis
from bpd_models.programs.linear import LinearPriors
from bpd_models.ridge import Ridge

# Pure noise gains this much log evidence over a constant in about one fit in a hundred.
_SIGNAL_NATS = 2.0
_MOST_UNEXPLAINED = 0.9


@dataclass(frozen=True, eq=False)
class Start:
    """Ridge regression of standardised labels, un-shrunk as if they were normal.

    Normal labels with unit variance and residual variance s² have evidence with σ² = s²/(1 − s²).
    `has_signal` says, for each label dimension, whether the features beat a constant.
    """

    ridge: Ridge
    noise: np.ndarray
    has_signal: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, y: np.ndarray, fixed_noise: np.ndarray | None) -> Self:
        ridge = Ridge.fit(features, y)
        constant = Ridge.fit(np.zeros((len(y), 1)), y)
        unexplained = np.minimum(ridge.noise**2, _MOST_UNEXPLAINED)
        noise = np.sqrt(unexplained / (1 - unexplained)) if fixed_noise is None else fixed_noise
        gain = ridge.log_evidence - constant.log_evidence
        return cls(ridge, np.asarray(noise), np.asarray(gain > _SIGNAL_NATS))

    @property
    def basis(self) -> Basis:
        """The ridge's basis, with rows weighted by the inverse of the residual variance."""
        precision = np.exp(np.mean(np.log1p(self.noise**-2.0)))
        return replace(self.ridge.basis, values=precision * self.ridge.basis.values)

    def init(self, priors: LinearPriors, noise_units: np.ndarray | None) -> dict[str, np.ndarray]:
        """Starting values of the sites that the program samples."""
        sites = {"train_intercept": self.ridge.intercept}
        scale = priors.weight_scale
        if scale is None:
            median = priors.weight_scale_median
            scale = sites["weight_scale"] = np.maximum(self.ridge.weight_scale, median / 100)
        if priors.noise is None and noise_units is None:
            sites["noise"] = self.noise
        elif priors.noise is None:
            sites["shared_noise"] = np.asarray(np.median(self.noise / noise_units))
        return sites | self.basis.initial("train_weights", self.ridge.weights, scale)
