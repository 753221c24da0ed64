"""Gaussian guides. Each starts as the standard normal, and is judged every `window` steps."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pyro import distributions
from torch import Tensor

from bpd_inference.on_torch.noise import Noise

_RANK = 20


@dataclass(frozen=True, eq=False)
class FullRank:
    """Normal(loc, L Lᵀ), where L has exp(log_scale) on its diagonal and `factor` below it."""

    loc: Tensor
    log_scale: Tensor
    factor: Tensor

    window: ClassVar[int] = 50

    @classmethod
    def standard(cls, zeros: Tensor, noise: Noise) -> "FullRank":
        return cls(zeros, zeros, torch.diag(zeros))

    def sample(self, noise: Noise, n: int) -> Tensor:
        """Antithetic draws [n, size], differentiable in the guide."""
        return self.loc + noise.antithetic(n, len(self.loc)) @ self._lower().T

    def distribution(self) -> distributions.TorchDistribution:
        lower = self._lower()
        return distributions.MultivariateNormal(self.loc, scale_tril=lower, validate_args=False)

    def _lower(self) -> Tensor:
        return self.factor.tril(-1) + torch.diag(self.log_scale.exp())


@dataclass(frozen=True, eq=False)
class LowRank:
    """Normal(loc, factor factorᵀ + diag exp(2 log_scale))."""

    loc: Tensor
    log_scale: Tensor
    factor: Tensor

    # Its start knows no correlations, so it has further to go.
    window: ClassVar[int] = 200

    @classmethod
    def standard(cls, zeros: Tensor, noise: Noise) -> "LowRank":
        # A factor of exactly zero is a stationary point.
        return cls(zeros, zeros, 0.1 * noise.signs(len(zeros), _RANK) / len(zeros) ** 0.5)

    def sample(self, noise: Noise, n: int) -> Tensor:
        """Antithetic draws [n, size], differentiable in the guide."""
        own = noise.antithetic(n, len(self.loc)) * self.log_scale.exp()
        return self.loc + own + noise.antithetic(n, _RANK) @ self.factor.T

    def distribution(self) -> distributions.TorchDistribution:
        variance = (2 * self.log_scale).exp()
        return distributions.LowRankMultivariateNormal(
            self.loc, self.factor, variance, validate_args=False
        )
