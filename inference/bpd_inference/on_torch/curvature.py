"""The Hessian as a Gaussian: weights given scales, and then the scales."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bpd_inference.on_torch.expansion import Expansion
from bpd_inference.on_torch.noise import Noise

_PROBES = 64
# The scales are logarithms, and a standard deviation above 3 would be an artefact of a flat spot.
_LEAST_SCALE_PRECISION = 0.1


@dataclass(frozen=True, eq=False)
class Curvature:
    """A factor of the covariance of θ = (w, s), applied by `colour`.

    `root` has rootᵀ root = H_ww⁻¹, and is a vector if that is taken as diagonal. `shift` [s, w] is
    how the weights' mode follows the scales. `precision` [s, s] is the scales' curvature once it
    has followed. `downhill` is a direction of negative curvature in w, if there is one.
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

    def bent(self, extra: Tensor) -> "Curvature":
        """With more curvature [s, s] in the scales."""
        return replace(self, precision=self.precision + extra)

    def scale_axes(self) -> tuple[Tensor, Tensor]:
        """The scales' precisions [s], made positive, and their principal axes [s, s] as rows."""
        values, vectors = torch.linalg.eigh(self.precision)
        return values.abs().clamp(min=_LEAST_SCALE_PRECISION), vectors.T

    def follow(self, scales: Tensor) -> Tensor:
        """The step in θ that goes with a step [..., s] in the scales."""
        return torch.cat([scales @ self.shift, scales], dim=-1)

    def colour(self, white: Tensor) -> Tensor:
        """Turn standard normal rows [..., size] into deviations of θ."""
        weights, scales = white.split([len(self.root), len(self.shift)], dim=-1)
        values, axes = self.scale_axes()
        # The symmetric root does not depend on the signs that the eigenvectors happen to get.
        along = self.follow(scales @ axes.T * values.rsqrt() @ axes)
        return along + self._pad(weights * self.root if self.is_diagonal else weights @ self.root)

    def solve_weights(self, gradient: Tensor) -> Tensor:
        """The Newton step's negative, with the scales held."""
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
    # The same signs every time, so that the estimated evidence is a smooth function.
    return Noise(0, weights).signs(_PROBES, len(weights))


def _solve(root: Tensor, vectors: Tensor) -> Tensor:
    return vectors * root**2 if root.ndim == 1 else vectors @ root.T @ root
