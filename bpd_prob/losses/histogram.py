"""The histogram loss: Bayesian-PD with free-form evidence on cells, in place of the Gaussian."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.joint import Joint, Product
from bpd_models.likelihoods.soft_bins import CRPS_WEIGHT, POWER, SMOOTHING, SoftBins, cell_cuts
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import Binned, Independent, LabelPrior, to_numpy
from bpd_models.targets import Target, target_name
from bpd_prob.export import HistogramSummary
from bpd_prob.losses.calibration import HeldOutSample, fit_temperature
from bpd_prob.losses.checks import ScaleCheck, has_values
from bpd_prob.losses.fused.cells import FusedCells, cell_losses
from bpd_prob.losses.layout import (
    Reduction,
    check_reduction,
    valid_labels,
    without_autocast,
    working_dtype,
)
from bpd_prob.losses.regression import RegressionLoss
from bpd_prob.losses.shifted import OPS
from bpd_prob.losses.state import PriorState, widest_dtype


class HistogramLoss(RegressionLoss):
    """Cross-entropy and CRPS of softmax(evidence + log prior) against a smoothed label.

    The network has `n_outputs` outputs, which give the log evidence for the cells and atoms of
    `prior`. If its bins were stated, each output is one bin's log evidence. Otherwise the loss
    chooses the cells, and lets each output count towards its neighbours too. For vector labels
    `prior` is an `Independent` or a list, and each dimension has its own run of outputs.

    `smoothing` is the sd of the soft target, as a share of the labels. Labels are weighted by
    (balanced prior / training prior) to the `power`. `crps_weight` multiplies the CRPS. With all
    three at 0 this is the balanced softmax on the cells. `fused=False` is the slow reference.

    >>> prior = Binned([0, 1, 2], np.log([9, 1]))
    >>> loss = HistogramLoss(prior, smoothing=0, power=0, crps_weight=0)
    >>> round(loss(torch.zeros(1, loss.n_outputs), torch.tensor([1.5])).item(), 4)  # −log 0.1
    2.3026
    """

    def __init__(
        self,
        prior: LabelPrior | Sequence[LabelPrior],
        *,
        smoothing: float = SMOOTHING,
        power: float = POWER,
        crps_weight: float = CRPS_WEIGHT,
        reduction: Reduction = "mean",
        fused: bool = True,
    ) -> None:
        super().__init__()
        self.reduction, self.fused = check_reduction(reduction), fused
        parts = prior if isinstance(prior, list | tuple) else getattr(prior, "marginals", [prior])
        options = {"smoothing": smoothing, "power": power, "crps_weight": crps_weight}
        self.prior = PriorState(tuple(map(_as_binned, parts)), partial(_bins_of, **options))
        self.dim, self._scale_check = len(parts), ScaleCheck()

    @property
    def n_outputs(self) -> int:
        """The number of outputs that the network needs for each label."""
        return self._spans()[-1].stop

    def forward(
        self, pred: Tensor, target: Tensor, mask: Tensor | None = None, weight: Tensor | None = None
    ) -> Tensor:
        """The loss of outputs [B, n_outputs] or [B, n_outputs, H, W].

        Scalar labels are [B], [B, 1], [B, H, W] or [B, 1, H, W], and vectors [B, D] or
        [B, D, H, W]. `mask` is true where a label is valid. A `weight` for each label counts it
        that many times, so the mean divides by the sum of the weights.
        """
        outputs, labels, valid = self._arranged(pred, target, mask)
        has_data, compiling = has_values(pred), torch.compiler.is_compiling()
        if has_data:
            self._observe(pred, target, mask)
        if has_data and not compiling and not self._scale_check.done:
            rows = labels.movedim(1, -1)
            if len(rows := rows.flatten(0, 1) if valid is None else rows[valid]):
                self._scale_check.observe(rows, self._training_prior())
        dtype, device = working_dtype(pred, target), pred.device
        fuse = self.fused and has_data and not compiling
        losses = torch.zeros((), dtype=dtype, device=device)
        heads = self.prior.constants.on(device, widest_dtype(device))
        for bins, span, y in zip(heads, self._spans(), labels.unbind(1), strict=True):
            cell = bins.cell(OPS, y.to(bins.cuts.dtype).contiguous())
            head = outputs if self.dim == 1 else outputs[:, span]
            with without_autocast(device):
                found = (FusedCells.apply if fuse else cell_losses)(head, cell, valid, bins, dtype)
            # A missing label that no mask covers gives NaN, as it does in `MSELoss`.
            losses = losses + found.where(y.isfinite(), torch.nan)
        losses = losses if valid is None else losses.where(valid, 0.0)
        shape = target.shape if self.dim == 1 else (len(pred), *pred.shape[2:])
        counts = torch.ones_like(losses) if valid is None else valid.to(dtype)
        if weight is not None:
            if weight.shape not in (shape, (len(pred), *pred.shape[2:])):
                raise ValueError(f"weight has shape {list(weight.shape)}, but needs {list(shape)}")
            counts = weight.reshape(losses.shape).to(dtype).where(counts > 0, 0.0)
            losses = losses * counts
        if self.reduction != "mean":
            return losses.reshape(shape) if self.reduction == "none" else losses.sum()
        total = counts.sum()
        return losses.sum() / total.where(total > 0, 1.0)

    def predict_dist(
        self,
        pred: Any,
        *,
        target: Any = "balanced",
        bounds: Any = None,
        label_scale: str = "linear",
    ) -> Predictive:
        """The distribution of the labels under a `target` prior, from outputs [n, n_outputs].

        `target` is "balanced", "train" or a label prior. Beyond the outermost cells the evidence
        stays that of those cells, so it cannot extrapolate.
        """
        outputs = to_numpy(pred)
        if outputs.ndim != 2 or outputs.shape[1] != self.n_outputs or not len(outputs):
            raise ValueError(
                f"pred has shape {outputs.shape}, but predict_dist needs [n, {self.n_outputs}]: "
                "flatten per-pixel outputs, as in pred.movedim(1, -1)[mask]"
            )
        if not np.isfinite(outputs).all():
            raise ValueError("pred must be finite: check that training converged")
        parts = [
            Predictive.from_cells(prior, cuts, outputs[:, span] @ matrix)
            for prior, cuts, span, matrix in self._heads(target, bounds, label_scale)
        ]
        dist = parts[0]
        if self.dim > 1:
            shift, scale = np.transpose([(part.shift, part.scale) for part in parts])
            dist = Predictive(partial(_side_by_side, parts), dist.index, shift, scale)
        dist = replace(dist, target=target_name(target))
        return dist if self.calibrated else self._with_warning(dist)

    def to_module(
        self,
        *,
        target: Any = "balanced",
        bounds: Any = None,
        label_scale: str = "linear",
        level: float = 0.9,
    ) -> nn.Module:
        """A plain module from the outputs to "mean", "median", "lower" and "upper".

        It is a snapshot of `predict_dist`, for `torch.export`, ONNX and `torch.compile`.
        """
        if not self.calibrated:
            self._warn()
        return HistogramSummary(self._heads(target, bounds, label_scale), level)

    @property
    def _bins(self) -> tuple[SoftBins, ...]:
        return self.prior.constants.host

    def _spans(self) -> list[slice]:
        sizes = [bins.n_outputs for bins in self.prior.constants.tensors]
        return [slice(sum(sizes[:d]), sum(sizes[: d + 1])) for d in range(self.dim)]

    def _training_prior(self) -> LabelPrior:
        return self.prior.priors[0] if self.dim == 1 else Independent(self.prior.priors)

    def _heads(
        self, target: Any, bounds: Any, label_scale: str
    ) -> list[tuple[Any, np.ndarray, slice, np.ndarray]]:
        """Each dimension's target prior, cuts, outputs, and the matrix from those to evidence."""
        targets = Target.of(self._training_prior(), bounds=bounds, label_scale=label_scale)
        priors = targets.proper(target).marginals
        fitted = self._calibration()
        temperatures = np.ones(self.dim) if fitted is None else fitted
        columns = zip(priors, self._bins, self._spans(), temperatures, strict=True)
        return [
            (prior, bins.cuts, span, bins.log_evidence(np.eye(bins.n_outputs)) / temperature)
            for prior, bins, span, temperature in columns
        ]

    def _arranged(
        self, pred: Tensor, target: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Outputs [B, n_outputs, P], labels [B, D, P] and valid flags [B, P], for P pixels."""
        if pred.ndim < 2 or pred.shape[1] != self.n_outputs:
            raise ValueError(
                f"this loss needs {self.n_outputs} outputs (loss.n_outputs) on axis 1, but pred "
                f"has shape {list(pred.shape)}"
            )
        size, pixels = len(pred), pred.shape[2:]
        shape = torch.Size([size, self.dim, *pixels])
        if target.shape != shape and (self.dim > 1 or target.shape != (size, *pixels)):
            raise ValueError(
                f"outputs of shape {list(pred.shape)} need labels of shape {list(shape)}, "
                f"not {list(target.shape)}"
            )
        count = pred[:, :1].flatten(1).shape[1]
        valid = None if mask is None else valid_labels(mask, shape, self.dim).reshape(size, count)
        labels = target.detach().reshape(size, self.dim, count)
        return pred.reshape(size, self.n_outputs, count), labels, valid

    def _add_held_out(
        self, sample: HeldOutSample, pred: Tensor, target: Tensor, mask: Tensor | None = None
    ) -> None:
        outputs, labels, valid = self._arranged(pred.detach(), target, mask)
        count, dtype = labels.shape[2], working_dtype(pred, target)

        def take(chosen: Tensor) -> Tensor:
            parts = [part[chosen // count, :, chosen % count] for part in (outputs, labels)]
            return torch.cat([part.to(dtype) for part in parts], dim=1)

        sample.add(len(pred) * count, take, None if valid is None else valid.flatten(), pred.device)

    def _fit(self, rows: np.ndarray) -> np.ndarray:
        heads = zip(self._bins, self._spans(), rows[:, self.n_outputs :].T, strict=True)
        return np.array(
            [fit_temperature(b.log_evidence(rows[:, s]), y, b.cuts) for b, s, y in heads]
        )


def _as_binned(prior: Any) -> Binned:
    """A `Binned` that gives the same cells as `prior`, so that one kind is saved and loaded."""
    cell_cuts(prior)
    if isinstance(prior, Binned):
        return prior
    cells = prior.to_binned()
    return (
        replace(cells, extent=cells.quantile([1e-4, 1 - 1e-4])) if cells.extent is None else cells
    )


def _bins_of(*priors: Binned, **options: float) -> tuple[SoftBins, ...]:
    return tuple(SoftBins.of(prior, **options) for prior in priors)


def _side_by_side(parts: list[Predictive], rows: slice) -> Distribution:
    return Joint(NUMPY, tuple(cast(Product, part.likelihood(rows)) for part in parts))
