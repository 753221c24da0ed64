"""Bayesian ridge regression in closed form, with its scales chosen by the marginal likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bpd_models.basis import Basis, row_blocks

# Searched values of ρ²/σ², in units of the largest eigenvalue. Past 1e10 the smallest directions
# of the features hold rounding error and nothing else.
_LOG_RATIOS = np.linspace(np.log(1e-4), np.log(1e10), 57)
# The noise of labels that are constant or fitted exactly. Labels are expected to be of order one.
_LEAST_NOISE = 1e-6


@dataclass(frozen=True, eq=False)
class Ridge:
    """The posterior of  y_i ~ Normal(b + (x_i − centre)·w, σ²/p_i),  w ~ Normal(0, ρ²),  b flat.

    With Q, e from `basis`, w has covariance Q diag(1 / (e/σ² + 1/ρ²)) Qᵀ. Labels [n, D] are D
    separate regressions: `weights` is [d] or [d, D], and the other results are scalars or [D].

    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> Ridge.fit(x, 3 + 2 * x[:, 0]).predict(np.array([[0.5]])).round(3)
    array([4.])
    """

    basis: Basis
    total_precision: float
    intercept: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    weight_scale: np.ndarray
    log_evidence: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray | float = 1.0,
        *,
        noise: float | None = None,
        weight_scale: float | None = None,
    ) -> Self:
        """Fit features [n, d] with row precisions p. The evidence chooses a scale left None."""
        precision = np.broadcast_to(precision, len(y))
        basis = Basis.fit(features, precision)
        intercept = precision @ y / precision.sum()
        centred = (y - intercept).reshape(len(y), -1)
        weighted = precision[:, None] * centred
        moments = basis.vectors.T @ sum(
            (features[rows] - basis.centre).T @ weighted[rows] for rows in row_blocks(features)
        )
        found = [
            _MarginalLikelihood(basis.values, moment, square, len(y) - 1).maximise(
                noise, weight_scale
            )
            for moment, square in zip(moments.T, precision @ centred**2, strict=True)
        ]
        sigma, rho, log_evidence = np.transpose(found)
        log_evidence = log_evidence + 0.5 * (np.log(precision).sum() - np.log(precision.sum()))
        weights = basis.vectors @ (moments / (basis.values[:, None] + (sigma / rho) ** 2))
        shape = y.shape[1:]
        return cls(
            basis,
            float(precision.sum()),
            np.asarray(intercept),
            weights.reshape(len(weights), *shape),
            sigma.reshape(shape),
            rho.reshape(shape),
            log_evidence.reshape(shape),
        )

    @property
    def spectrum(self) -> np.ndarray:
        """The weights' posterior variances [d] or [d, D] along `basis.vectors`."""
        return 1.0 / (np.divide.outer(self.basis.values, self.noise**2) + self.weight_scale**-2.0)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The posterior mean of the regression function."""
        parts = [
            (features[rows] - self.basis.centre) @ self.weights for rows in row_blocks(features)
        ]
        return self.intercept + np.concatenate(parts)

    def variance(self, features: np.ndarray) -> np.ndarray:
        """The posterior variance of the regression function, without the noise."""
        parts = [
            self.basis.rotate(features[at]) ** 2 @ self.spectrum for at in row_blocks(features)
        ]
        return np.concatenate(parts) + self.noise**2 / self.total_precision

    def held_out_residuals(
        self, features: np.ndarray, y: np.ndarray, precision: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each training row's residual under a fit without it, and the factor 1 / (1 − leverage)
        by which that fit's uncertainty inflates the noise variance. Pass what `fit` got.
        """
        leverage = _by_row(precision, y) * self.variance(features) / self.noise**2
        inflation = 1.0 / np.maximum(1.0 - leverage, 1e-12)
        return (y - self.predict(features)) * inflation, inflation

    def leave_one_out(
        self, features: np.ndarray, y: np.ndarray, precision: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Each training row's score from weights fitted without it. Pass what `fit` got.

        The labels' mean is held at its full-data value. Refitting it would leak the label with
        its sign reversed, which on pure noise is all that the scores would hold.
        """
        residuals, _ = self.held_out_residuals(features, y, precision)
        own = _by_row(precision, y)
        return y - residuals + (y - self.intercept) * own / (self.total_precision - own)

    def sample(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Posterior draws of the intercept [n, ...] and the weights [n, d, ...]."""
        spread = self.noise / np.sqrt(self.total_precision)
        intercept = self.intercept + spread * rng.standard_normal((n, *self.noise.shape))
        rotated = np.sqrt(self.spectrum) * rng.standard_normal((n, *self.weights.shape))
        offsets = np.moveaxis(np.tensordot(self.basis.vectors, rotated, (1, 1)), 0, 1)
        return intercept, self.weights + offsets


def _by_row(precision: np.ndarray | float, y: np.ndarray) -> np.ndarray:
    return np.broadcast_to(precision, len(y)).reshape(-1, *(1,) * (y.ndim - 1))


@dataclass(frozen=True)
class _MarginalLikelihood:
    """One label column's marginal likelihood as a function of t = ρ²/σ², with m = QᵀXᵀy:

    −2 log p(y) = (n − 1) log 2πσ² + Σ log(1 + t e) + (yᵀy − Σ t m² / (1 + t e)) / σ²
    """

    values: np.ndarray
    moments: np.ndarray
    square: float
    freedom: int

    def maximise(self, noise: float | None, weight_scale: float | None) -> tuple[float, ...]:
        """σ, ρ and the log evidence, by grids that close in: there may be several maxima."""
        if noise is not None and weight_scale is not None:
            grid = np.full(1, 2.0 * np.log(weight_scale / noise))
        else:
            top = self.values.max(initial=0.0)
            grid = _LOG_RATIOS - np.log(top if top > 1e-20 else 1.0)
        for _ in range(4):
            sigma, log_evidence = self.at(np.exp(grid), noise, weight_scale)
            # Among ties, as when the features are constant, take the smallest weights.
            best = int(np.argmax(log_evidence >= log_evidence.max() - 1e-9))
            ratio = np.exp(grid[best])
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 17)
        return sigma[best], sigma[best] * np.sqrt(ratio), log_evidence[best]

    def at(
        self, ratios: np.ndarray, noise: float | None, weight_scale: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """σ and the log evidence at each t, σ being the best that the fixed scales allow."""
        growth = 1.0 + np.outer(ratios, self.values)
        residual = np.maximum(self.square - ratios * (self.moments**2 / growth).sum(1), 0.0)
        if noise is not None:
            variance = np.full_like(ratios, noise**2)
        elif weight_scale is not None:
            variance = weight_scale**2 / ratios
        else:
            variance = np.maximum(residual / max(self.freedom, 1), _LEAST_NOISE**2)
        deviance = self.freedom * np.log(2 * np.pi * variance) + residual / variance
        return np.sqrt(variance), -0.5 * (deviance + np.log(growth).sum(1))


_REWEIGHTINGS = 3
# Searched values of σ², as shares of the mean squared residual.
_NOISE_SHARES = np.geomspace(1e-3, 2.0, 40)


@dataclass(frozen=True, eq=False)
class InitialFit:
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
