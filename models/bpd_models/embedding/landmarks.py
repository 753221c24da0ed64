"""The landmark approximation: a sample's features are its kernel with a few fixed points."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bpd_models.backend import torch_device
from bpd_models.embedding.blocks import BLOCK_BYTES, bag_sums
from bpd_models.embedding.stock import PROFILES, stock_kernel

# Single precision is used only where its speed is felt, and where the cancellation in
# |x|² − 2x·u + |u|² leaves a kernel value right to about 1e-6.
_SINGLE_FROM_VALUES = 1_500_000
_SINGLE_UP_TO_SQUARED_NORM = 100.0


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The features φ_l(x) = k(x / ℓ, u_l / ℓ), whose mean over a bag is its embedding μ̂(u_l).

    `points` u are [L, p] and `length_scale` ℓ is [p]. `kernel` is "rbf", "matern" (ν = 5/2) or a
    GPyTorch kernel, which is never changed: its parameters are those in `state`.

    >>> landmarks = Landmarks.at(np.array([[0.0], [2.0]]), length_scale=2.0)
    >>> landmarks.features(np.array([[0.0]])).round(3)
    array([[1.   , 0.607]])
    """

    points: np.ndarray
    length_scale: np.ndarray
    kernel: Any = "rbf"
    state: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def at(cls, points: np.ndarray, length_scale: np.ndarray | float, kernel: Any = "rbf") -> Self:
        """Landmarks at given points, with one length scale or one for each feature."""
        lengths = np.broadcast_to(length_scale, points.shape[1:]).astype(float)
        if not np.all(np.isfinite(lengths) & (lengths > 0)):
            raise ValueError(f"length_scale must be positive and finite, not {length_scale}")
        if not isinstance(kernel, str):
            from bpd_models.embedding.modules import module_state

            return cls(points, lengths, kernel, module_state(kernel))
        if kernel not in PROFILES:
            raise ValueError(f"kernel must be 'rbf', 'matern' or a GPyTorch kernel, not {kernel!r}")
        return cls(points, lengths, kernel)

    def __len__(self) -> int:
        return len(self.points)

    def widened(self, factor: float) -> Self:
        """The same landmarks with every length scale multiplied by `factor`."""
        return replace(self, length_scale=factor * self.length_scale)

    def module(self) -> Any:
        """The kernel as a new GPyTorch module, to be applied to inputs divided by ℓ."""
        from bpd_models.embedding.modules import build_module

        return build_module(self.kernel, self.state)

    def features(self, x: np.ndarray) -> np.ndarray:
        """φ(x) for samples [n, p], as float64 [n, L]."""
        if isinstance(self.kernel, str):
            return stock_kernel(self.kernel, x, self.points, self.length_scale, float)(slice(None))
        return self.sums(x, np.arange(len(x) + 1), None, "cpu")

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str = "auto"
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, as float64 [bags, L]."""
        values = len(x) * len(self.points)
        stock = isinstance(self.kernel, str)
        # The NumPy path finishes a billion operations before torch has been imported.
        device = torch_device(device, values * (x.shape[1] + 2) / (100 if stock else 1))
        if not stock or device != "cpu":
            from bpd_models.embedding.modules import module_sums

            points = self.points / self.length_scale
            return module_sums(
                self.module(), x / self.length_scale, points, offsets, weights, device
            )

        reach = np.sum(((self.points - self.points.mean(axis=0)) / self.length_scale) ** 2, axis=1)
        single = values >= _SINGLE_FROM_VALUES and reach.max() <= _SINGLE_UP_TO_SQUARED_NORM
        dtype = np.float32 if single else np.float64
        rows = max(BLOCK_BYTES // (np.dtype(dtype).itemsize * len(self.points)), 64)
        features = stock_kernel(self.kernel, x, self.points, self.length_scale, dtype)
        return bag_sums(features, offsets, weights, rows)
