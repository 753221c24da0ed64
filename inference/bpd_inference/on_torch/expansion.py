"""Second and third derivatives of the log joint, in a few passes through the likelihood.

Row i's loss depends on θ through its fields f_i(θ), a cheap map, and through a few shared entries
u of θ. With r and D the loss's first and second derivatives in (f, u), J = ∂(f, u)/∂θ and P the
negative log prior,

    H = ∇²(P + r·f) + Jᵀ D J.

The rows are independent, so D takes one pass for each column of f and each entry of u. All that
grows with the number of weights is batched products with the cheap map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bpd_inference.on_torch.density import Density
from bpd_inference.on_torch.rows import pull_back

# Directions are pushed through the cheap map in batches of about this many numbers.
_BATCH = 2**19
# The likelihood's third derivatives only correct the scales by a sum of leverages, which this
# many rows estimate far more precisely than the data determine the scales.
_THIRD_ORDER_ROWS = 2048
# Up to this many columns, elementwise products beat a batch of tiny matrix products.
_NARROW = 4


class _Derivatives(NamedTuple):
    """Of the loss, in c columns of fields over n rows and k shared entries."""

    slope: Tensor  # [c, n]
    fields: Tensor  # [c, c, n]
    mixed: Tensor  # [k, c, n]
    shared: Tensor  # [k, k]


class Expansion:
    """F about one point: its `value`, `gradient`, and products with higher derivatives."""

    def __init__(self, density: Density, point: Tensor) -> None:
        self._shared = density.shared
        self._point = point = point.detach().requires_grad_()
        penalty, self._rows = density.evaluate(point)
        value, direct, blocks = penalty.detach(), torch.zeros_like(point), []
        for fields, loss in self._rows.blocks():
            gradient, block = self._differentiate(fields, loss, differentiable=False)
            value, direct = value + loss.detach(), direct + gradient.detach()
            blocks.append([part.detach() for part in block])
        *per_row, shared = zip(*blocks, strict=True)
        parts = [*(torch.cat(part, dim=-1) for part in per_row), torch.stack(shared).sum(0)]
        self._loss = _Derivatives(*parts)
        self._slope = self._loss.slope.clone().requires_grad_()
        linearised = penalty + (self._slope * self._rows.fields).sum()
        (self._indirect,) = pull_back(linearised, [point], differentiable=True)
        self._batch = max(8, _BATCH // max(self._slope.numel(), len(point)))
        self.value = float(value)
        self.gradient = direct + self._indirect.detach()

    def hessian_times(self, directions: Tensor) -> Tensor:
        """H v for each row v of `directions` [m, size]."""
        products = []
        for batch in directions.split(self._batch):
            bent, moved = self._push(batch, differentiable=False)
            on_fields, on_shared = self._curve(moved, batch[:, self._shared])
            (pulled,) = torch.vmap(self._pull)(on_fields)
            products.append((bent + pulled).index_add(1, self._shared, on_shared))
        return torch.cat(products).detach()

    def trace_gradient(self, directions: Tensor) -> Tensor:
        """The gradient in θ of ½ Σ vᵀ H(θ) v over the rows v of `directions`.

        When Σ v vᵀ = H⁻¹, this is the gradient of ½ log det H.
        """
        gradient = torch.zeros_like(self._point)
        weights = _Derivatives(*map(torch.zeros_like, self._loss))
        for batch in directions.split(self._batch):
            bent, moved = self._push(batch, differentiable=True)
            steps, shared = moved.detach(), batch[:, self._shared]
            trace = (bent * batch).sum() / 2 + (moved * self._curve(steps, shared)[0]).sum()
            through_map, through_slope = pull_back(trace, [self._point, self._slope])
            gradient += through_map
            weights.slope.add_(through_slope)
            weights.fields.add_(_row_moments(steps) / 2)
            weights.mixed.add_(torch.tensordot(shared.T, steps, 1))
            weights.shared.add_(shared.T @ shared / 2)
        return gradient + self._through_likelihood(weights)

    def _differentiate(
        self, fields: Tensor, loss: Tensor, *, differentiable: bool
    ) -> tuple[Tensor, _Derivatives]:
        inputs = [fields, self._point]
        slope, direct = pull_back(loss, inputs, differentiable=True)
        by_column = [
            pull_back(total, [fields], differentiable=differentiable)[0] for total in slope.sum(1)
        ]
        by_shared = [
            pull_back(entry, inputs, differentiable=differentiable)
            for entry in direct[self._shared]
        ]
        return direct, _Derivatives(
            slope,
            _stack(by_column, fields),
            _stack([on_fields for on_fields, _ in by_shared], fields),
            _stack([on_point for _, on_point in by_shared], self._point)[:, self._shared],
        )

    def _push(self, directions: Tensor, *, differentiable: bool) -> tuple[Tensor, ...]:
        """∇²(P + r·f) v [m, size] and the fields' movement J v [m, c, n]."""
        inputs = [self._point, self._slope]
        return torch.vmap(
            lambda v: pull_back(self._indirect, inputs, v, differentiable=differentiable)
        )(directions)

    def _pull(self, cotangent: Tensor) -> tuple[Tensor, ...]:
        return pull_back(self._rows.fields, [self._point], cotangent)

    def _curve(self, moved: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """D times movements of the fields [m, c, n] and of the shared entries [m, k]."""
        loss = self._loss
        on_fields = torch.tensordot(shared, loss.mixed, 1)
        if len(loss.fields) > _NARROW:
            on_fields += torch.einsum("mjn,jcn->mcn", moved, loss.fields)
        else:
            for j, column in enumerate(loss.fields):
                on_fields.addcmul_(moved[:, j, None], column)
        return on_fields, moved.flatten(1) @ loss.mixed.flatten(1).T + shared @ loss.shared

    def _through_likelihood(self, weights: _Derivatives) -> Tensor:
        """The gradient in θ of the loss's derivatives, summed with the given weights."""
        n = weights.slope.shape[1]
        count = min(n, _THIRD_ORDER_ROWS)
        # Even steps through the rows in order of leverage: stratified, and blind to row order.
        leverage = (weights.fields * self._loss.fields).sum((0, 1))
        ranks = (2 * torch.arange(count, device=leverage.device) + 1) * n // (2 * count)
        rows = leverage.argsort(stable=True)[ranks]
        fields, loss = self._rows.block(rows)
        _, derivatives = self._differentiate(fields, loss, differentiable=True)
        total = (derivatives.shared * weights.shared).sum()
        for derivative, weight in zip(derivatives[:3], weights[:3], strict=True):
            total = total + (derivative * weight[..., rows]).sum()
        on_fields, direct = pull_back(total * n / count, [fields, self._point])
        return direct + self._pull(torch.zeros_like(weights.slope).index_add(1, rows, on_fields))[0]


def _row_moments(moved: Tensor) -> Tensor:
    """Σ a aᵀ [c, c, n] in each row, over movements a [m, c, n]."""
    if 0 < moved.shape[1] <= _NARROW:
        return torch.stack([(moved * column[:, None]).sum(0) for column in moved.unbind(1)])
    return torch.einsum("mjn,mcn->jcn", moved, moved)


def _stack(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.stack(list(parts)) if parts else like.new_zeros((0, *like.shape))
