"""A prior on vector labels whose dimensions are independent."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.priors.interface import LabelPrior, Seed, set_fields


@dataclass(frozen=True, eq=False)
class Independent:
    """p(y) = Π_d marginals[d](y_d), for two or more scalar priors."""

    marginals: tuple[LabelPrior, ...]

    def __post_init__(self) -> None:
        set_fields(self, marginals=tuple(self.marginals))
        if self.dim < 2 or any(marginal.dim != 1 for marginal in self.marginals):
            raise ValueError("Independent takes two or more priors on scalar labels")

    @property
    def dim(self) -> int:
        return len(self.marginals)

    @property
    def bounds(self) -> np.ndarray | None:
        stated = [marginal.bounds for marginal in self.marginals]
        if all(ends is None for ends in stated):
            return None
        return np.transpose([np.array([-np.inf, np.inf]) if e is None else e for e in stated])

    @property
    def mean(self) -> np.ndarray:
        return np.array([marginal.mean for marginal in self.marginals])

    @property
    def std(self) -> np.ndarray:
        return np.array([marginal.std for marginal in self.marginals])

    def log_prob(self, y: Array, ops: Ops = NUMPY) -> Array:
        y = np.asarray(y, dtype=float) if ops is NUMPY else y
        return sum(p.log_prob(y[..., d], ops) for d, p in enumerate(self.marginals))

    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        scale = scale * ops.xp.ones_like(loc)
        marginals = enumerate(self.marginals)
        return sum(p.log_normaliser(ops, loc[..., d], scale[..., d]) for d, p in marginals)

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        rng = np.random.default_rng(random_state)
        return np.column_stack([marginal.sample(n, rng) for marginal in self.marginals])

    def standardised(self, shift: Array, scale: Array) -> "Independent":
        units = zip(np.broadcast_to(shift, self.dim), np.broadcast_to(scale, self.dim), strict=True)
        pairs = zip(self.marginals, units, strict=True)
        return Independent(tuple(marginal.standardised(*unit) for marginal, unit in pairs))

    def cdf(self, y: ArrayLike) -> NoReturn:
        raise _scalar_only("cdf")

    def quantile(self, q: ArrayLike) -> NoReturn:
        raise _scalar_only("quantile")

    def to_binned(self, edges: ArrayLike | None = None) -> NoReturn:
        raise _scalar_only("to_binned")


def _scalar_only(method: str) -> ValueError:
    return ValueError(f"{method} needs scalar labels: call it on one of `prior.marginals`")
