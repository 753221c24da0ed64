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

from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE, Family
from bpd_models.likelihoods.normalisers import log_batch_integral
from bpd_models.priors import Empirical
from bpd_prob.losses.fused.scalars import in_blocks, point_slopes
from bpd_prob.losses.fused.table import windowed_slopes
from bpd_prob.losses.fused.vectors import point_vector_slopes
from bpd_prob.losses.layout import Reduction
from bpd_prob.losses.shifted import OPS, FamilyName, ShiftedLoss
from bpd_prob.losses.state import PreciseModule, initial_noise

# Up to this many pairs of a prediction and a label, summing them all is quicker than sorting.
_ALL_PAIRS = 2**18
# Stands for an empty slot of the memory: −inf would give NaN gradients.
_EMPTY = -1e4


class BMCLoss(ShiftedLoss):
    """L = −log N(target; pred, σ²I) + log (1/B) Σ_j N(y_j; pred, σ²I), over B candidate labels.

    The candidates are the batch's own labels, from every rank of `torch.distributed` while
    training (unless `distributed=False`). A batch of under `memory` labels is topped up to that
    many with recent ones, so that a batch of one still learns; `eval()` freezes them.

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
        if hasattr(noise, "log_prob"):
            raise TypeError("BMCLoss takes no prior, as the batch stands for one: call BMCLoss()")
        first = initial_noise(noise, per_dimension, dim, 0.0)
        dim = len(first) if len(first) > 1 else dim
        super().__init__(dim, first, learn_noise, family, mse_scale, reduction, fused)
        self.memory = LabelMemory(memory, distributed)

    def _stated_prior(self) -> None:
        return None

    def _training_prior(self) -> Empirical:
        labels = self.memory.labels()
        if len(labels) < 2:
            raise ValueError(
                "target='train' needs the labels that this loss remembers from training, and it "
                "has none: pass a prior, such as target=bp.priors.Empirical.fit(y)"
            )
        return Empirical.fit(labels)

    def _current_noise(self) -> Tensor:
        labels = self.memory.labels()
        if not (len(labels) or self.noise_scale.settled):
            raise ValueError("this loss takes its noise from the labels: train with it first")
        return self.noise_scale(labels)

    def _normaliser(self, target: Tensor, dim: int) -> "_Candidates":
        batch = target.reshape(-1, dim)
        labels = self.memory.candidates(batch)
        if self.training and not self.noise_scale.settled:
            self.noise_scale.observe(labels)
        return _Candidates(labels, self.family, labels is not batch)


@dataclass(frozen=True)
class _Candidates:
    """`labels` [B, D], of which some may be empty slots if they are `topped_up`."""

    labels: Tensor
    family: Family
    topped_up: bool

    def width(self, scale_shape: torch.Size) -> int:
        size, dim = self.labels.shape
        if self.family == GAUSSIAN:
            return size
        return 1 if dim == 1 and len(scale_shape) == 1 else size * dim

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        known = self.labels.isfinite().all(dim=1)
        # An empty slot repeats the first label with no weight, so no shape depends on the data.
        labels = torch.where(known.unsqueeze(1), self.labels, self.labels[:1]).double()
        log_weights = torch.where(known, -known.double().sum().log(), _EMPTY)
        if self.family == GAUSSIAN:
            return log_batch_integral(OPS, loc, scale, labels, log_weights)
        if loc.shape[1] == 1 and scale.ndim == 1:
            return log_laplace_sum(loc[:, 0], scale, labels[:, 0], log_weights)
        scale = scale.unsqueeze(-2)
        log_evidence = LAPLACE.log_pdf(OPS, (labels - loc.unsqueeze(1)) / scale) - scale.log()
        return (log_evidence.sum(dim=2) + log_weights).logsumexp(dim=1)

    def fuses(self, rows: int) -> bool:
        return self.family == GAUSSIAN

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


def log_laplace_sum(loc: Tensor, scale: Tensor, labels: Tensor, log_weights: Tensor) -> Tensor:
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


class LabelMemory(PreciseModule):
    """`recent` is [size, D], newest first. Its shape is fixed, so a compiled graph is reused.

    Slots that are still empty hold infinity.
    """

    recent: Tensor

    def __init__(self, size: int, distributed: bool) -> None:
        super().__init__()
        if size < 0:
            raise ValueError(f"memory is a number of labels, 0 or more, not {size}")
        self.size, self.distributed = size, distributed
        self.register_buffer("recent", torch.empty(size, 0, dtype=torch.float64))

    def candidates(self, batch: Tensor) -> Tensor:
        """At least `size` rows, among them all of `batch` [n, D]. Training remembers them."""
        recent = self.recent
        if recent.shape[1] == 0:
            recent = batch.new_full((self.size, batch.shape[1]), torch.inf, dtype=torch.float64)
            self.recent = recent if self.training else self.recent
        elif recent.shape[1] != batch.shape[1]:
            raise ValueError(
                f"this loss has seen labels of size {recent.shape[1]}, and now of size "
                f"{batch.shape[1]}: use a separate BMCLoss for each output"
            )
        # Validation often runs on one rank alone, where a collective would wait for ever.
        if self.training and self.distributed and dist.is_available() and dist.is_initialized():
            batch = _from_all_ranks(batch)
        n = len(batch)
        labels = batch if n >= self.size else torch.cat([batch, recent[: self.size - n]])
        if self.training and self.size:
            # Even steps through a large batch: its first pixels are all of one corner.
            stride = len(labels) // self.size
            recent.copy_(labels[: stride * self.size : stride])
        return labels

    def labels(self) -> Tensor:
        """The labels [≤ size, D] that are remembered."""
        return self.recent[self.recent.isfinite().any(dim=1)]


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
