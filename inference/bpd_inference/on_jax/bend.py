"""Taking the skew out of scales.

The logarithm of a scale that could be zero has a long lower tail and a wall above. No step size
suits both, and the scale mixes worst of all the unknowns. So chains move in v, where

    θ = v − α (√(w² + (v − c)²) − w),        |α| < 1,

a sinh-arcsinh map whose slope turns from 1 + α to 1 − α around c. Its Jacobian is in the density,
so the posterior is the same for any c, w and α.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from scipy import special

from bpd_models.backend import Array

_FEWEST_DRAWS = 200
# A smaller α could be noise, and a larger one would make the far tail too steep.
_LEAST, _MOST = 0.25, 0.75
_TAIL = 1.645


class Bend(NamedTuple):
    """c, w and α, each [size]."""

    centre: Array
    width: Array
    skew: Array

    @classmethod
    def none(cls, size: int) -> Self:
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    @classmethod
    def fit(cls, draws: np.ndarray, allowed: np.ndarray) -> Self:
        """Give v normal quantiles, in the `allowed` columns of θ's draws [n, size].

        >>> logs = np.log(np.abs(np.random.default_rng(0).normal(size=(4000, 2))))
        >>> Bend.fit(logs, np.array([True, False])).skew.round(1)
        array([0.7, 0. ])
        """
        levels = special.ndtr([-_TAIL, -1, 0, 1, _TAIL])
        low, below, centre, above, high = np.quantile(draws, levels, axis=0)
        width = np.where(above > below, (above - below) / 2, 1.0)
        skew = (centre - (low + high) / 2) / (width * (np.hypot(1, _TAIL) - 1))
        clear = allowed & (np.abs(skew) > _LEAST) & (len(draws) >= _FEWEST_DRAWS)
        return cls(centre, width, np.where(clear, np.clip(skew, -_MOST, _MOST), 0.0))

    def apply(self, v: Array) -> tuple[Array, Array]:
        """θ, and the log Jacobian."""
        offset = v - self.centre
        root = jnp.sqrt(self.width**2 + offset**2)
        return v - self.skew * (root - self.width), jnp.log1p(-self.skew * offset / root).sum()
