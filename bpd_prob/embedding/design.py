"""A bag's row in the regression: its embedding, perhaps shrunk, and then its covariates."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.embedding.double_sum import DoubleSum
from bpd_models.embedding.landmarks import Landmarks
from bpd_models.shrinkage.posterior import EmbeddingPosterior
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.encoder import Encoder
from bpd_prob.embedding.means import embed


@dataclass(frozen=True, eq=False)
class Design:
    """Everything that turns new bags into features.

    Bags are embedded by `landmarks` (u), and the regression function is a weighted sum of the
    features of `representers` (z). These differ only under `shrinkage`, whose R and Σ have been
    scaled by `eta` and `within_scale`. `whitening` makes the exact kernel's features orthonormal.
    `covariate_scale` sets how much the shared prior on the weights lets covariates matter.
    """

    encoder: Encoder
    covariates: Covariates
    landmarks: Landmarks | DoubleSum
    representers: Landmarks | DoubleSum
    shrinkage: EmbeddingPosterior | None = None
    eta: float = 1.0
    within_scale: float = 1.0
    whitening: np.ndarray | None = None
    covariate_scale: float = 1.0

    def scaled(self, eta: float, within_scale: float) -> Self:
        """With R and Σ multiplied further, if there is shrinkage."""
        if self.shrinkage is None:
            return self
        return replace(
            self,
            shrinkage=self.shrinkage.scaled(eta, within_scale),
            eta=self.eta * eta,
            within_scale=self.within_scale * within_scale,
        )

    def features(self, bags: Bags, device: str) -> np.ndarray:
        """[bags, d], in one pass over the samples."""
        (embeddings,) = embed(bags, self.encoder, [self.landmarks], device)
        embedded = self.embedded(embeddings, bags.effective_sizes)
        return np.hstack([embedded, self.covariate_scale * self.covariates.transform(bags)])

    def embedded(self, embeddings: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The embedding's part of the features, from empirical embeddings [n, L]."""
        if self.shrinkage is not None:
            return self.shrinkage.mean(embeddings, sizes)
        return self._whiten(embeddings)

    def sample_features(self, frame: pd.DataFrame, device: str) -> np.ndarray:
        """The embedding's part of the features for endless bags of one repeated sample each."""
        x = self.encoder.transform(frame)
        return self._whiten(self.representers.sums(x, np.arange(len(x) + 1), None, device))

    def uncertainty(self) -> dict[str, Any]:
        """The shrinkage program's constants. Covariates are known exactly."""
        if self.shrinkage is None:
            return {}
        loadings = np.pad(self.shrinkage.loadings, ((0, len(self.covariates.names)), (0, 0)))
        return {"loadings": loadings, "spectrum": self.shrinkage.spectrum}

    def _whiten(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings if self.whitening is None else embeddings @ self.whitening
