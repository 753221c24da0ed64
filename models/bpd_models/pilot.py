"""A closed-form stand-in for a fit, which compares kernels and tells an engine where to start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.basis import Basis
from bpd_models.ridge import Ridge

_REWEIGHTINGS = 3
# Searched values of σ², as shares of the mean squared residual.
_NOISE_SHARES = np.geomspace(1e-3, 2.0, 40)


@dataclass(frozen=True, eq=False)
class Pilot:
    """A ridge fit, the label noise σ that goes with it, and a log score to be maximised."""

    ridge: Ridge
    noise: np.ndarray
    score: float

    @classmethod
    def linear(cls, features: np.ndarray, y: np.ndarray, **scales: float | None) -> Self:
        """Exact for the linear program, and scored by the evidence. `scales` go to `Ridge.fit`."""
        ridge = Ridge.fit(features, y, 1.0, **scales)
        return cls(ridge, ridge.noise, float(np.sum(ridge.log_evidence)))

    @classmethod
    def reweighted(
        cls,
        features: np.ndarray,
        y: np.ndarray,
        sampling_variance: Callable[[np.ndarray], np.ndarray],
        *,
        noise: float | None = None,
        weight_scale: float | None = None,
    ) -> Self:
        """For labels whose variance is σ² + `sampling_variance(weights)`, by reweighted ridge.

        The score is the leave-one-out log density of the labels under that variance.
        """
        precision = np.ones(len(y))
        for _ in range(_REWEIGHTINGS):
            ridge = Ridge.fit(features, y, precision, weight_scale=weight_scale)
            residuals, inflation = ridge.held_out_residuals(features, y, precision)
            squares, sampling = residuals**2 / inflation, sampling_variance(ridge.weights)
            typical = np.maximum(squares.mean(axis=0), 1e-12)
            shares = _NOISE_SHARES if noise is None else np.zeros(1)
            tried = np.multiply.outer(shares, typical) + (noise or 0.0) ** 2
            variance = tried[:, None] + sampling
            deviance = np.sum(np.log(variance * inflation) + squares / variance, axis=1)
            best = np.take_along_axis(tried, np.argmin(deviance, axis=0)[None], axis=0)[0]
            relative = ((best + sampling) / typical).reshape(len(y), -1).mean(axis=1)
            precision = np.mean(relative) / relative
        return cls(ridge, np.sqrt(best), -0.5 * float(np.sum(deviance.min(axis=0))))

    @property
    def basis(self) -> Basis:
        """The ridge's basis, its rows weighted by their inverse predictive variances."""
        variance = np.exp(2.0 * np.mean(np.log(self.ridge.noise)))
        return replace(self.ridge.basis, values=self.ridge.basis.values / variance)
