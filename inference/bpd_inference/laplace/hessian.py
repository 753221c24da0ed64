"""The Hessian of the log joint in a few passes through the likelihood, and its factorisation.

Row i's loss depends on θ through its fields f_i(θ), a cheap map, and through a few shared entries
u of θ. With r and D the loss's first and second derivatives in (f, u), J = ∂(f, u)/∂θ and P the
negative log prior,

    H = ∇²(P + r·f) + Jᵀ D J.

The rows are independent, so D takes one pass for each column of f and each entry of u. All that
grows with the number of weights is batched products with the cheap map.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from bpd_inference.laplace.density import TorchDensity

# Directions are pushed through the cheap map in batches of about this many numbers.
_BATCH = 2**19
# The likelihood's third derivatives only correct the scales by a sum of leverages, which this
# many rows estimate far more precisely than the data determine the scales.
_THIRD_ORDER_ROWS = 2048
# Up to this many columns, elementwise products beat a batch of tiny matrix products.
_NARROW = 4
# Random directions for Hutchinson's estimate of a diagonal.
_PROBES = 64
# The scales are logarithms, and a standard deviation above 3 would be an artefact of a flat spot.
_LEAST_SCALE_PRECISION = 0.1


class _Derivatives(NamedTuple):
    """Of the loss, in c columns of fields over n rows and k shared entries."""

    slope: Tensor  # [c, n]
    fields: Tensor  # [c, c, n]
    mixed: Tensor  # [k, c, n]
    shared: Tensor  # [k, k]


class Expansion(Protocol):
    """F about one point: its `value`, `gradient`, and products with higher derivatives."""

    value: float
    gradient: Tensor

    def hessian_times(self, directions: Tensor) -> Tensor:
        """H v for each row v of `directions` [m, size]."""

    def trace_gradient(self, directions: Tensor) -> Tensor:
        """The gradient in θ of ½ Σ vᵀ H(θ) v over the rows v of `directions`.

        When Σ v vᵀ = H⁻¹, this is the gradient of ½ log det H.
        """


class RowExpansion:
    """An `Expansion` that uses the rows' independence."""

    def __init__(self, density: "TorchDensity", point: Tensor) -> None:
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
        products = []
        for batch in directions.split(self._batch):
            of_map, moved = self._push(batch, differentiable=False)
            on_fields, on_shared = self._curve(moved, batch[:, self._shared])
            (pulled,) = torch.vmap(self._pull)(on_fields)
            products.append((of_map + pulled).index_add(1, self._shared, on_shared))
        return torch.cat(products).detach()

    def trace_gradient(self, directions: Tensor) -> Tensor:
        gradient = torch.zeros_like(self._point)
        weights = _Derivatives(*map(torch.zeros_like, self._loss))
        for batch in directions.split(self._batch):
            of_map, moved = self._push(batch, differentiable=True)
            steps, shared = moved.detach(), batch[:, self._shared]
            trace = (of_map * batch).sum() / 2 + (moved * self._curve(steps, shared)[0]).sum()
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


def _row_moments(moved: Tensor) -> Tensor:
    """Σ a aᵀ [c, c, n] in each row, over movements a [m, c, n]."""
    if 0 < moved.shape[1] <= _NARROW:
        return torch.stack([(moved * column[:, None]).sum(0) for column in moved.unbind(1)])
    return torch.einsum("mjn,mcn->jcn", moved, moved)


