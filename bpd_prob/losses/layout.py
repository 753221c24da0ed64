"""From batches of any supported shape, with a mask, to rows of labels and back."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

Reduction = Literal["mean", "sum", "none"]


def check_reduction(reduction: Reduction) -> Reduction:
    if reduction not in get_args(Reduction):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def working_dtype(pred: Tensor, target: Tensor) -> torch.dtype:
    """At least float32: a loss is a small difference of large terms, too fine for 16 bits."""
    return torch.float64 if torch.float64 in (pred.dtype, target.dtype) else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which matrix products keep their inputs' precision."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


@dataclass(frozen=True)
class Layout:
    """A batch of `shape` whose axis 1 holds labels of size `dim`; `kept` indexes valid ones."""

    shape: torch.Size
    dim: int
    kept: Tensor | None

    @classmethod
    def of(cls, pred: Tensor, target: Tensor, mask: Tensor | None, dim: int | None) -> Self:
        """Check the shapes. `dim` is the size of one label, or None to read it from the batch."""
        shape = pred.shape
        if shape != target.shape:
            raise ValueError(
                f"pred has shape {list(shape)} but target has shape {list(target.shape)}, and they "
                "are never broadcast: reshape one of them, as in pred.squeeze(1)"
            )
        if target.requires_grad:
            raise ValueError(
                "target requires a gradient, but labels are constants: the order is "
                "loss(pred, target); detach the target if it comes from a network"
            )
        dim = _label_size(shape, dim)
        return cls(shape, dim, None if mask is None else _kept(mask, shape, dim))

    def rows(self, values: Tensor) -> Tensor:
        """The valid labels: [n, dim], or in any shape if they are scalar."""
        if self.dim > 1 and values.ndim > 2:
            values = values.movedim(1, -1).reshape(-1, values.shape[1])
        if self.kept is None:
            return values
        return (values if self.dim > 1 else values.reshape(-1)).index_select(0, self.kept)

    def noise_rows(self, noise: Tensor) -> Tensor:
        """Per-example noise as [n, 1] or [n, dim]."""
        if self.dim > 1 and noise.shape == _one_per_label(self.shape, self.dim):
            noise = noise.unsqueeze(1)
        elif noise.shape not in _allowed(self.shape, self.dim):
            raise ValueError(
                f"noise has shape {list(noise.shape)} but pred has shape {list(self.shape)}: give "
                "one standard deviation for each prediction, or set a shared one in the constructor"
            )
        return self.rows(noise) if self.dim > 1 else self.rows(noise).reshape(-1, 1)

    def restore(self, losses: Tensor) -> Tensor:
        """One loss for each label, in the batch's own arrangement, and 0 where it is masked."""
        shape = _one_per_label(self.shape, self.dim)
        if self.kept is not None:
            losses = losses.new_zeros(shape).reshape(-1).index_copy(0, self.kept, losses)
        return losses.reshape(shape)


def reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    """Reduce losses [n]. The mean of none is 0, so that a fully masked batch does no harm."""
    if reduction == "none":
        return losses
    return losses.sum() / max(len(losses), 1) if reduction == "mean" else losses.sum()


def _label_size(shape: torch.Size, dim: int | None) -> int:
    if len(shape) < 2 or (len(shape) == 3 and dim == 1):
        found = 1
    elif dim is None and len(shape) > 2 and shape[1] > 1:
        raise ValueError(
            f"axis 1 of shape {list(shape)} could hold pixels or label dimensions: construct the "
            f"loss with dim=1 for [B, H, W] of scalars, or with dim={shape[1]} for vectors"
        )
    else:
        found = shape[1]
    # Under torch.compile a size may be symbolic, and older versions then get `in` wrong.
    if dim is not None and dim != found:
        raise ValueError(
            f"the loss is for labels of size {dim}, but shape {list(shape)} holds labels of size "
            f"{found} on axis 1: pass [B, {dim}] or [B, {dim}, H, W], or fit the prior to them"
        )
    return dim or found


def _one_per_label(shape: torch.Size, dim: int) -> tuple[int, ...]:
    return shape if dim == 1 else (shape[0], *shape[2:])


def _allowed(shape: torch.Size, dim: int) -> list[tuple[int, ...]]:
    """Shapes that give a value for each label, or for each of its dimensions."""
    if dim == 1 and (len(shape) < 2 or shape[1] > 1):
        return [shape]
    return [shape, (shape[0], *shape[2:]), (shape[0], 1, *shape[2:])]


def _kept(mask: Tensor, shape: torch.Size, dim: int) -> Tensor:
    return valid_labels(mask, shape, dim).reshape(-1).nonzero().squeeze(1)


def valid_labels(mask: Tensor, shape: torch.Size, dim: int) -> Tensor:
    """One flag for each label in a batch of `shape`, from a mask in any of the allowed shapes."""
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, true where the label is valid, not {mask.dtype}")
    if mask.shape not in _allowed(shape, dim):
        raise ValueError(
            f"mask has shape {list(mask.shape)} but target has shape {list(shape)}: "
            "give one value for each label"
        )
    return mask.all(dim=1) if dim > 1 and mask.shape == shape else mask
