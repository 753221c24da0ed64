"""A likelihood cut loose from the parameters at its row fields, and evaluated block by block."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bpd_models.backend import Likelihood, flatten, unflatten

# Rows in a block. A likelihood may hold a hundred numbers a row in each of its intermediates,
# which on a CPU should stay in cache.
_CPU_BLOCK, _GPU_BLOCK = 4096, 65536


class Rows:
    """`fields` [columns, n] stacks the row fields that depend on the parameters."""

    def __init__(self, likelihood: Likelihood, y: Tensor) -> None:
        self._y = y
        self._leaves, self._structure = flatten(likelihood)
        declared = _row_leaves(likelihood)
        # A row field may only be broadcast over the rows, as a noise of shape [1] or [D] is.
        per_row = {id(a) for a in declared if a.shape[:1] == y.shape[:1] and a.shape != y.shape[1:]}
        self._per_row = [i for i, leaf in enumerate(self._leaves) if id(leaf) in per_row]
        self._free = [i for i in self._per_row if self._leaves[i].requires_grad]
        columns = [self._leaves[i].reshape(len(y), -1).T for i in self._free]
        self.fields = torch.cat([y.new_empty((0, len(y)), dtype=torch.float64), *columns])

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """`block` for consecutive runs of rows."""
        size = _GPU_BLOCK if self._y.is_cuda else _CPU_BLOCK
        for start in range(0, len(self._y), size):
            yield self.block(slice(start, start + size))

    def block(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Some rows' fields as a new leaf, and those rows' negative log likelihood.

        The loss still depends on the parameters through whatever all rows share.
        """
        fields = self.fields.detach()[:, rows].requires_grad_()
        leaves = list(self._leaves)
        for i in self._per_row:
            leaves[i] = leaves[i].detach()[rows]
        widths = [math.prod(leaves[i].shape[1:]) for i in self._free]
        for i, columns in zip(self._free, fields.split(widths) if widths else (), strict=True):
            leaves[i] = columns.T.reshape(leaves[i].shape)
        return fields, -unflatten(self._structure, leaves).log_prob(self._y[rows]).sum()


def _row_leaves(node: Any) -> list[Tensor]:
    """The arrays in a likelihood's row fields, and in those of the likelihoods that it holds."""
    if isinstance(node, tuple):
        return [leaf for child in node for leaf in _row_leaves(child)]
    if not hasattr(node, "row_fields"):
        return []
    leaves: list[Tensor] = []
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        leaves += _row_leaves(value) or (flatten(value)[0] if field.name in node.row_fields else [])
    return leaves


def pull_back(
    output: Tensor,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None = None,
    *,
    differentiable: bool = False,
) -> tuple[Tensor, ...]:
    """A vector-Jacobian product that keeps the graph and is zero where nothing depends."""
    if not output.requires_grad:
        return tuple(torch.zeros_like(x) for x in inputs)
    return torch.autograd.grad(
        output,
        inputs,
        cotangent,
        retain_graph=True,
        create_graph=differentiable,
        materialize_grads=True,
    )
