"""BNI: the label prior is constant on bins, and the evidence is integrated over each (Eq. 2.14)."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from bpd_models.likelihoods.losses import centred, require_prior
from bpd_models.priors import Binned
from bpd_prob.losses.fused.scalars import Slopes, Steps, autograd_slopes, fill_gaps, in_blocks
from bpd_prob.losses.fused.table import tabulated
from bpd_prob.losses.layout import Reduction
from bpd_prob.losses.shifted import FamilyName, PriorNormaliser, ShiftedLoss
from bpd_prob.losses.state import PriorState, initial_noise, typical_spread

_steps_of = lru_cache(maxsize=32)(Steps.of)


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
        require_prior(prior, Binned)
        first = initial_noise(noise, False, 1, typical_spread(prior))
        super().__init__(1, first, learn_noise, family, mse_scale, reduction, fused)
        self.prior = PriorState((prior,), centred)

    def _training_prior(self) -> Binned:
        return self.prior.priors[0]

    def _normaliser(self, target: Tensor, dim: int, has_data: bool) -> "_Bins":
        return _Bins(self.prior, self.family, target.device)


@dataclass(frozen=True)
class _Bins(PriorNormaliser):
    def width(self, scale_shape: torch.Size) -> int:
        prior = self.prior.constants.tensors[1]
        return len(prior.edges) + (0 if prior.atoms is None else len(prior.atoms.values))

    def fuses(self, rows: int) -> bool:
        return True

    def slopes(self, loc: np.ndarray, scale: float) -> Slopes:
        width = self.width(torch.Size([1]))
        slopes = partial(in_blocks, partial(self._slopes, scale=scale), width=width)
        return tabulated(slopes, loc, scale, width)

    def _slopes(self, loc: np.ndarray, scale: float) -> np.ndarray:
        """Rows that lack digits are done again in float64, and failing that in logarithms."""

        def finer(rows: np.ndarray) -> np.ndarray:
            if rows.dtype == np.float32:
                return self._slopes(rows.astype(float), scale)
            return autograd_slopes(self.exact, rows, scale, self.device)

        steps = _steps_of(self.prior.priors[0], loc.dtype)
        return fill_gaps(steps.slopes(loc, scale, self.family), loc, finer)
