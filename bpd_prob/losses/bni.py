"""BNI: the label prior is constant on bins, and the evidence is integrated over each (Eq. 2.14)."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from bpd_models.likelihoods.cells import log_cell_integral
from bpd_models.likelihoods.families import Family
from bpd_models.priors import Binned
from bpd_prob.losses.fused.scalars import Slopes, Steps, autograd_slopes, fill_gaps, in_blocks
from bpd_prob.losses.fused.table import tabulated
from bpd_prob.losses.layout import Reduction
from bpd_prob.losses.shifted import OPS, FamilyName, ShiftedLoss
from bpd_prob.losses.state import PriorBuffers, initial_noise, typical_spread


class BNILoss(ShiftedLoss):
    """L = −log N(target; pred, σ²) + log Σ_j p_j ∫_{bin j} N(y; pred, σ²) dy, for scalar labels.

    The paper reads the evidence at the bins' centres, which is unbounded below once σ is smaller
    than a bin; the integral is not. `family="laplace"` gives the L1 form, with the same standard
    deviation σ. The other arguments are those of `GAILoss`.

    >>> loss = BNILoss(Binned([-50, 50], [0.0]), noise=1.0)
    >>> round(loss(torch.zeros(4), torch.ones(4)).item(), 4)  # ½ + ½ log 2π − log 100
    -3.1862
    """

    def __init__(
        self,
        prior: Binned,
        noise: float | None = None,
        learn_noise: bool = True,
        *,
        family: FamilyName = "gaussian",
        mse_scale: bool = False,
        reduction: Reduction = "mean",
        fused: bool = True,
    ) -> None:
        buffers = _StepBuffers(prior, Binned, "pass bp.priors.Binned.fit(y) or prior.to_binned()")
        first = initial_noise(noise, False, 1, typical_spread(prior))
        super().__init__(1, first, learn_noise, family, mse_scale, reduction, fused)
        self.prior = buffers

    def _training_prior(self) -> Binned:
        return self.prior.on_host

    def _normaliser(self, target: Tensor, dim: int) -> "_Bins":
        return _Bins(self.prior, self.family)


class _StepBuffers(PriorBuffers):
    edges: Tensor
    log_density: Tensor

    def _refresh(self) -> None:
        super()._refresh()
        self.steps = {dtype: Steps.of(self.on_host, dtype) for dtype in map(np.dtype, "fd")}


@dataclass(frozen=True)
class _Bins:
    prior: _StepBuffers
    family: Family

    labels: ClassVar[None] = None

    def width(self, scale_shape: torch.Size) -> int:
        return len(self.prior.edges)

    def exact(self, loc: Tensor, scale: Tensor) -> Tensor:
        cells = self.prior.edges, self.prior.log_density
        return log_cell_integral(OPS, self.family, loc[:, 0], scale[..., 0], *cells)

    def fuses(self, rows: int) -> bool:
        return True

    def slopes(self, loc: np.ndarray, scale: float) -> Slopes:
        width = len(self.prior.on_host.edges)
        slopes = partial(in_blocks, partial(self._slopes, scale=scale), width=width)
        return tabulated(slopes, loc, scale, width)

    def _slopes(self, loc: np.ndarray, scale: float) -> np.ndarray:
        """Rows that lack digits are done again in float64, and failing that in logarithms."""

        def finer(rows: np.ndarray) -> np.ndarray:
            if rows.dtype == np.float32:
                return self._slopes(rows.astype(float), scale)
            return autograd_slopes(self.exact, rows, scale, self.prior.edges.device)

        return fill_gaps(self.prior.steps[loc.dtype].slopes(loc, scale, self.family), loc, finer)
