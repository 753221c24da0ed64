"""A whole loss as one autograd node, from derivatives that were found with its value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_prob.losses.fused.scalars import Slopes
from bpd_prob.losses.layout import Reduction

_ROWS = 2**15


class Linearised(NamedTuple):
    """A loss and its derivatives in the predictions and in log σ: reduced, or one for each row."""

    value: Tensor
    by_pred: Tensor
    by_log_noise: Tensor


@dataclass(frozen=True)
class EvidenceTerm:
    """Adds −log f((target − pred) / scale) to a normaliser's slopes, and reduces the sum.

    `factor` multiplies the loss, but not its derivative in log σ.
    """

    family: Family
    scale: float
    reduction: Reduction
    factor: float

    def on_scalars(self, slopes: Slopes, loc: np.ndarray, labels: np.ndarray) -> Linearised:
        """Arrays [n], taken a block at a time so that every intermediate stays in cache."""
        n = len(loc)
        blocks = [slice(start, start + _ROWS) for start in range(0, n, _ROWS)]
        parts = [self._add(slopes(loc[rows]), labels[rows] - loc[rows], n) for rows in blocks]
        losses, by_pred, by_log_noise = zip(*parts, strict=True)
        if self.reduction == "none":
            arrays = np.concatenate(losses), np.concatenate(by_log_noise)
        else:
            arrays = np.array(sum(losses), loc.dtype), np.array([sum(by_log_noise)], loc.dtype)
        value, by_noise, by_loc = map(torch.from_numpy, (*arrays, np.concatenate(by_pred)))
        return Linearised(value, by_loc, by_noise)

    def on_vectors(
        self, slopes: Callable[[Tensor], Any], loc: Tensor, labels: Tensor
    ) -> Linearised:
        """Tensors [n, D]."""
        with torch.no_grad(), torch.autocast(loc.device.type, enabled=False):
            losses, by_pred, by_log_noise = self._add(slopes(loc), labels - loc, len(loc))
            return Linearised(losses.to(loc), by_pred.to(loc), by_log_noise.reshape(-1))

    def _add(self, slopes: Any, r: Array, n: int) -> tuple[Array, Array, Array]:
        value, slope, spread = slopes
        r /= self.scale
        score = r if self.family == GAUSSIAN else np.sign(r)
        log_evidence, pull = self.family.log_pdf(NUMPY, r), r * score
        if r.ndim == 2:
            log_evidence, pull = log_evidence.sum(1), pull.sum(1)
        value -= log_evidence
        spread -= pull
        slope -= score
        share = 1 / n if self.reduction == "mean" else 1.0
        slope *= share * self.factor / self.scale
        if self.reduction != "none":
            value, spread = value.sum(), spread.sum()
        return value * (share * self.factor), slope, spread * share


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
            by_pred, by_log_noise = grad * ctx.by_pred, grad * ctx.by_log_noise
        else:
            by_pred = grad.unsqueeze(1) * ctx.by_pred.reshape(len(grad), -1)
            by_log_noise = (grad * ctx.by_log_noise).sum(0, keepdim=True)
        return by_pred.reshape(pred.shape), by_log_noise.to(log_noise), None, None
