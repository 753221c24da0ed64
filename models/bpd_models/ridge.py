"""Bayesian ridge regression in closed form, with its scales chosen by the marginal likelihood."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg

from bpd_models.basis import Basis, row_blocks

# Searched values of ρ²/σ², in units of the largest eigenvalue. Past 1e10 the smallest directions
# of the features hold rounding error and nothing else.
_LOG_RATIOS = np.linspace(np.log(1e-4), np.log(1e10), 57)
# The noise of labels that are constant or fitted exactly. Labels are expected to be of order one.
LEAST_NOISE = 1e-6


@dataclass(frozen=True, eq=False)
class Ridge:
    """The posterior of  y_i ~ Normal(b + (x_i − centre)·w, σ²/p_i),  w ~ Normal(0, ρ²),  b flat.

    With Q, e from `basis`, w has covariance Q diag(1 / (e/σ² + 1/ρ²)) Qᵀ. Labels [n, D] are D
    separate regressions: `weights` is [d] or [d, D], and the other results are scalars or [D].
    A row's weight multiplies its log likelihood, so that a weight of 2 is the row given twice.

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
    log_marginal_likelihood: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray | float = 1.0,
        *,
        row_weights: np.ndarray | float = 1.0,
        noise: float | None = None,
        weight_scale: float | None = None,
    ) -> Self:
        """Fit features [n, d] with precisions p. The marginal likelihood sets a scale left None."""
        precision, row_weights = (
            np.broadcast_to(each, len(y)) for each in (precision, row_weights)
        )
        basis, columns = MarginalLikelihood.of(features, y, precision, row_weights)
        sigma, rho, best = np.transpose([each.maximise(noise, weight_scale) for each in columns])
        moments = np.transpose([each.moments for each in columns])
        weights = basis.vectors @ (moments / (basis.values[:, None] + (sigma / rho) ** 2))
        shape, total = y.shape[1:], float(row_weights @ precision)
        return cls(
            basis,
            total,
            np.reshape([each.mean for each in columns], shape),
            weights.reshape(len(weights), *shape),
            sigma.reshape(shape),
            rho.reshape(shape),
            (best + 0.5 * (row_weights @ np.log(precision) - np.log(total))).reshape(shape),
        )

    @property
    def spectrum(self) -> np.ndarray:
        """The weights' posterior variances [d] or [d, D] along `basis.vectors`."""
        return 1.0 / (np.divide.outer(self.basis.values, self.noise**2) + self.weight_scale**-2.0)

    def noise_variance_error(self, count: float) -> np.ndarray:
        """The standard error of σ² given ρ, from the Fisher information of `count` rows.

        It exceeds σ² itself where the weights can fit every row, and nothing is left to show σ.
        """
        values = self.basis.values[: max(int(count) - 1, 1)]
        variances = self.noise**2 + np.multiply.outer(values, self.weight_scale**2)
        unfitted = max(count - 1 - len(self.basis.values), 0.0)
        return np.sqrt(2 / (np.sum(variances**-2.0, axis=0) + unfitted / self.noise**4))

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
        self,
        features: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray | float = 1.0,
        *,
        row_weights: np.ndarray | float = 1.0,
        groups: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each training row's residual under a fit without it, or without its whole group.

        Also returns the factor by which that fit's uncertainty inflates the row's noise variance,
        which is 1 / (1 − leverage) for a lone row of weight one. Pass what `fit` got.
        """
        residuals, weighted = y - self.predict(features), _by_row(precision * row_weights, y)
        if groups is None:
            leverage = weighted * self.variance(features) / self.noise**2
            growth = 1.0 / np.maximum(1.0 - leverage, 1e-12)
            return residuals * growth, 1.0 + (growth - 1.0) / _by_row(row_weights, y)
        # The hat matrix is Z Zᵀ, where Z has these rows times the `gains` of a label column.
        root = np.sqrt(weighted).reshape(-1, 1)
        rows = root * np.c_[self.basis.rotate(features), np.ones(len(y))]
        gains = np.reshape(self.spectrum / self.noise**2, (len(self.weights), -1))
        gains = np.sqrt(np.pad(gains, ((0, 1), (0, 0)), constant_values=1 / self.total_precision))
        columns = zip(gains.T, (root * residuals.reshape(len(y), -1)).T, strict=True)
        found = [_without_groups(rows * gain, column, groups) for gain, column in columns]
        scaled, growth = (np.transpose(part).reshape(y.shape) for part in zip(*found, strict=True))
        return scaled / np.sqrt(weighted), 1.0 + (growth - 1.0) / _by_row(row_weights, y)

    def without(
        self, features: np.ndarray, y: np.ndarray, precision: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The intercept and the weights for one label, had some training rows been left out."""
        z, vectors = np.c_[np.ones(len(y)), features - self.basis.centre], self.basis.vectors
        whole = linalg.block_diag(
            self.total_precision, vectors * (self.noise**2 / self.spectrum) @ vectors.T
        )
        theta, root = np.r_[self.intercept, self.weights], np.sqrt(precision)
        z *= root[:, None]
        theta = theta - np.linalg.solve(whole - z.T @ z, (root * y - z @ theta) @ z)
        return theta[0], theta[1:]

    def sample(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Posterior draws of the intercept [n, ...] and the weights [n, d, ...]."""
        spread = self.noise / np.sqrt(self.total_precision)
        intercept = self.intercept + spread * rng.standard_normal((n, *self.noise.shape))
        rotated = np.sqrt(self.spectrum) * rng.standard_normal((n, *self.weights.shape))
        offsets = np.moveaxis(np.tensordot(self.basis.vectors, rotated, (1, 1)), 0, 1)
        return intercept, self.weights + offsets


def _by_row(precision: np.ndarray | float, y: np.ndarray) -> np.ndarray:
    return np.broadcast_to(precision, len(y)).reshape(-1, *(1,) * (y.ndim - 1))


def _without_groups(
    z: np.ndarray, residuals: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(I − Z_g Z_gᵀ)⁻¹ r_g and that inverse's diagonal for each group g, both as [n]."""
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    held_out, diagonal = np.empty((2, len(z)))
    for size in np.unique(counts):
        at = order[counts[group[order]] == size].reshape(-1, size)
        # A group with more rows than Z has columns is solved in the span of its block.
        span, block = np.linalg.qr(z[at]) if size > z.shape[1] else (np.eye(size), z[at])
        leverages, axes = np.linalg.eigh(block @ block.mT)
        axes, excess = span @ axes, (leverages / np.maximum(1.0 - leverages, 1e-12))[..., None]
        held_out[at] = residuals[at] + (axes @ (excess * (axes.mT @ residuals[at, None])))[..., 0]
        diagonal[at] = 1.0 + (axes**2 @ excess)[..., 0]
    return held_out, diagonal


@dataclass(frozen=True)
class MarginalLikelihood:
    """One label column's likelihood with b and w integrated out. With t = ρ²/σ² and m = QᵀXᵀy,

    −2 log p(y) = (n − 1) log 2πσ² + Σ log(1 + t e) + (yᵀy − Σ t m² / (1 + t e)) / σ²

    up to a constant, where y is less its `mean`, and n is the `count`: the rows' total weight.
    """

    values: np.ndarray
    moments: np.ndarray
    mean: float
    square: float
    count: float

    @classmethod
    def of(
        cls, features: np.ndarray, y: np.ndarray, precision: np.ndarray, row_weights: np.ndarray
    ) -> tuple[Basis, list[Self]]:
        """The basis of the features, and the marginal likelihood of each label column."""
        precision, y = precision * row_weights, y.reshape(len(y), -1)
        basis, means = Basis.fit(features, precision), precision @ y / precision.sum()
        weighted = precision[:, None] * (y - means)
        moments = basis.vectors.T @ sum(
            (features[rows] - basis.centre).T @ weighted[rows] for rows in row_blocks(features)
        )
        columns = zip(moments.T, means, precision @ (y - means) ** 2, strict=True)
        return basis, [cls(basis.values, *each, float(row_weights.sum())) for each in columns]

    def at(self, noise: np.ndarray, weight_scale: np.ndarray) -> np.ndarray:
        """log p(y) at values of σ and ρ that broadcast against each other.

        It falls steeply where the weights could fit the features' rounding error.
        """
        logs = 2.0 * np.log(weight_scale / noise)
        excess = np.maximum(logs - self._log_ratios[-1], 0.0)
        return self._log_density(noise**2, *self._terms(np.exp(logs - excess))) - 1e6 * excess

    def maximise(self, noise: float | None, weight_scale: float | None) -> tuple[float, ...]:
        """σ, ρ and log p(y) there, by grids that close in: there may be several maxima."""
        if noise is not None and weight_scale is not None:
            grid = np.full(1, 2.0 * np.log(weight_scale / noise))
        else:
            grid = self._log_ratios
        for _ in range(4):
            ratios = np.exp(grid)
            residual, log_det = self._terms(ratios)
            if noise is not None:
                variance = np.full_like(ratios, noise**2)
            elif weight_scale is not None:
                variance = weight_scale**2 / ratios
            else:
                variance = np.maximum(residual / max(self.count - 1, 1), LEAST_NOISE**2)
            logs = self._log_density(variance, residual, log_det)
            # Among ties, as when the features are constant, take the smallest weights.
            best = int(np.argmax(logs >= logs.max() - 1e-9))
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 17)
        return np.sqrt(variance[best]), np.sqrt(variance[best] * ratios[best]), logs[best]

    @property
    def _log_ratios(self) -> np.ndarray:
        top = self.values.max(initial=0.0)
        return _LOG_RATIOS - np.log(top if top > 1e-20 else 1.0)

    def _terms(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residual sum of squares and the log determinant at each t."""
        growth = 1.0 + ratios[..., None] * self.values
        residual = np.maximum(self.square - ratios * (self.moments**2 / growth).sum(-1), 0.0)
        return residual, np.log(growth).sum(-1)

    def _log_density(self, variance: np.ndarray, residual: np.ndarray, log_det: np.ndarray) -> Any:
        normaliser = (self.count - 1) * np.log(2 * np.pi * variance)
        return -0.5 * (normaliser + residual / variance + log_det)
