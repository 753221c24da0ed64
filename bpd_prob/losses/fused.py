"""A whole loss as one autograd node, from derivatives that were found with its value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_prob.losses.layout import Reduction


class Linearised(NamedTuple):
    """A loss and its derivatives in the predictions and in log σ: reduced, or one for each row."""

    value: Tensor
    by_pred: Tensor
    by_log_noise: Tensor


def linearise(
    residuals: Array,
    slopes: Any,
    scale: float,
    family: Family,
    reduction: Reduction,
    factor: float,
) -> tuple[Array, Array, Array]:
    """Add the evidence −log f(r), r = (target − pred) / scale, to the normaliser's `slopes`.

    `residuals` is a NumPy array [n] or a tensor [n, D]. `factor` multiplies the loss, but not its
    derivative in log σ.
    """
    value, slope, spread = slopes
    r = residuals / scale
    score = r if family == GAUSSIAN else np.sign(r)
    log_evidence, pull = family.log_pdf(NUMPY, r), r * score
    if r.ndim == 2:
        log_evidence, pull = log_evidence.sum(1), pull.sum(1)
    losses, by_log_noise = value - log_evidence, spread - pull
    share = 1 / len(r) if reduction == "mean" else 1.0
    if reduction != "none":
        losses, by_log_noise = losses.sum(), by_log_noise.sum()
    by_pred = slope - score
    by_pred *= share * factor / scale
    return losses * (share * factor), by_pred, by_log_noise * share


class Fused(torch.autograd.Function):
    """Attaches a `Linearised` loss to the graph. `exact` recomputes it for higher derivatives."""

    @staticmethod
    def forward(
        ctx: Any, pred: Tensor, log_noise: Tensor, found: Linearised, exact: Callable[[], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(pred, log_noise)
        ctx.by_pred, ctx.by_log_noise, ctx.exact = found.by_pred, found.by_log_noise, exact
        return found.value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (pred, log_noise), needed = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            inputs = [tensor for tensor in (pred, log_noise) if tensor.requires_grad]
            grads = iter(torch.autograd.grad(ctx.exact(), inputs, grad, create_graph=True))
            return tuple(next(grads) if need else None for need in needed)
        if grad.ndim == 0:
            return grad * ctx.by_pred, grad * ctx.by_log_noise if needed[1] else None, None, None
        by_pred = (grad.unsqueeze(1) * ctx.by_pred.reshape(len(grad), -1)).view(pred.shape)
        return by_pred, (grad * ctx.by_log_noise).sum().view(1) if needed[1] else None, None, None
