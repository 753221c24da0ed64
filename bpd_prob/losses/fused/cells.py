"""The histogram loss and its gradient in one pass, a block of labels at a time.

Outputs are [B, K, P] for P pixels, and the labels' cells and valid flags are [B, P].
"""

from typing import Any

import torch
from torch import Tensor

from bpd_models.backend import torch_ops
from bpd_models.likelihoods.soft_bins import SoftBins
from bpd_prob.losses.fused.scalars import NEGLIGIBLE

_OPS = torch_ops()


def cell_losses(
    outputs: Tensor, cell: Tensor, valid: Tensor | None, bins: SoftBins, dtype: torch.dtype
) -> Tensor:
    """The losses [B, P] by autograd through the shared term."""
    rows = outputs.movedim(1, -1).to(dtype)
    rows = rows if valid is None else rows.where(valid.unsqueeze(-1), 0.0)
    return _as_dtype(bins, dtype).loss(_OPS, rows, cell)


class FusedCells(torch.autograd.Function):
    """`cell_losses`, keeping only the gradient, which is the size of the outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        cell: Tensor,
        valid: Tensor | None,
        bins: SoftBins,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(outputs)
        ctx.rest, bins = (cell, valid, bins, dtype), _as_dtype(bins, dtype)
        size, n_cells, count = outputs.shape
        losses = outputs.new_empty((size, count), dtype=dtype)
        ctx.slopes = torch.empty_like(outputs, dtype=dtype) if ctx.needs_input_grad[0] else None
        # A processor wants its blocks in cache, and a GPU wants few of them.
        step = max((2**17 if outputs.is_cpu else 2**24) // n_cells, 1)
        images = max(step // max(count, 1), 1)
        for first in range(0, size, images):
            for start in range(0, count, step):
                at = slice(first, first + images), slice(start, start + step)
                block = outputs[at[0], :, at[1]].transpose(0, 1).to(dtype)
                block = block if valid is None else block.where(valid[at], 0.0)
                found, slopes = _block(block.reshape(n_cells, -1), cell[at].reshape(-1), bins)
                losses[at] = found.view(block.shape[1:])
                if ctx.slopes is not None:
                    ctx.slopes[at[0], :, at[1]] = slopes.view(block.shape).transpose(0, 1)
        ctx.weights = bins.weights[cell]
        return losses * ctx.weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The gradient is scaled in place, since fresh memory costs as much as the arithmetic.
        (outputs,), slopes, ctx.slopes = ctx.saved_tensors, ctx.slopes, None
        if slopes is None or torch.is_grad_enabled():
            keeps_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                losses = cell_losses(outputs, *ctx.rest)
            (by_outputs,) = torch.autograd.grad(losses, outputs, grad, create_graph=keeps_graph)
        else:
            by_outputs = slopes.mul_((grad * ctx.weights).unsqueeze(1))
        return by_outputs, None, None, None, None


def _block(outputs: Tensor, cell: Tensor, bins: SoftBins) -> tuple[Tensor, Tensor]:
    """Unweighted losses [n] and their gradient [K, n], for `outputs` [K, n].

    With g = Bᵀ (p − t) and h = 2 B g, the gradient in the evidence is p − t + p (h − p·h).
    """
    evidence = outputs if bins.coupling is None else bins.coupling @ outputs
    logits = (evidence + bins.log_prior.unsqueeze(1)).contiguous()
    logits -= logits.amax(dim=0)
    soft = bins.soft_targets.T.contiguous().index_select(1, cell)
    losses = -(soft * logits).sum(dim=0)
    p = logits.clamp_(min=NEGLIGIBLE / 2).exp_()
    total = p.sum(dim=0)
    losses += total.log()
    slopes = torch.sub(p.div_(total), soft, out=soft)
    if bins.below.shape[1]:
        gaps = bins.below.T @ slopes
        pull = (bins.below @ gaps).mul_(p)
        slopes.add_(pull, alpha=2).addcmul_(p, pull.sum(dim=0), value=-2)
        losses += gaps.square_().sum(dim=0)
    return losses, slopes if bins.coupling is None else bins.coupling.T @ slopes


def _as_dtype(bins: SoftBins, dtype: torch.dtype) -> SoftBins:
    tables = bins.soft_targets, bins.weights, bins.log_prior, bins.below, bins.coupling
    return SoftBins(bins.cuts, *(None if table is None else table.to(dtype) for table in tables))
