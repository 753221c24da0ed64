"""What every label prior offers."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Ops, beside, ops_of
from bpd_models.priors.atoms import Atoms
from bpd_models.priors.checks import PlainPickle, as_levels, require_scalar
from bpd_models.priors.cumulative import Cumulative

if TYPE_CHECKING:
    from bpd_models.priors.binned import Binned

Seed: TypeAlias = int | np.random.Generator | None


class LabelPrior(PlainPickle, ABC):
    """A frozen dataclass of arrays. Labels are [...] if `dim` is 1, and [..., dim] otherwise.

    `log_prob` runs on any backend, and so does `log_normaliser` once the prior is moved there.
    All else about scalar labels is read from the `cumulative` table of a `Binned` prior.

    `bounds` are the stated (low, high) as an array [2] or [2, dim], infinite where open, and
    `atoms` are the scalar labels that have a probability of their own. A fitted prior also records
    the range of its labels (`extent`), their effective number (`count`), and the `limits` that they
    pile up against, which are infinite on an open side. Each may be None.
    """

    bounds: np.ndarray | None = None
    atoms: Atoms | None = None
    extent: np.ndarray | None = None
    count: Array | None = None
    limits: np.ndarray | None = None

    @property
    @abstractmethod
    def dim(self) -> int:
        """The number of label dimensions."""

    @abstractmethod
    def _log_prob(self, y: Array, ops: Ops) -> Array:
        """`log_prob`, with the labels and the prior on one backend."""

    @abstractmethod
    def log_normaliser(self, ops: Ops, loc: Array, scale: Array) -> Array:
        """log ∫ Normal(y; loc, scale²) prior(y) dy [...]; `scale` broadcasts against `loc`."""

    @abstractmethod
    def standardised(self, shift: Array, scale: Array) -> Self:
        """The prior of (y − shift) / scale."""

    @abstractmethod
    def to_binned(self, edges: ArrayLike | None = None) -> "Binned":
        """The same masses of scalar labels on cells, by default cells that suit this prior."""

    def log_prob(self, y: Array, ops: Ops | None = None) -> Array:
        """The log probability [...] of an atom, and the log density of any other label.

        The labels may be NumPy's, torch's or JAX's, also under `jit`, and the result is too.
        """
        ops = ops or ops_of(y)
        y = np.asarray(y, dtype=float) if ops is NUMPY else y * 1.0
        return beside(ops, self, y)._log_prob(y, ops)

    def with_density(self) -> "LabelPrior":
        """The prior itself, or the smooth stand-in of one that is only points."""
        return self

    @cached_property
    def marginals(self) -> tuple["LabelPrior", ...]:
        """The scalar prior of each label dimension."""
        return (self,) if self.dim == 1 else tuple(map(self._marginal, range(self.dim)))

    @cached_property
    def cumulative(self) -> Cumulative:
        return self.to_binned().cumulative

    @property
    def mean(self) -> Array:
        """A number, or [dim]."""
        return self._moments[0]

    @property
    def std(self) -> Array:
        """A number, or [dim]."""
        return np.sqrt(self._moments[1])

    def is_atom(self, y: ArrayLike) -> np.ndarray:
        """Whether each label, or each coordinate of a vector, has a probability of its own."""
        y = np.asarray(y, dtype=float)
        if self.dim > 1:
            columns = enumerate(self.with_density().marginals)
            return np.stack([part.is_atom(y[..., d]) for d, part in columns], axis=-1)
        return np.zeros(y.shape, dtype=bool) if self.atoms is None else self.atoms.contains(y)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """P(label ≤ y), for scalar labels."""
        require_scalar(self.dim, "cdf")
        return self.cumulative.below(self.cumulative.position(np.asarray(y, dtype=float)))

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The least label whose `cdf` is at least `q`."""
        require_scalar(self.dim, "quantile")
        return self.cumulative.quantile(as_levels(q))[()]

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        """Labels [n] or [n, dim]."""
        rng = np.random.default_rng(random_state)
        if self.dim == 1:
            return self.quantile(rng.random(n))
        return np.column_stack([part.sample(n, rng) for part in self.marginals])

    def _marginal(self, d: int) -> "LabelPrior":
        raise NotImplementedError

    @cached_property
    def _moments(self) -> np.ndarray:
        each = np.transpose([part.cumulative.moments() for part in self.marginals])
        return each[:, 0] if self.dim == 1 else each
