"""Bags' shrunk embeddings, as a model of the user's own receives them."""

from dataclasses import dataclass, replace
from typing import Any, Self

from bpd_models.backend import NUMPY, Array, beside, ops_of
from bpd_models.programs.shrinkage import sampling_variance


@dataclass(frozen=True, eq=False, repr=False)
class ShrunkEmbeddings:
    """The normal posterior of each bag's true embedding μ_i, which has the `mean` [n, d].

    `size` [n] is the effective number of samples. `EmbeddingPosterior` explains the `loadings`
    [d, K] and the `spectrum` [K].
    """

    mean: Array
    size: Array
    loadings: Array
    spectrum: Array

    def variance(self, weights: Array) -> Array:
        """Var(weights · μ_i), [n] for weights [d] and [draws, n] for weights [draws, d].

        The result belongs to the weights' library: NumPy, torch or JAX.
        """
        ops = ops_of(weights) if ops_of(weights) is not NUMPY else ops_of(self.mean)
        weights = ops.xp.asarray(weights) if ops_of(weights) is NUMPY else weights
        if weights.shape[-1:] != self.mean.shape[-1:]:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but its last axis needs an entry for "
                f"each of the {self.mean.shape[-1]} features"
            )
        data = {"size": self.size, "loadings": self.loadings, "spectrum": self.spectrum}
        return sampling_variance(ops, weights, beside(ops, data, weights) | {"outputs": None})

    def __len__(self) -> int:
        return self.mean.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        """Those of some bags, by a slice, a mask or an array of positions."""
        return replace(self, mean=self.mean[rows], size=self.size[rows])

    def __repr__(self) -> str:
        return f"<ShrunkEmbeddings of {len(self):,} bags, with {self.mean.shape[-1]} features>"
