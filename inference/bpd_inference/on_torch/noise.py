"""Random numbers that leave torch's global generator alone and agree across devices."""

import numpy as np
import torch
from torch import Tensor


class Noise:
    """A seeded stream of tensors with the dtype and device of `like`."""

    def __init__(self, seed: int, like: Tensor) -> None:
        self._rng = np.random.default_rng(seed)
        self._like = like

    def antithetic(self, n: int, size: int) -> Tensor:
        """Standard normal rows [n, size], each odd one the negative of the one before."""
        half = self._like.new_tensor(self._rng.standard_normal(((n + 1) // 2, size)))
        return torch.stack([half, -half], dim=1).flatten(0, 1)[:n]

    def signs(self, n: int, size: int) -> Tensor:
        """Independent ±1 [n, size]."""
        return self._like.new_tensor(self._rng.choice([-1.0, 1.0], (n, size)))
