"""The design of the shrinkage model: the GP prior on embeddings, estimated from the bags."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from bpd_models.embedding.landmarks import Landmarks
from bpd_models.shrinkage.covariances import (
    PRIOR_COVARIANCES,
    estimated_covariance,
    kernel_covariance,
    pooled_covariance,
)
from bpd_models.shrinkage.posterior import EmbeddingPosterior
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Design
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Candidate


@dataclass(frozen=True)
class EmbeddingPrior:
    """GP(m0, η R): `mean` is "empirical" or "zero". A scale that is None is left to the search."""

    mean: str
    covariance: str
    eta: float | None
    within_scale: float | None

    def __post_init__(self) -> None:
        if self.mean not in ("empirical", "zero"):
            raise ValueError(f"prior_mean must be 'empirical' or 'zero', not {self.mean!r}")
        if self.covariance not in PRIOR_COVARIANCES:
            raise ValueError(
                f"prior_covariance must be one of {PRIOR_COVARIANCES}, not {self.covariance!r}"
            )

    def candidate(
        self, bags: Bags, sample: Sample, design: Design, points: Landmarks, embeddings: np.ndarray
    ) -> Candidate:
        """Add shrinkage to a design, from the embeddings at all its `points`: u, and then any z."""
        sizes, u = bags.effective_sizes, slice(len(design.landmarks))
        shares = sample.weights / bags.total_weights[sample.bag]
        features = points.features(sample.x)
        within = pooled_covariance(np, features, embeddings, sample.bag, shares, sizes)
        mean = embeddings.mean(axis=0) * (self.mean == "empirical")
        if self.covariance == "estimated":
            covariance, eta = estimated_covariance(embeddings - mean, sizes, within), 1.0
        else:
            covariance = kernel_covariance(np, self.covariance, points.points / points.length_scale)
            eta = max(float(np.mean((embeddings - mean) ** 2)), 1e-16)
        shrinkage = EmbeddingPosterior.fit(mean, covariance, within[u, u])
        design = replace(design, shrinkage=shrinkage).scaled(
            self.eta or eta, self.within_scale or 1.0
        )
        return Candidate(design, embeddings[:, u])


def all_points(design: Design) -> Landmarks:
    """The landmarks u, followed by the representer points z if they differ."""
    u, z = cast(Landmarks, design.landmarks), cast(Landmarks, design.representers)
    return u if z is u else replace(u, points=np.vstack([u.points, z.points]))
