"""GAI: the label prior is a Gaussian mixture, and the normaliser has a closed form (Eq. 2.10)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.likelihoods.losses import centred, require_prior
from bpd_models.priors import GaussianMixture
from bpd_prob.losses.fused.scalars import autograd_slopes, in_blocks, mixture_slopes
from bpd_prob.losses.fused.table import tabulated
from bpd_prob.losses.fused.vectors import mixture_vector_slopes
from bpd_prob.losses.layout import Reduction
from bpd_prob.losses.shifted import PriorNormaliser, ShiftedLoss
from bpd_prob.losses.state import PriorState, initial_noise, typical_spread, widest_dtype


class GAILoss(ShiftedLoss):
    """L = −log N(target; pred, σ²I) + log Σ_k φ_k N(pred; μ_k, Σ_k + σ²I).

    `noise` is the first σ, one number or one for each dimension; by default half the prior's
    standard deviation. With `learn_noise` the optimiser must be given `loss.parameters()`.
    `per_dimension` keeps a σ for each label dimension. `mse_scale` multiplies the loss by 2σ²/D, so
    that a learning rate tuned for `MSELoss` suits. `fused=False` is the slow reference: no
    tables, and autograd through the likelihood term in float64.

    >>> loss = GAILoss(GaussianMixture([1.0], [0.0], [3.0]), noise=1.0)
    >>> round(loss(torch.zeros(4), torch.ones(4)).item(), 4)  # ½ − log 2
    -0.1931
    """

    def __init__(
        self,
        prior: GaussianMixture,
        noise: ArrayLike | None = None,
        learn_noise: bool = True,
        *,
        per_dimension: bool = False,
        mse_scale: bool = False,
        reduction: Reduction = "mean",
        fused: bool = True,
    ) -> None:
        require_prior(prior, GaussianMixture)
        first = initial_noise(noise, per_dimension, prior.dim, typical_spread(prior))
        super().__init__(prior.dim, first, learn_noise, "gaussian", mse_scale, reduction, fused)
        self.prior = PriorState((prior,), centred)

    def _training_prior(self) -> GaussianMixture:
        return self.prior.priors[0]

    def _normaliser(self, target: Tensor, dim: int, has_data: bool) -> "_Mixture":
        return _Mixture(self.prior, GAUSSIAN, target.device)


@dataclass(frozen=True)
class _Mixture(PriorNormaliser):
    def width(self, scale_shape: torch.Size) -> int:
        prior = self.prior.constants.tensors[1]
        size, dim = prior.means.shape
        size += 0 if prior.atoms is None else len(prior.atoms.values)
        # Noise for each row and dimension takes a factorisation for each row and component.
        return size * dim * (scale_shape[1] if len(scale_shape) == 2 else 1)

    def fuses(self, rows: int) -> bool:
        prior = self.prior.constants.tensors[1]
        if prior.dim > 1:
            return widest_dtype(self.device) == torch.float64
        # Truncated components have no quick slopes, and gain only from a table.
        return prior.bounds is None or rows > 4096

    def slopes(self, loc: Any, scale: float) -> Callable[[Any], Any]:
        if isinstance(loc, Tensor):
            centre, prior = self.prior.constants.on(self.device, torch.float64)
            return partial(mixture_vector_slopes, scale=scale, prior=prior, origin=centre)
        width = self.width(torch.Size([1]))
        slopes = partial(in_blocks, partial(self._scalar_slopes, scale=scale), width=width)
        return tabulated(slopes, loc, scale, width)

    def _scalar_slopes(self, loc: np.ndarray, scale: float) -> np.ndarray:
        prior = self.prior.priors[0]
        if prior.bounds is not None:
            return autograd_slopes(self.exact, loc, scale, self.device)
        parts = np.array([prior.weights, prior.means[:, 0], prior.variances[:, 0]])
        if (atoms := prior.atoms) is not None:
            # An atom is a component without variance.
            parts[0] *= atoms.rest
            parts = np.c_[parts[:, parts[0] > 0], [atoms.masses, atoms.points, 0 * atoms.points]]
        return mixture_slopes(loc, scale, *parts)
