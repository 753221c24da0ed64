"""What GAI, BMC and BNI share: the shifted likelihood as a loss, and how it is summed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bpd_models.backend import Ops, torch_ops
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.losses import log_evidence, log_prior_integral, noise_family
from bpd_models.priors import LabelPrior, to_numpy
from bpd_prob.losses.checks import OptimiserCheck, ScaleCheck, has_values
from bpd_prob.losses.fused.node import EvidenceTerm, Fused, Linearised
from bpd_prob.losses.layout import (
    Layout,
    Reduction,
    check_reduction,
    reduce,
    without_autocast,
    working_dtype,
)
from bpd_prob.losses.regression import LocationLoss
from bpd_prob.losses.state import NoiseScale, PriorState, widest_dtype

OPS = torch_ops()
FamilyName = Literal["gaussian", "laplace"]
# Past this many terms, the fused sums repay a wait for the GPU or a break in a compiled graph.
_LARGE = 2**24
# The most terms that autograd may keep for the backward pass; more are recomputed in blocks.
_KEPT = 2**21


def _tail_polynomial() -> list[float]:
    """log P(Z > z) + z²/2 − log t as a polynomial in 2t − 1, where t = 3 / (3 + z)."""

    def remainder(u: np.ndarray) -> np.ndarray:
        t = (u + 1) / 2
        return np.log(special.erfcx((3 / t - 3) / math.sqrt(2)) / (2 * t))

    return list(map(float, Chebyshev.interpolate(remainder, 12).convert(kind=Polynomial).coef))


_TAIL = _tail_polynomial()


def _log_ndtr(x: Tensor) -> Tensor:
    """log Φ(x) for x ≤ 0 to single precision, from elementary operations."""
    t = 3 / (3 - x)
    u, total = 2 * t - 1, torch.zeros_like(x)
    for coefficient in reversed(_TAIL):
        total = total * u + coefficient
    return total + t.log() - 0.5 * x * x


_PORTABLE_OPS = replace(OPS, log_ndtr=_log_ndtr)


def _ops_for(values: Tensor) -> Ops:
    """torch's functions. A device without float64 also lacks some of the special ones."""
    return OPS if values.dtype == torch.float64 else _PORTABLE_OPS


class Normaliser(Protocol):
    """log Z = log ∫ evidence(y; loc, scale) prior(y) dy, for one representation of the prior."""

    @property
    def labels(self) -> Tensor | None:
        """The labels [B, D] that stand for the prior, if any do."""

    def width(self, scale_shape: torch.Size) -> int:
        """The number of terms that `exact` holds for each row."""

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        """log Z [n] by the shared likelihood term: `loc` [n, D], `scale` [(n,) 1 or D]."""

    def fuses(self, rows: int) -> bool:
        """Whether `slopes` is the better way for so many rows."""

    def slopes(self, loc: Any, scale: float) -> Callable[[Any], Any]:
        """What gives value, slope and spread for rows of `loc`, an array [n] or a tensor [n, D]."""


@dataclass(frozen=True)
class PriorNormaliser:
    """What the normalisers of a stated prior share."""

    prior: PriorState
    family: Family
    device: torch.device

    labels: ClassVar[None] = None

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        centre, prior = self.prior.constants.on(loc.device, loc.dtype)
        return log_prior_integral(_ops_for(loc), self.family, loc - centre, scale, prior)


