"""Whitening a posterior from draws and their gradients.

For a Gaussian of covariance Σ the gradients are Σ⁻¹ times the draws, so the solution of

    Σ cov(gradients) Σ = cov(draws)

is exact as soon as the draws span the space, where the draws' covariance alone would need many
times as many. For other posteriors it is the closest Gaussian in Fisher divergence.
"""

import numpy as np

_RIDGE = 1e-6


def whitening(positions: np.ndarray, gradients: np.ndarray, *, dense: bool) -> np.ndarray:
    """A root W with Wᵀ W = Σ, from arrays [chain, draw, size]. A vector unless `dense`."""
    x, g = (_deviations(values) for values in (positions, gradients))
    spread, steepness = x.std(axis=0), g.std(axis=0)
    # Chains that never moved say nothing.
    known = (spread > 0) & (steepness > 0)
    scale = np.sqrt(np.divide(spread, steepness, out=np.ones_like(spread), where=known))
    if not dense:
        return scale
    if len(x) < 2 * len(scale) or not known.all():
        return np.diag(scale)
    of_x, of_g = _covariance(x / scale), _covariance(g * scale)
    outer, inner = _power(of_g, -0.5), _power(of_g, 0.5)
    return _power(outer @ _power(inner @ of_x @ inner, 0.5) @ outer, 0.5) * scale


def _deviations(values: np.ndarray) -> np.ndarray:
    return np.concatenate(values - values.mean(axis=1, keepdims=True))


def _covariance(deviations: np.ndarray) -> np.ndarray:
    covariance = deviations.T @ deviations / len(deviations)
    return covariance + _RIDGE * np.diag(covariance.diagonal())


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T
