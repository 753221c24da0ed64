"""The normaliser of vector labels and its derivatives (see `scalars`), by matrix products.

Each function returns value [n], slope [n, D] and spread [n]. No graph is kept and rows are taken
in blocks, so memory is linear in the batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bpd_prob.losses.fused.scalars import LOG_ROOT_2PI, NEGLIGIBLE

VectorSlopes = tuple[Tensor, Tensor, Tensor]


def mixture_vector_slopes(loc: Tensor, scale: float, prior: Any, origin: Tensor) -> VectorSlopes:
    """`mixture_slopes` in each component's eigenbasis, for a mixture of labels − `origin`."""
    weights, means, variances, axes = (
        prior.weights,
        prior.means + origin,
        prior.variances,
        prior.axes,
    )
    size, dim = means.shape
    rho = (variances / scale**2 + 1).rsqrt_()
    log_weights = (weights.log() + rho.log().sum(dim=1) - dim * LOG_ROOT_2PI).to(loc)
    centre = (weights @ means).to(loc)
    offsets = (((means - centre) / scale).unsqueeze(1) @ axes).squeeze(1).mul_(rho).to(loc).view(-1)
    rho = rho.to(loc)
    whiten = axes.transpose(0, 1).to(loc, memory_format=torch.contiguous_format, copy=True)
    whiten = whiten.mul_(rho).view(dim, -1)
    shares = rho.square()
    traces, shares = shares.sum(dim=1), shares.view(-1)

    def block(x: Tensor) -> VectorSlopes:
        z = torch.addmm(offsets, x, whiten, alpha=-1).view(-1, size, dim)
        lengths = torch.linalg.vector_norm(z, dim=2)
        value, w = _normalise(torch.addcmul(log_weights, lengths, lengths, value=-0.5))
        weighted = (z * w.unsqueeze(2)).flatten(1)
        spread = z.flatten(1).mul_(weighted) @ shares - w @ traces + dim
        return value, weighted @ whiten.T, spread

    return _in_blocks(block, (loc - centre) / scale, size * dim)


def point_vector_slopes(loc: Tensor, scale: float, labels: Tensor) -> VectorSlopes:
    """Equal point masses at `labels` [B, D]."""
    # Expanding |y − x|² cancels when the noise is small, so it takes centred float64.
    centre = labels.mean(dim=0, dtype=torch.float64)
    y = (labels - centre) / scale
    squares = torch.linalg.vecdot(y, y)
    constant = math.log(len(y)) + y.shape[1] * LOG_ROOT_2PI

    def block(x: Tensor) -> VectorSlopes:
        value, w = _normalise(torch.addmm(squares, x, y.T, beta=-0.5))
        mean, own = w @ y, torch.linalg.vecdot(x, x)
        spread = w @ squares - 2 * torch.linalg.vecdot(x, mean) + own
        return value - 0.5 * own - constant, mean - x, spread

    return _in_blocks(block, (loc - centre) / scale, len(y))


def _normalise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logsumexp and the softmax of each row, overwriting `logits`."""
    top = logits.amax(dim=1, keepdim=True)
    w = logits.sub_(top).clamp_(min=NEGLIGIBLE).exp_()
    total = w.sum(dim=1, keepdim=True)
    return (top + total.log()).squeeze(1), w.div_(total)


def _in_blocks(block: Callable[[Tensor], VectorSlopes], x: Tensor, width: int) -> VectorSlopes:
    # A processor wants its blocks in cache, and a GPU wants few of them.
    step = max((2**19 if x.is_cpu else 2**25) // width, 16)
    if len(x) <= step:
        return block(x)
    value, slope, spread = map(torch.cat, zip(*map(block, x.split(step)), strict=True))
    return value, slope, spread
