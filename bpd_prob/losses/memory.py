"""BMC's candidates: the labels of this batch on every rank, topped up with recent ones."""

import torch
import torch.distributed as dist
from torch import Tensor

from bpd_prob.losses.state import PreciseModule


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