class ShiftedLoss(LocationLoss):
    """−log evidence(target; pred, σ) + log ∫ evidence(y; pred, σ) prior(y) dy.

    `pred` is the centre of the evidence, which is the prediction under a flat label prior.
    """

    def __init__(
        self,
        dim: int | None,
        noise: np.ndarray,
        learn_noise: bool,
        family: FamilyName,
        mse_scale: bool,
        reduction: Reduction,
        fused: bool,
    ) -> None:
        super().__init__()
        self.dim, self.mse_scale, self.fused = dim, mse_scale, fused
        self.family, self._scale_per_sd = noise_family(family)
        self.reduction = check_reduction(reduction)
        self.noise_scale = NoiseScale(noise, learn_noise)
        self._optimiser_check, self._scale_check = OptimiserCheck(), ScaleCheck()

    @property
    def noise(self) -> Tensor:
        """The σ that training uses, an sd in the labels' units: 0-dimensional, or [D]."""
        return self._current_noise().detach().squeeze()

    def forward(
        self, pred: Tensor, target: Tensor, mask: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """The loss of `pred` and `target`, both [B], [B, D] or per-pixel [B, D, H, W].

        `mask` is true where a label is valid. `noise` is a standard deviation for each label (or
        each of its dimensions) that the network predicts, in place of the loss's own.
        """
        layout = Layout.of(pred, target, mask, self.dim)
        dtype, compiling = working_dtype(pred, target), torch.compiler.is_compiling()
        has_data = has_values(pred)
        if has_data:
            self._observe(pred, target, mask, noise)
        pred, target = layout.rows(pred).to(dtype), layout.rows(target).to(dtype)
        noise = None if noise is None else layout.noise_rows(noise)
        rows = pred.numel() // layout.dim
        if rows and has_data and not compiling:
            self._check(pred, target, noise, layout.dim)
        normaliser = self._normaliser(target, layout.dim, has_data)
        if rows:
            scale_shape = (self.noise_scale.log_factor if noise is None else noise).shape
            large = rows * normaliser.width(scale_shape) > _LARGE
            quick = has_data and (large or (pred.is_cpu and not compiling))
            fuse = self.fused and quick and scale_shape == (1,) and normaliser.fuses(rows)
            compute = self._fused if fuse else partial(self._exact, noise=noise)
            compute = torch.compiler.disable(compute) if compiling and large else compute
            loss = compute(normaliser, pred, target, layout.dim)
        else:
            log_factor = self.noise_scale.log_factor.to(pred)
            # Every parameter must get a gradient, or the other ranks wait for it.
            loss = reduce(pred.reshape(0) + log_factor.sum(), self.reduction)
        return layout.restore(loss) if self.reduction == "none" else loss

    def _normaliser(self, target: Tensor, dim: int, has_data: bool) -> Normaliser:
        raise NotImplementedError

    def _stated_prior(self) -> LabelPrior | None:
        return self._training_prior()

    def _current_noise(self) -> Tensor:
        return self.noise_scale(self.noise_scale.log_factor.device)

    def _training_sd(self) -> np.ndarray:
        return to_numpy(self._current_noise())

    def _check(self, pred: Tensor, target: Tensor, noise: Tensor | None, dim: int) -> None:
        if not self._scale_check.done:
            if noise is not None and not (noise > 0).all():
                raise ValueError("noise must be positive: pass the network's output through exp")
            self._scale_check.observe(target.reshape(-1, dim), self._stated_prior())
        if not self._optimiser_check.done and self.training and noise is None:
            self._optimiser_check.observe(pred, self.noise_scale.log_factor)

    def _factor(self, scale: Any, dim: int) -> Any:
        """What gives the evidence term the gradient of `MSELoss`, or of `L1Loss`."""
        return (2 * scale**2 if self.family == GAUSSIAN else scale) / dim

    def _exact(
        self, normaliser: Normaliser, pred: Tensor, target: Tensor, dim: int, noise: Tensor | None
    ) -> Tensor:
        """Autograd through the shared term. It takes float64 where the device has it."""
        device, dtype = pred.device, widest_dtype(pred.device)
        loc, labels = pred.reshape(-1, dim).to(dtype), target.reshape(-1, dim)
        sd = self.noise_scale(device, normaliser.labels) if noise is None else noise.to(dtype)
        factor = None
        if self.mse_scale:
            factor = self._factor(sd.detach() * self._scale_per_sd, dim).mean()
            sd = self.noise_scale(device, normaliser.labels, factor) if noise is None else sd
        scale = sd * self._scale_per_sd
        with without_autocast(device):
            log_z = _in_blocks(normaliser.exact, loc, scale, normaliser.width(scale.shape))
        loss = reduce(log_z - log_evidence(OPS, self.family, loc, scale, labels), self.reduction)
        return (loss if factor is None else loss * factor).to(pred.dtype)

    def _fused(self, normaliser: Normaliser, pred: Tensor, target: Tensor, dim: int) -> Tensor:
        noise_scale = self.noise_scale
        scale = noise_scale.item(normaliser.labels) * self._scale_per_sd
        factor = self._factor(scale, dim) if self.mse_scale else 1.0
        evidence = EvidenceTerm(self.family, scale, self.reduction, factor)
        if dim > 1:
            found = evidence.on_vectors(normaliser.slopes(pred, scale), pred, target)
        else:
            loc, labels = pred.numpy(force=True).ravel(), target.numpy(force=True).ravel()
            # A diverged network gives NaN, as it does in torch: without a warning.
            with np.errstate(all="ignore"):
                found = evidence.on_scalars(normaliser.slopes(loc, scale), loc, labels)
            found = found if pred.is_cpu else Linearised(*(part.to(pred) for part in found))
        exact = partial(self._exact, normaliser, pred, target, dim, None)
        return Fused.apply(pred, noise_scale.log_factor, found, exact)


def _in_blocks(
    term: Callable[[Tensor, Tensor], Tensor], loc: Tensor, scale: Tensor, width: int
) -> Tensor:
    step = max((_KEPT if loc.is_cpu else _LARGE) // width, 1)
    if len(loc) <= step:
        return term(loc, scale)
    blocks = loc.split(step)
    scales = scale.split(step) if scale.ndim == 2 else [scale] * len(blocks)
    recompute = partial(checkpoint, term, use_reentrant=False, preserve_rng_state=False)
    return torch.cat(list(map(recompute, blocks, scales)))