def _stack(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.stack(list(parts)) if parts else like.new_zeros((0, *like.shape))


@dataclass(frozen=True, eq=False)
class Curvature:
    """A factor of the covariance of θ = (w, s), applied by `unwhiten`.

    `root` has rootᵀ root = H_ww⁻¹, and is a vector if that is taken as diagonal. `shift` [s, w] is
    the derivative of the weights' mode in the scales. `precision` [s, s] is the scales' curvature
    with the weights at that mode. `downhill` is a direction of negative curvature in w, if any.
    """

    root: Tensor
    half_log_det: float
    shift: Tensor
    precision: Tensor
    downhill: Tensor | None = None

    @property
    def is_diagonal(self) -> bool:
        """Whether correlations between the weights are ignored."""
        return self.root.ndim == 1

    @property
    def log_volume(self) -> float:
        """The log determinant of `unwhiten`."""
        return -self.half_log_det - float(self.scale_axes()[0].log().sum()) / 2

    def with_scale_curvature(self, extra: Tensor) -> "Curvature":
        """With more curvature [s, s] in the scales."""
        return replace(self, precision=self.precision + extra)

    def scale_axes(self) -> tuple[Tensor, Tensor]:
        """The scales' precisions [s], made positive, and their principal axes [s, s] as rows."""
        values, vectors = torch.linalg.eigh(self.precision)
        return values.abs().clamp(min=_LEAST_SCALE_PRECISION), vectors.T

    def follow(self, scales: Tensor) -> Tensor:
        """The step in θ that goes with a step [..., s] in the scales."""
        return torch.cat([scales @ self.shift, scales], dim=-1)

    def unwhiten(self, white: Tensor) -> Tensor:
        """Turn standard normal rows [..., size] into deviations of θ."""
        weights, scales = white.split([len(self.root), len(self.shift)], dim=-1)
        values, axes = self.scale_axes()
        # The symmetric root does not depend on the signs that the eigenvectors happen to get.
        along = self.follow(scales @ axes.T * values.rsqrt() @ axes)
        return along + self._pad(weights * self.root if self.is_diagonal else weights @ self.root)

    def solve_weights(self, gradient: Tensor) -> Tensor:
        """H_ww⁻¹ times a gradient: minus the Newton step, with the scales held fixed."""
        return self._pad(_solve(self.root, gradient[: len(self.root)]))

    def solve(self, gradient: Tensor) -> Tensor:
        """The covariance times a gradient."""
        values, axes = self.scale_axes()
        along = self.follow(self.along_scales(gradient) @ axes.T / values @ axes)
        return along + self.solve_weights(gradient)

    def along_scales(self, gradient: Tensor) -> Tensor:
        """A gradient in θ as a total derivative [s] in the scales."""
        return self.shift @ gradient[: len(self.root)] + gradient[len(self.root) :]

    def directions(self) -> Tensor:
        """Rows v [m, size] with Σ v vᵀ = H_ww⁻¹, on average if that is diagonal."""
        if self.is_diagonal:
            return self._pad(_probes(self.root) * self.root / _PROBES**0.5)
        return self._pad(self.root)

    def _pad(self, weights: Tensor) -> Tensor:
        return torch.nn.functional.pad(weights, (0, len(self.shift)))


def measure_curvature(expansion: Expansion, n_weights: int, *, dense: bool) -> Curvature:
    """Factor the Hessian, turning negative curvature positive so that Newton steps descend."""
    like = expansion.gradient
    n_scales = len(like) - n_weights
    if dense:
        hessian = expansion.hessian_times(torch.diag(torch.ones_like(like)))
        root, half_log_det, downhill = _dense_root(hessian[:n_weights, :n_weights])
        by_scale = hessian[n_weights:]
    else:
        probes = _probes(like[:n_weights])
        directions = torch.block_diag(probes, torch.diag(like.new_ones(n_scales)))
        products = expansion.hessian_times(directions)
        root, half_log_det, downhill = _diagonal_root(probes * products[:_PROBES, :n_weights])
        by_scale = products[_PROBES:]
    mixed = by_scale[:, :n_weights]
    shift = -_solve(root, mixed)
    precision = by_scale[:, n_weights:] + shift @ mixed.T
    if downhill is not None:
        downhill = torch.nn.functional.pad(downhill, (0, n_scales))
    return Curvature(root, float(half_log_det), shift, precision, downhill)


def _dense_root(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if not failed:
        identity = torch.diag(torch.ones_like(lower.diagonal()))
        root = torch.linalg.solve_triangular(lower, identity, upper=False)
        return root, lower.diagonal().log().sum(), None
    values, vectors = torch.linalg.eigh(hessian)
    values = values.abs().clamp(min=1e-12 * float(values.abs().max()) + 1e-12)
    root = vectors.T * values.rsqrt()[:, None]
    return root, values.log().sum() / 2, root[0]


def _diagonal_root(estimates: Tensor) -> tuple[Tensor, Tensor, None]:
    """From Hutchinson's estimates v ⊙ H v, never trusted below their own standard error."""
    diagonal = torch.maximum(estimates.mean(0).abs(), estimates.std(0) / _PROBES**0.5)
    return diagonal.rsqrt(), diagonal.log().sum() / 2, None


def _probes(weights: Tensor) -> Tensor:
    # The same signs every time, so that the estimated log determinant is a smooth function.
    return weights.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(weights))))


def _solve(root: Tensor, vectors: Tensor) -> Tensor:
    return vectors * root**2 if root.ndim == 1 else vectors @ root.T @ root
