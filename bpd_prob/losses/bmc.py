"""BMC: the labels of the batch stand for the label prior (Eq. 2.12)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.losses import (
    MOST_POINTWISE_DIMENSIONS,
    filled,
    log_label_integral,
    log_moment_integral,
)
from bpd_models.priors import Binned, GaussianMixture, LabelPrior, to_numpy
from bpd_prob.losses.fused.scalars import in_blocks, point_slopes
from bpd_prob.losses.fused.table import windowed_slopes
from bpd_prob.losses.fused.vectors import point_vector_slopes
from bpd_prob.losses.layout import Reduction
from bpd_prob.losses.shifted import OPS, FamilyName, ShiftedLoss
from bpd_prob.losses.state import Arrays, HostModule, initial_noise, widest_dtype

# Up to this many pairs of a prediction and a label, summing them all is quicker than sorting.
_ALL_PAIRS = 2**18
# The most labels, and numbers in all, that are remembered to estimate the prior from.
_HISTORY, _HISTORY_NUMBERS = 4096, 2**16


class BMCLoss(ShiftedLoss):
    """L = −log N(target; pred, σ²I) + log (1/B) Σ_j N(y_j; pred, σ²I), over B candidate labels.

    The candidates are the batch's own labels, from every rank of `torch.distributed` while
    training (unless `distributed=False`). A batch of under `memory` labels is topped up to that
    many with recent ones, so that a batch of one still learns; `eval()` freezes them.

    In more than eight dimensions the candidates lie too far apart to stand for the prior, so the
    normal distribution with the recent labels' mean and covariance does. `memory=0` is the paper's
    loss in any dimension.

    By default σ starts at half the standard deviation of the first labels. `dim`, the size of one
    label, is needed for `per_dimension` and for per-pixel shapes other than [B, 1, H, W].
    `family="laplace"` gives the L1 form. The other arguments are those of `GAILoss`.

    >>> y = torch.tensor([0.0, 100.0])
    >>> round(BMCLoss(noise=1.0)(y, y).item(), 4)  # −log 2
    -0.6931
    """

    def __init__(
        self,
        noise: ArrayLike | None = None,
        learn_noise: bool = True,
        *,
        memory: int = 256,
        dim: int | None = None,
        per_dimension: bool = False,
        family: FamilyName = "gaussian",
        mse_scale: bool = False,
        reduction: Reduction = "mean",
        distributed: bool = True,
        fused: bool = True,
    ) -> None:
        if isinstance(noise, LabelPrior):
            raise TypeError("BMCLoss takes no prior, as the batch stands for one: call BMCLoss()")
        first = initial_noise(noise, per_dimension, dim, 0.0)
        dim = len(first) if len(first) > 1 else dim
        super().__init__(dim, first, learn_noise, family, mse_scale, reduction, fused)
        self.memory = LabelMemory(memory, distributed)

    def _stated_prior(self) -> None:
        return None

    def _training_prior(self) -> LabelPrior | None:
        return self.memory.prior()

    def _current_noise(self) -> Tensor:
        labels, scale = self.memory.labels(), self.noise_scale
        if not (len(labels) or scale.settled or scale.observed.all()):
            raise ValueError("this loss takes its noise from the labels: train with it first")
        device = scale.log_factor.device
        return scale(device, labels.to(device) if len(labels) else None)

    def _normaliser(self, target: Tensor, dim: int, has_data: bool) -> "_Candidates":
        batch, memory, learns = target.reshape(-1, dim), self.memory, self.training and has_data
        by_moments = self.family == GAUSSIAN and dim > MOST_POINTWISE_DIMENSIONS and memory.size > 0
        labels = memory.candidates(batch, _HISTORY if by_moments else memory.size, learns)
        if learns and not self.noise_scale.settled:
            self.noise_scale.observe(labels)
        return _Candidates(labels, self.family, labels is not batch, by_moments)


@dataclass(frozen=True)
class _Candidates:
    """`labels` [B, D], of which some may be empty slots if they are `topped_up`."""

    labels: Tensor
    family: Family
    topped_up: bool
    by_moments: bool

    def width(self, scale_shape: torch.Size) -> int:
        size, dim = self.labels.shape
        if self.by_moments:
            return dim * (dim if len(scale_shape) == 2 else 1)
        if self.family == GAUSSIAN:
            return size
        return 1 if dim == 1 and len(scale_shape) == 1 else size * dim

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        labels = self.labels.to(loc.dtype)
        if self.by_moments:
            return log_moment_integral(OPS, loc, scale, labels)
        if self.family != GAUSSIAN and loc.shape[1] == 1 and scale.ndim == 1:
            labels, log_weights = filled(OPS, labels)
            return _log_laplace_sum(loc[:, 0], scale, labels[:, 0], log_weights)
        return log_label_integral(OPS, self.family, loc, scale, labels)

    def fuses(self, rows: int) -> bool:
        has_digits = self.labels.shape[1] == 1 or widest_dtype(self.labels.device) == torch.float64
        return self.family == GAUSSIAN and has_digits and not self.by_moments

    def slopes(self, loc: Any, scale: float) -> Callable[[Any], Any]:
        if isinstance(loc, Tensor):
            vectors = self.labels
            known = vectors[vectors[:, 0] != torch.inf] if self.topped_up else vectors
            return partial(point_vector_slopes, scale=scale, labels=known)
        labels = self.labels.numpy(force=True).astype(loc.dtype).ravel()
        labels = labels[labels != np.inf] if self.topped_up else labels
        labels.sort()
        if len(loc) * len(labels) > _ALL_PAIRS:
            return windowed_slopes(loc, scale, labels)
        slopes = partial(point_slopes, scale=scale, labels=labels, weight=1 / len(labels))
        return partial(in_blocks, slopes, width=len(labels))


def _log_laplace_sum(loc: Tensor, scale: Tensor, labels: Tensor, log_weights: Tensor) -> Tensor:
    """log Σ_j w_j exp(−|y_j − μ| / b) / 2b, exactly, for `loc` [n], `labels` [B] and one scale.

    On either side of μ the terms factor into exp(∓μ/b) times a running sum over the sorted labels.
    """
    labels, order = labels.sort()
    centre = labels[len(labels) // 2]
    y, x, log_weights = (labels - centre) / scale, (loc - centre) / scale, log_weights[order]
    nothing = y.new_full((1,), -torch.inf)
    below = torch.cat([nothing, (log_weights + y).logcumsumexp(0)])
    above = torch.cat([(log_weights - y).flip(0).logcumsumexp(0).flip(0), nothing])
    split = torch.searchsorted(labels, loc.detach().contiguous())
    return torch.stack([below[split] - x, above[split] + x]).logsumexp(0) - torch.log(2 * scale)


class LabelMemory(HostModule):
    """The `recent` training labels [capacity, D], newest first, once there are any.

    Slots that are still empty hold infinity, so that the shape is fixed and a compiled graph is
    reused. It is no buffer, since a running average of labels would mean nothing.
    """

    def __init__(self, size: int, distributed: bool) -> None:
        super().__init__()
        if size < 0:
            raise ValueError(f"memory is a number of labels, 0 or more, not {size}")
        self.size, self.distributed = size, distributed
        self.recent: Tensor | None = None
        self._prior: LabelPrior | None = None

    def candidates(self, batch: Tensor, wanted: int, learns: bool) -> Tensor:
        """All of `batch` [n, D], topped up to `wanted` rows. If it `learns`, it is remembered."""
        dim = batch.shape[1]
        if self.recent is None:
            capacity = max(self.size, min(_HISTORY, _HISTORY_NUMBERS // dim), 2)
            recent = batch.new_full((capacity, dim), torch.inf)
        elif (recent := self.recent.to(batch.device)).shape[1] != dim:
            raise ValueError(
                f"this loss has seen labels of size {recent.shape[1]}, and now of size "
                f"{dim}: use a separate BMCLoss for each output"
            )
        # Validation often runs on one rank alone, where a collective would wait for ever.
        if learns and self.distributed and dist.is_available() and dist.is_initialized():
            batch = _from_all_ranks(batch)
        n = len(batch)
        if learns:
            # Even steps through a large batch: its first pixels are all of one corner.
            taken = batch[:: max(n // max(self.size, 256), 1)]
            self.recent, self._prior = torch.cat([taken, recent])[: len(recent)], None
        return batch if n >= wanted else torch.cat([batch, recent[: wanted - n]])

    def labels(self) -> Tensor:
        """The labels [n, D] that are remembered."""
        if self.recent is None:
            return torch.empty(0, 0, device="cpu")
        return self.recent[self.recent.isfinite().all(dim=1)]

    def prior(self) -> LabelPrior | None:
        """An estimate of the training prior, unless too few labels are remembered."""
        if self._prior is None and len(labels := self.labels()) > 1:
            values, counts = np.unique(to_numpy(labels), axis=0, return_counts=True)
            kind = Binned if values.shape[1] == 1 else GaussianMixture
            # A small data set is here once for each epoch, and such repeats are not atoms.
            self._prior = kind.fit(values, weights=np.round(counts / counts.min()))
        return self._prior

    def _arrays(self) -> Arrays:
        return {"recent": np.empty((0, 0)) if self.recent is None else to_numpy(self.recent)}

    def _restore(self, arrays: Arrays) -> None:
        if (recent := arrays.get("recent")) is not None:
            is_single = np.array_equal(recent, recent.astype(np.float32))
            tensor = torch.from_numpy(recent.astype(np.float32) if is_single else recent)
            self.recent, self._prior = tensor if recent.size else None, None


def _from_all_ranks(batch: Tensor) -> Tensor:
    """Every rank's rows, in rank order. Masks and last batches make their sizes vary."""
    size = torch.tensor([len(batch)], device=batch.device)
    sizes = [torch.empty_like(size) for _ in range(dist.get_world_size())]
    dist.all_gather(sizes, size)
    counts = torch.cat(sizes).tolist()
    padded = torch.nn.functional.pad(batch, (0, 0, 0, max(*counts, 1) - len(batch))).contiguous()
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
