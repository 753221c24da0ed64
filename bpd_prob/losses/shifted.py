"""What GAI, BMC and BNI share: the shifted likelihood as a loss, and how it is summed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bpd_models.backend import torch_ops
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE
from bpd_models.predictive import Predictive
from bpd_models.priors import LabelPrior, to_numpy
from bpd_prob.losses.checks import OptimiserCheck, ScaleCheck
from bpd_prob.losses.fused.node import EvidenceTerm, Fused, Linearised
from bpd_prob.losses.layout import Layout, Reduction, check_reduction, reduce, working_dtype
from bpd_prob.losses.prediction import predictive
from bpd_prob.losses.state import NoiseScale

OPS = torch_ops()
FamilyName = Literal["gaussian", "laplace"]
# Each family with its scale parameter for a standard deviation of one.
_FAMILIES = {"gaussian": (GAUSSIAN, 1.0), "laplace": (LAPLACE, math.sqrt(0.5))}
# Past this many terms, the fused sums repay a wait for the GPU or a break in a compiled graph.
_LARGE = 2**24
# The most terms that autograd may keep for the backward pass; more are recomputed in blocks.
_KEPT = 2**21


class Normaliser(Protocol):
    """log Z = log ∫ evidence(y; loc, scale) prior(y) dy, for one representation of the prior."""

    @property
    def labels(self) -> Tensor | None:
        """The labels [B, D] that stand for the prior, if any do."""

    def width(self, scale_shape: torch.Size) -> int:
        """The number of terms that `exact` holds for each row."""

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        """log Z [n] by the shared likelihood term: float64 `loc` [n, D], `scale` [(n,) 1 or D]."""

    def fuses(self, rows: int) -> bool:
        """Whether `slopes` is the better way for so many rows."""

    def slopes(self, loc: Any, scale: float) -> Callable[[Any], Any]:
        """What gives value, slope and spread for rows of `loc`, an array [n] or a tensor [n, D]."""


class ShiftedLoss(nn.Module):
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
        if family not in _FAMILIES:
            raise ValueError(f"family must be 'gaussian' or 'laplace', not {family!r}")
        self.dim, self.mse_scale, self.fused = dim, mse_scale, fused
        self.family, self._scale_per_sd = _FAMILIES[family]
        self.reduction = check_reduction(reduction)
        self.noise_scale = NoiseScale(noise, learn_noise)
        self._optimiser_check, self._scale_check = OptimiserCheck(), ScaleCheck()

    @property
    def noise(self) -> Tensor:
        """The current standard deviation σ in the labels' units: 0-dimensional, or [D]."""
        return self._current_noise().detach().squeeze()

    def forward(
        self, pred: Tensor, target: Tensor, mask: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """The loss of `pred` and `target`, both [B], [B, D] or per-pixel [B, D, H, W].

        `mask` is true where a label is valid. `noise` is a standard deviation for each label (or
        each of its dimensions) that the network predicts, in place of the loss's own.
        """
        layout = Layout.of(pred, target, mask, self.dim)
        dtype = working_dtype(pred, target)
        pred, target = layout.rows(pred).to(dtype), layout.rows(target).to(dtype)
        noise = None if noise is None else layout.noise_rows(noise)
        rows, compiling = pred.numel() // layout.dim, torch.compiler.is_compiling()
        # Neither a compiler nor torch.func lets the values of a tensor be read.
        transformed = not compiling and torch._C._are_functorch_transforms_active()
        if rows and not (compiling or transformed):
            self._check(pred, target, noise, layout.dim)
        normaliser = self._normaliser(target, layout.dim)
        if rows:
            scale_shape = (self.noise_scale.log_factor if noise is None else noise).shape
            large = rows * normaliser.width(scale_shape) > _LARGE
            quick = not transformed and (large or (pred.is_cpu and not compiling))
            fuse = self.fused and quick and scale_shape == (1,) and normaliser.fuses(rows)
            compute = self._fused if fuse else partial(self._exact, noise=noise)
            compute = torch.compiler.disable(compute) if compiling and large else compute
            loss = compute(normaliser, pred, target, layout.dim)
        else:
            # Every parameter must get a gradient, or the other ranks wait for it.
            loss = reduce(pred.reshape(0) + self.noise_scale.log_factor.sum(), self.reduction)
        return layout.restore(loss) if self.reduction == "none" else loss

    def predict_dist(
        self, pred: Any, *, target: Any = "balanced", bounds: Any = None, noise: Any = None
    ) -> Predictive:
        """The distribution of the labels under a `target` prior (Eq. 2.5): evidence × target.

        `pred` is the network's output, [n] or [n, D]. `target` is "balanced" (flat, within any
        `bounds`), "train" or a label prior. `noise` is the network's own, if it predicts one.
        """
        sd = to_numpy(self.noise if noise is None else noise)
        if isinstance(target, str) and target == "train":
            target = self._training_prior()
        loc, scale = to_numpy(pred), sd * self._scale_per_sd
        return predictive(loc, scale, noise is not None, self.dim, self.family, target, bounds)

    def _normaliser(self, target: Tensor, dim: int) -> Normaliser:
        raise NotImplementedError

    def _training_prior(self) -> LabelPrior:
        raise NotImplementedError

    def _stated_prior(self) -> LabelPrior | None:
        return self._training_prior()

    def _current_noise(self) -> Tensor:
        return self.noise_scale()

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
        """Autograd through the shared term. float64 is safe in any units and under autocast."""
        loc, labels = pred.reshape(-1, dim).double(), target.reshape(-1, dim)
        sd = self.noise_scale(normaliser.labels) if noise is None else noise.double()
        factor = None
        if self.mse_scale:
            factor = self._factor(sd.detach() * self._scale_per_sd, dim).mean()
            sd = self.noise_scale(normaliser.labels, factor) if noise is None else sd
        scale = sd * self._scale_per_sd
        log_evidence = self.family.log_pdf(OPS, (labels - loc) / scale) - scale.log()
        log_z = _in_blocks(normaliser.exact, loc, scale, normaliser.width(scale.shape))
        loss = reduce(log_z - log_evidence.sum(dim=1), self.reduction)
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
            found = found if pred.is_cpu else Linearised(*(part.to(pred.device) for part in found))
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
