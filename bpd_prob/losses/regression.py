"""What every regression loss offers after training: calibration, predictions and export."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bpd_models.backend import Array
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.losses import shifted_predictive
from bpd_models.predictive import Predictive, Summary
from bpd_models.priors import LabelPrior, to_numpy
from bpd_models.targets import Target, target_name
from bpd_prob.export import evidence_module
from bpd_prob.losses.calibration import FEWEST_LABELS, HeldOutSample, fit_line_and_scale
from bpd_prob.losses.checks import LossWarning
from bpd_prob.losses.layout import Layout, working_dtype
from bpd_prob.losses.state import Arrays, HostModule, tensor_of, widest_dtype

# Held-out labels that are kept, which settle a 90% interval's coverage to under one point.
_SAMPLE_SIZE = 2048


class _WarnOnce:
    def __init__(self) -> None:
        self.done = False

    def __call__(self, stacklevel: int = 4) -> None:
        if not self.done:
            self.done = True
            warnings.warn(
                "these intervals rest on training residuals, and are too narrow if the network "
                "overfits: call loss.calibrate(pred, y) on held-out data, or call the loss on "
                "validation batches after loss.eval()",
                LossWarning,
                stacklevel=stacklevel,
            )


@dataclass(frozen=True, eq=False, repr=False)
class _Uncalibrated(Predictive):
    """A `Predictive` that warns when it is asked for limits."""

    warn: Callable[[int], None] = field(kw_only=True)

    def _summary(self, levels: Array, tolerance: float, with_bounds: bool = False) -> Summary:
        if np.any(levels != 0.5):
            self.warn(5)
        return super()._summary(levels, tolerance, with_bounds)


class RegressionLoss(HostModule):
    """A loss that calibrates itself on the labels that it sees in `eval()` mode.

    It keeps a sample of the latest validation pass, and fits to it when the result is first needed.
    Only the fitted numbers go into `state_dict()`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sample = HeldOutSample(_SAMPLE_SIZE)
        self._fitted: np.ndarray | None = None
        self._is_pending = self._is_explicit = self._is_outdated = self._has_trained = False
        self._warn = _WarnOnce()

    @property
    def calibrated(self) -> bool:
        """Whether predictions use held-out labels, from `calibrate` or from a validation pass."""
        return self._calibration() is not None

    def calibrate(self, pred: Any, target: Any, mask: Any = None, **inputs: Any) -> Self:
        """Fit predictions to held-out labels, given as to the loss itself or as arrays.

        Training is not affected. The result stands, whatever is evaluated, until training resumes.
        """
        pred, target = _as_tensor(pred), _as_tensor(target)
        inputs = {name: _as_tensor(value) for name, value in inputs.items() if value is not None}
        mask = None if mask is None else _as_tensor(mask) != 0
        sample = HeldOutSample(4 * _SAMPLE_SIZE)
        self._add_held_out(sample, pred, target, mask, **inputs)
        if mask is None and not (pred.isfinite().all() and target.isfinite().all()):
            raise ValueError("pred and target must be finite: pass mask=, true where they are")
        if len(rows := sample.rows()) < FEWEST_LABELS:
            raise ValueError(
                f"calibrate needs at least {FEWEST_LABELS} held-out labels, and got {len(rows)}: "
                "a few hundred give reliable intervals"
            )
        self._forget(self._fit(rows))
        self._is_explicit = True
        return self

    def train(self, mode: bool = True) -> Self:
        self._is_outdated |= mode
        self._sample.start_pass()
        return super().train(mode)

    def _add_held_out(self, sample: HeldOutSample, *batch: Any, **inputs: Any) -> None:
        """Offer a batch to the sample, as rows that `_fit` understands."""
        raise NotImplementedError

    def _fit(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _observe(self, pred: Tensor, *batch: Any) -> None:
        """Note a call whose values can be read: a training step, or a part of a validation pass."""
        if self.training and torch.is_grad_enabled():
            # A pass before the first step, such as Lightning's sanity check, is of another network.
            if not (self._has_trained or self._is_explicit):
                self._forget(None)
            self._has_trained, self._is_outdated, self._is_explicit = True, True, False
        elif not (self.training or self._is_explicit) and pred.numel():
            if self._is_outdated:
                self._sample, self._is_outdated = HeldOutSample(_SAMPLE_SIZE), False
            self._add_held_out(self._sample, pred, *batch)
            self._is_pending = True

    def _calibration(self) -> np.ndarray | None:
        if self._is_pending:
            if len(rows := self._sample.rows()) >= FEWEST_LABELS:
                self._fitted = self._fit(rows)
            self._is_pending = False
        return self._fitted

    def _forget(self, fitted: np.ndarray | None) -> None:
        self._sample, self._fitted = HeldOutSample(_SAMPLE_SIZE), fitted
        self._is_pending = self._is_explicit = False

    def _with_warning(self, dist: Predictive) -> Predictive:
        parts = {part.name: getattr(dist, part.name) for part in fields(dist)}
        return _Uncalibrated(**parts, warn=self._warn)

    def _arrays(self) -> Arrays:
        fitted = self._calibration()
        return {"calibration": np.empty(0) if fitted is None else fitted}

    def _restore(self, arrays: Arrays) -> None:
        fitted = arrays.get("calibration", np.empty(0))
        self._forget(fitted if fitted.size else None)
        self._has_trained |= bool(fitted.size)


class LocationLoss(RegressionLoss):
    """A loss whose `pred` is the centre of evidence of some `family`, in the labels' units.

    Its calibration is [4, D]: an offset and a slope for the centre, a scale, and whether that
    scale multiplies a noise that the network predicts.
    """

    dim: int | None
    family: Family
    _scale_per_sd: float

    def predict_dist(
        self,
        pred: Any,
        *,
        target: Any = "balanced",
        bounds: Any = None,
        label_scale: str = "linear",
        noise: Any = None,
    ) -> Predictive:
        """The distribution of the labels under a `target` prior (Eq. 2.5): evidence × target.

        `pred` is the network's output, [n] or [n, D]. `target` is "balanced", "train" or a label
        prior. `noise` is the network's own standard deviation for each row, if it predicts one. A
        single number is used as it is, in place of the loss's σ and of any calibration.
        """
        loc = _as_rows(to_numpy(pred), self.dim)
        sd = np.ones(1) if noise is None else _noise_rows(to_numpy(noise), loc.shape)
        if noise is not None and sd.ndim == 1:
            line, is_calibrated = np.array([[0.0], [1.0], [self._scale_per_sd]]), True
        else:
            line, is_calibrated = self._line(loc.shape[1], noise is not None)
        loc, scale = line[0] + line[1] * loc, line[2] * sd
        if not (np.isfinite(loc).all() and np.all((scale > 0) & (scale < np.inf))):
            raise ValueError(
                "pred must be finite and noise positive: check that training converged"
            )
        prior = self._target_prior(target, bounds, label_scale, loc, float(np.median(scale)))
        dist = replace(
            shifted_predictive(loc, scale, self.family, prior), target=target_name(target)
        )
        return dist if is_calibrated else self._with_warning(dist)

    def to_module(
        self,
        *,
        target: Any = "balanced",
        bounds: Any = None,
        label_scale: str = "linear",
        level: float = 0.9,
        predicted_noise: bool = False,
    ) -> nn.Module:
        """A plain module from `pred` to "mean", "median", "lower" and "upper".

        It is a snapshot of `predict_dist`, for `torch.export`, ONNX and `torch.compile`. With
        `predicted_noise` it takes the network's own noise as a second input.
        """
        train = self._training_prior()
        fitted = self._calibration()
        dim = self.dim or (train.dim if train else 1 if fitted is None else fitted.shape[1])
        line, is_calibrated = self._line(dim, predicted_noise)
        if not is_calibrated:
            self._warn()
        prior = self._target_prior(
            target, bounds, label_scale, np.zeros((1, dim)), float(np.median(line[2]))
        )
        return evidence_module(prior, train, self.family, line, level, predicted_noise)

    def _training_prior(self) -> LabelPrior | None:
        raise NotImplementedError

    def _training_sd(self) -> np.ndarray:
        raise NotImplementedError

    def _line(self, dim: int, predicted_noise: bool) -> tuple[np.ndarray, bool]:
        """Offset, slope and scale [3, 1 or D] of the evidence, and whether they were calibrated."""
        fitted = self._calibration()
        if fitted is not None and fitted[3, 0] == predicted_noise:
            if fitted.shape[1] != dim:
                raise ValueError(f"the loss was calibrated on labels of size {fitted.shape[1]}")
            return fitted[:3], True
        sd = np.ones(1) if predicted_noise else self._training_sd()
        return np.array([0 * sd, np.ones_like(sd), self._scale_per_sd * sd]), False

    def _target_prior(
        self, target: Any, bounds: Any, label_scale: str, loc: np.ndarray, unit: float
    ) -> LabelPrior:
        train, labels = self._training_prior(), None
        if self.family != GAUSSIAN and loc.shape[1] > 1:
            raise ValueError(
                "predictions with family='laplace' need scalar labels: for vectors, the network's "
                "output is the balanced prediction and loss.noise its standard deviation"
            )
        if train is None:
            if isinstance(target, str) and target == "train":
                raise ValueError(
                    "target='train' needs the labels that this loss remembers from training, and "
                    "it has none: pass a prior, such as target=bp.priors.Empirical.fit(y)"
                )
            around = np.concatenate([loc - unit, loc + unit])
            labels = LabelSummary.fit(around[:, 0] if loc.shape[1] == 1 else around)
        targets = Target.of(
            train, labels, bounds=bounds, label_scale=label_scale, extrapolates=True
        )
        return targets.proper(target)

    def _add_held_out(
        self,
        sample: HeldOutSample,
        pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> None:
        if pred.shape == (*target.shape, 1) or target.shape == (*pred.shape, 1):
            target = target.reshape(pred.shape)
        layout, dtype = Layout.of(pred, target, mask, self.dim), working_dtype(pred, target)
        parts = [layout.rows(values.detach()).reshape(-1, layout.dim) for values in (pred, target)]
        # Zeros stand for no predicted noise.
        zeros = parts[0].new_zeros(()) if noise is None else layout.noise_rows(noise.detach())
        parts.append(zeros.expand_as(parts[0]))
        sample.add(len(parts[0]), partial(_take, parts, dtype), None, pred.device)

    def _fit(self, rows: np.ndarray) -> np.ndarray:
        dim = rows.shape[1] // 3
        # Each dimension is fitted alone, so long vectors take fewer rows, to bound the time.
        pred, y, noise = np.split(rows[: max(4 * _SAMPLE_SIZE // dim, 512)].T, 3)
        predicted = bool((noise > 0).all())
        units = noise if predicted else np.ones_like(noise)
        lines = [fit_line_and_scale(*one, self.family) for one in zip(pred, y, units, strict=True)]
        return np.array([[*line, predicted] for line in lines]).T


def _take(parts: list[Tensor], dtype: torch.dtype, chosen: Tensor) -> Tensor:
    return torch.cat([part[chosen].to(dtype) for part in parts], dim=1)


def _as_tensor(values: Any) -> Tensor:
    cpu = torch.device("cpu")
    if isinstance(values, Tensor):
        return values.detach().to(cpu)
    return tensor_of(to_numpy(values), widest_dtype(cpu))


def _as_rows(loc: np.ndarray, dim: int | None) -> np.ndarray:
    size = loc.shape[1] if loc.ndim == 2 else 1
    if loc.ndim not in (1, 2) or not len(loc) or dim not in (None, size):
        raise ValueError(
            f"pred has shape {loc.shape}, but predict_dist needs [n] or [n, {dim or 'D'}]: "
            "flatten per-pixel predictions, as in pred[mask]"
        )
    return loc.reshape(len(loc), size)


def _noise_rows(noise: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A shared noise as [1 or D], and one for each row as [n, 1 or D]."""
    if noise.shape in (shape, shape[:1], (shape[0], 1)):
        return noise.reshape(shape[0], -1)
    if noise.shape not in ((), (1,), shape[1:]):
        raise ValueError(f"noise has shape {noise.shape} but pred has shape {shape}")
    return noise.reshape(-1)
