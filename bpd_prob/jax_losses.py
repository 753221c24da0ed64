"""Bayesian-PD as pure JAX functions, which give one loss for each label. Importing this loads JAX.

They work under `jit`, `grad` and `vmap`, and equal the losses of `bpd_prob.losses`. A prior is a
constant: close over it, or make it a static argument. Labels are scalars in any shape, or vectors
on the last axis. `noise` is a standard deviation that broadcasts against `pred`.

>>> from bpd_models.priors import GaussianMixture
>>> prior = GaussianMixture([1.0], [0.0], [3.0])
>>> round(float(gai(jnp.zeros(4), jnp.ones(4), 1.0, prior).mean()), 4)  # ½ − log 2
-0.1931
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp

from bpd_models.backend import Array, jax_ops, map_arrays
from bpd_models.likelihoods import losses
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.soft_bins import SoftBins
from bpd_models.priors import Binned, GaussianMixture

__all__ = ["SoftBins", "bmc", "bni", "gai", "histogram"]

_OPS = jax_ops()


def gai(pred: Array, target: Array, noise: Array, prior: GaussianMixture) -> Array:
    """The loss under a Gaussian mixture of the training labels (Eq. 2.10)."""
    losses.require_prior(prior, GaussianMixture)
    return _under_prior(pred, target, noise, prior, "gaussian")


def bni(
    pred: Array, target: Array, noise: Array, prior: Binned, *, family: str = "gaussian"
) -> Array:
    """The loss under a binned prior of scalar labels (Eq. 2.14). `"laplace"` is the L1 form."""
    losses.require_prior(prior, Binned)
    return _under_prior(pred, target, noise, prior, family)


def bmc(
    pred: Array,
    target: Array,
    noise: Array,
    labels: Array | None = None,
    *,
    family: str = "gaussian",
) -> Array:
    """The loss under the batch's own labels, [B] or [B, D] (Eq. 2.12).

    `labels` [M] or [M, D] replace the batch as the sample of the prior, and should include the
    targets. Pass them for small batches, and under a `vmap` over rows. As in `BMCLoss`, more than
    eight dimensions take the normal prior with the labels' mean and covariance.
    """
    labels = jnp.asarray(target if labels is None else labels, float)
    if labels.ndim not in (1, 2):
        raise ValueError(
            f"the labels that stand for the prior have shape {labels.shape}, not [B] or [B, D]: "
            "flatten the batch, or pass labels="
        )
    labels = _OPS.constant(labels.reshape(len(labels), -1))

    def log_integral(kind: Family, loc: Array, scale: Array) -> Array:
        if kind == GAUSSIAN and labels.shape[1] > losses.MOST_POINTWISE_DIMENSIONS:
            return losses.log_moment_integral(_OPS, loc, scale, labels)
        return losses.log_label_integral(_OPS, kind, loc, scale, labels)

    return _shifted(pred, target, noise, labels.shape[1], family, log_integral)


def histogram(logits: Array, target: Array, bins: SoftBins) -> Array:
    """The loss of `HistogramLoss`, for logits [..., bins.n_outputs] and scalar labels [...].

    `bins` is `SoftBins.of(prior)`. For vector labels, add one such loss for each dimension.
    """
    if not isinstance(bins, SoftBins):
        raise TypeError(f"bins must be SoftBins.of(prior), not a {type(bins).__name__}")
    logits, target = jnp.asarray(logits), jnp.asarray(target)
    if logits.shape != (*target.shape, bins.n_outputs):
        raise ValueError(
            f"labels of shape {target.shape} need logits of shape "
            f"{(*target.shape, bins.n_outputs)}, not {logits.shape}"
        )
    bins = map_arrays(jnp.asarray, bins)
    return jnp.where(
        jnp.isfinite(target), bins.loss(_OPS, logits, bins.cell(_OPS, target)), jnp.nan
    )


def _under_prior(pred: Array, target: Array, noise: Array, prior: Any, family: str) -> Array:
    centre, moved = map_arrays(jnp.asarray, losses.centred(prior))
    term = partial(losses.log_prior_integral, _OPS, prior=moved)
    return _shifted(
        pred, target, noise, prior.dim, family, lambda kind, loc, s: term(kind, loc - centre, s)
    )


def _shifted(
    pred: Array,
    target: Array,
    noise: Array,
    dim: int,
    family: str,
    log_integral: Callable[[Family, Array, Array], Array],
) -> Array:
    kind, scale_per_sd = losses.noise_family(family)
    pred, target, scale = (jnp.asarray(values, float) for values in (pred, target, noise))
    if pred.shape != target.shape or (dim > 1 and pred.shape[-1:] != (dim,)):
        raise ValueError(
            f"pred has shape {pred.shape} and target {target.shape}, but they must be equal"
            + f", with the {dim} label dimensions last" * (dim > 1)
        )
    if scale.size == 1 or (dim > 1 and scale.shape == (dim,)):
        scale = scale_per_sd * scale.reshape(-1)
    else:
        scale = scale_per_sd * jnp.broadcast_to(scale, pred.shape).reshape(-1, dim)
    loc, y = pred.reshape(-1, dim), target.reshape(-1, dim)
    found = log_integral(kind, loc, scale) - losses.log_evidence(_OPS, kind, loc, scale, y)
    return found.reshape(pred.shape if dim == 1 else pred.shape[:-1])
