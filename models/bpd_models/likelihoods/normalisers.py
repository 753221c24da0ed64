"""The term that Bayesian-PD adds to the squared error: log ∫ Normal(y; loc, scale²) p(y) dy.

GAI takes p(y) to be a Gaussian mixture and BMC a set of labels. BNI, for bins, is
`cells.log_cell_integral`.
"""

import math

from bpd_models.backend import Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN

_LOG_2PI = math.log(2 * math.pi)


def scalar_component_terms(
    ops: Ops, loc: Array, noise_variance: Array, means: Array, variances: Array
) -> Array:
    """log Normal(loc; μ_k, v_k + σ²): [...] against [K] gives [..., K]."""
    total = variances + noise_variance[..., None]
    return (loc[..., None] - means) ** 2 * (-0.5 / total) - 0.5 * (ops.xp.log(total) + _LOG_2PI)


def isotropic_component_terms(
    ops: Ops, loc: Array, noise_variance: Array, means: Array, variances: Array, axes: Array
) -> Array:
    """log Normal(loc; μ_k, Σ_k + σ² I) with Σ_k = U_k diag(v_k) U_kᵀ: [..., D] gives [..., K].

    `means` and `variances` are [K, D], `axes` is U [K, D, D], and `noise_variance` broadcasts
    against [..., 1]. In a component's eigenbasis adding σ² is diagonal, so one matrix product
    rotates into all of them and nothing is factorised.
    """
    xp = ops.xp
    n_components, dim = means.shape
    rotation = xp.reshape(xp.permute_dims(axes, (1, 0, 2)), (dim, n_components * dim))
    rotated = xp.reshape(loc @ rotation, (*loc.shape[:-1], n_components, dim))
    offsets = rotated - (means[:, None, :] @ axes)[:, 0, :]
    total = variances + noise_variance[..., None]
    log_determinant = xp.sum(xp.log(total), axis=-1)
    return -0.5 * (xp.sum(offsets**2 / total, axis=-1) + log_determinant + dim * _LOG_2PI)


def diagonal_component_terms(
    ops: Ops, loc: Array, noise_variance: Array, means: Array, covariances: Array
) -> Array:
    """log Normal(loc; μ_k, Σ_k + diag(σ²)): [..., D] gives [..., K].

    Noise that is shared by the rows costs K factorisations, however many rows there are.
    """
    xp = ops.xp
    dim = means.shape[-1]
    identity = xp.diag(xp.ones_like(means[0]))
    lower = xp.linalg.cholesky(covariances + noise_variance[..., None, None, :] * identity)
    whitened = xp.einsum("...kij,...kj->...ki", xp.linalg.inv(lower), loc[..., None, :] - means)
    log_determinant = 2 * xp.sum(xp.log(xp.linalg.diagonal(lower)), axis=-1)
    return -0.5 * (xp.sum(whitened**2, axis=-1) + log_determinant + dim * _LOG_2PI)


def log_mass_within(ops: Ops, loc: Array, scale: Array, bounds: Array) -> Array:
    """The log mass of Normal(loc, scale²) between `bounds` [2], which may be infinite."""
    xp = ops.xp
    # An infinite bound would make the gradient in `scale` NaN, so it enters as a constant.
    low, high = (
        xp.where(xp.isinf(end), far, (xp.where(xp.isinf(end), 0.0, end) - loc) / scale)
        for end, far in ((bounds[0], -1e8), (bounds[1], 1e8))
    )
    return GAUSSIAN.log_mass(ops, low, high)


def gaussian_product(
    loc: Array, noise_variance: Array, means: Array, variances: Array
) -> tuple[Array, Array]:
    """Mean and sd [..., K] of Normal(y; loc, σ²) Normal(y; μ_k, v_k) as a density of y."""
    gain = variances / (variances + noise_variance[..., None])
    return means + gain * (loc[..., None] - means), (gain * noise_variance[..., None]) ** 0.5


def log_batch_integral(
    ops: Ops, loc: Array, scale: Array, labels: Array, log_weights: Array
) -> Array:
    """BMC: log Σ_j w_j Normal(y_j; loc, diag(scale²)), as matrix products.

    `loc` is [..., D], `scale` broadcasts against it, `labels` is [B, D] and `log_weights` [B].
    """
    xp = ops.xp
    # Expanding the square cancels badly unless the labels are near the origin.
    centre = xp.mean(labels, axis=0)
    loc, labels = loc - centre, labels - centre
    precision = xp.ones_like(centre) / scale**2
    logits = (loc * precision) @ labels.T + (log_weights - 0.5 * precision @ (labels**2).T)
    constant = xp.sum(xp.log(precision) - _LOG_2PI - precision * loc**2, axis=-1)
    return ops.logsumexp(logits, -1) + 0.5 * constant
