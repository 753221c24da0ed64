"""The terms of GAI, BMC and BNI as training losses, which the torch and JAX losses share.

    L  =  −log evidence(y; loc, scale)  +  log ∫ evidence(y′; loc, scale) prior(y′) dy′

`loc` and `y` are [n, D], and `scale` is [1], [D], [n, 1] or [n, D].
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE, Family
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import Binned, LabelPrior
from bpd_models.priors.empirical import log_batch_integral
from bpd_models.priors.mixture import diagonal_component_terms

MOST_POINTWISE_DIMENSIONS = 8
"""Beyond this, a few hundred labels lie too far apart to stand for their prior."""

# Beyond this, a covariance costs more than the network, and has too few labels to learn from.
_MOST_CORRELATED_DIMENSIONS = 256
# The log weight of an empty slot: −inf would give NaN gradients.
_EMPTY = -1e4


def noise_family(name: str) -> tuple[Family, float]:
    """A family by its name, and its scale parameter for a standard deviation of one."""
    if name not in ("gaussian", "laplace"):
        raise ValueError(f"family must be 'gaussian' or 'laplace', not {name!r}")
    return (GAUSSIAN, 1.0) if name == "gaussian" else (LAPLACE, 0.5**0.5)


def require_prior(prior: object, kind: type) -> None:
    """Refuse a prior whose integral the loss does not have."""
    if not isinstance(prior, kind):
        raise TypeError(
            f"this loss needs a {kind.__name__} prior, not a {type(prior).__name__}: pass "
            f"bp.priors.{kind.__name__}.fit(y)" + " or prior.to_binned()" * (kind is Binned)
        )


def centred(prior: Any) -> tuple[np.ndarray, Any]:
    """A typical label [D], and the prior of the labels minus it, which float32 can hold."""
    centre = np.asarray(prior.quantile(0.5) if prior.dim == 1 else prior.mean, np.float32)
    return np.atleast_1d(centre.astype(float)), prior.standardised(centre.astype(float), 1.0)


def log_evidence(ops: Ops, family: Family, loc: Array, scale: Array, y: Array) -> Array:
    """log f((y − loc) / scale) / scale, summed over the last axis."""
    return ops.xp.sum(family.log_pdf(ops, (y - loc) / scale) - ops.xp.log(scale), axis=-1)


def log_prior_integral(ops: Ops, family: Family, loc: Array, scale: Array, prior: Any) -> Array:
    """The integral for a Gaussian mixture (GAI, Eq. 2.10) or for bins (BNI, Eq. 2.14)."""
    if loc.shape[1] == 1:
        loc, scale = loc[:, 0], scale[..., 0]
    return prior.log_normaliser(ops, loc, scale, family)


def log_label_integral(ops: Ops, family: Family, loc: Array, scale: Array, labels: Array) -> Array:
    """The integral for equal point masses at the finite rows of `labels` [B, D] (BMC, Eq. 2.12)."""
    xp = ops.xp
    labels, log_weights = filled(ops, labels)
    if family == GAUSSIAN:
        return log_batch_integral(ops, loc, scale, labels, log_weights)
    pairs = log_evidence(ops, family, loc[:, None], xp.expand_dims(scale, axis=-2), labels)
    return ops.logsumexp(pairs + log_weights, 1)


def log_moment_integral(ops: Ops, loc: Array, scale: Array, labels: Array) -> Array:
    """The integral for the normal prior that has the mean and covariance of `labels` [B, D].

    In many dimensions a prediction is soon nearer to its own label than to any other, and BMC's
    sum stops teaching it anything. The correlations are shrunk by B / (B + D).
    """
    xp, dim = ops.xp, loc.shape[1]
    labels, log_weights = filled(ops, labels)
    weights = xp.exp(log_weights)
    mean = weights @ labels
    deviations = (labels - mean) * xp.sqrt(weights)[:, None]
    variances = xp.sum(deviations**2, axis=0)
    if dim > _MOST_CORRELATED_DIMENSIONS:
        return log_evidence(ops, GAUSSIAN, loc, xp.sqrt(variances + scale**2), mean)
    kept = 1 / (1 + dim * xp.max(weights))
    covariance = kept * (deviations.T @ deviations) + (1 - kept) * xp.diag(variances)
    noise = scale**2 * xp.ones_like(mean)
    return diagonal_component_terms(ops, loc, noise, mean[None], covariance[None])[:, 0]


def filled(ops: Ops, labels: Array) -> tuple[Array, Array]:
    """Labels and their log weights. An infinite row becomes the first label, with no weight."""
    xp = ops.xp
    known = xp.all(xp.isfinite(labels), axis=1)
    log_weights = xp.where(known, -xp.log(xp.sum(xp.astype(known, labels.dtype))), _EMPTY)
    return xp.where(known[:, None], labels, labels[:1]), log_weights


def shifted_predictive(
    loc: np.ndarray, scale: np.ndarray, family: Family, prior: LabelPrior
) -> Predictive:
    """Evidence at `loc` [n, D] times the `prior`. `scale` is [1 or D], or [n, 1 or D]."""
    per_row = scale.ndim == 2
    if loc.shape[1] == 1:
        loc, scale = loc.ravel(), scale.ravel()
    # One unit for all dimensions keeps isotropic noise isotropic.
    shift, unit = np.median(loc, axis=0), float(np.median(scale))
    evidence = (loc - shift) / unit, scale / unit, per_row, family
    likelihood = partial(_likelihood, *evidence, prior.standardised(shift, unit))
    return Predictive(likelihood, pd.RangeIndex(len(loc)), shift, unit)


def _likelihood(
    loc: Array, scale: Array, per_row: bool, family: Family, prior: LabelPrior, rows: slice
) -> Distribution:
    scale = scale[None, rows] if per_row else scale
    return Shifted(NUMPY, loc[None, rows], scale, prior, family=family)
