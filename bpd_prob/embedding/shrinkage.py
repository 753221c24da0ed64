"""The shrinkage model's design: its prior on embeddings, and learning its kernel and points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from bpd_models.backend import map_arrays, torch_device
from bpd_models.features.landmarks import Landmarks
from bpd_models.initial_fit import WeightedLabels
from bpd_models.priors.checks import positive
from bpd_models.shrinkage.posterior import (
    PRIOR_COVARIANCES,
    EmbeddingPosterior,
    estimated_covariance,
    kernel_covariance,
    pooled_covariance,
)
from bpd_prob.data import Bags, as_table
from bpd_prob.embedding.design import Candidate, Choice, Design, Search
from bpd_prob.embedding.pipeline import Covariates, EncodedSample, embed

_LEARNABLE = ("kernel", "landmarks", "representers")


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
        self,
        bags: Bags,
        weights: np.ndarray,
        sample: EncodedSample,
        design: Design,
        points: Landmarks,
        embeddings: np.ndarray,
    ) -> Candidate:
        """Add shrinkage to a design, from the embeddings at all its `points`: u, and then any z.

        `weights` [n] are the bags' own.
        """
        sizes, u = bags.effective_sizes, slice(len(design.landmarks))
        shares = sample.weights * (weights / weights.mean() / bags.total_weights)[sample.bag]
        features = points.features(sample.x)
        within = pooled_covariance(np, features, embeddings, sample.bag, shares, sizes)
        mean = np.average(embeddings, axis=0, weights=weights) * (self.mean == "empirical")
        if self.covariance == "estimated":
            covariance, eta = estimated_covariance(embeddings - mean, sizes, within, weights), 1.0
        else:
            covariance = kernel_covariance(np, self.covariance, points.points / points.length_scale)
            eta = max(float(np.mean((embeddings - mean) ** 2)), 1e-16)
        shrinkage = EmbeddingPosterior.fit(mean, covariance, within[u, u])
        design = replace(design, shrinkage=shrinkage).scaled(
            self.eta or eta, self.within_scale or 1.0
        )
        return Candidate(design, embeddings[:, u])


@dataclass(frozen=True, eq=False)
class ShrinkageOptions:
    """The arguments of `BDR` and `BagEmbedding` that settle a design, checked."""

    n_landmarks: Any
    kernel: Any
    length_scale: Any
    representers: Any
    prior: EmbeddingPrior
    learn: tuple[str, ...]
    device: str

    @classmethod
    def of(cls, model: Any) -> Self:
        scales = positive("eta", model.eta), positive("within_scale", model.within_scale)
        prior = EmbeddingPrior(model.prior_mean, model.prior_covariance, *scales)
        points = model.n_landmarks, model.kernel, model.length_scale, model.representers
        return cls(*points, prior, _learned(model.learn), model.device)

    def choose(self, bags: Bags, sample: EncodedSample, search: Search, seed: int) -> Choice:
        """The design that suits the labels best."""

        def best(designs: list[Design]) -> Choice:
            candidates = self._candidates(bags, search.labels.weights, sample, designs)
            return search.best(candidates, self.prior.eta is None, self.prior.within_scale is None)

        choice = best(self._designs(sample, search.covariates, seed))
        if not self.learn:
            return choice
        return best(
            [_learn_design(bags, choice, search, self.prior, self.learn, seed, self.device)]
        )

    def without_labels(
        self,
        bags: Bags,
        weights: np.ndarray,
        sample: EncodedSample,
        covariates: Covariates,
        seed: int,
    ) -> Design:
        """The design from which `choose` starts."""
        if self.learn:
            raise ValueError("learn= moves the kernel and its points to suit the labels: pass y")
        designs = self._designs(sample, covariates, seed)
        (candidate,) = self._candidates(bags, weights, sample, [designs[len(designs) // 2]])
        design, embeddings = candidate()
        embedded = design.embedded(embeddings, bags.effective_sizes)
        return design.with_covariates(embedded, covariates.transform(bags))[0]

    def _designs(self, sample: EncodedSample, covariates: Covariates, seed: int) -> list[Design]:
        """One for each width, from narrow to wide."""
        if self.representers is None:
            z = None
        elif np.ndim(self.representers) == 0:
            z = sample.centres(self.representers, seed + 1, "representers")
        else:
            z = sample.encoder.transform(as_table(self.representers))
        widths = sample.landmarks(self.n_landmarks, self.kernel, self.length_scale, seed)
        pairs = [(u, u if z is None else replace(u, points=z)) for u in widths]
        return [Design(sample.encoder, covariates, *pair) for pair in pairs]

    def _candidates(
        self, bags: Bags, weights: np.ndarray, sample: EncodedSample, designs: list[Design]
    ) -> list[Callable[[], Candidate]]:
        points = [_all_points(design) for design in designs]
        parts = zip(designs, points, embed(bags, sample.encoder, points, self.device), strict=True)
        return [partial(self.prior.candidate, bags, weights, sample, *part) for part in parts]


def _learned(learn: Any) -> tuple[str, ...]:
    if isinstance(learn, bool):
        return _LEARNABLE if learn else ()
    names = (learn,) if isinstance(learn, str) else tuple(learn)
    if not set(names) <= set(_LEARNABLE):
        raise ValueError(f"learn takes True or any of {_LEARNABLE}, not {learn!r}")
    return names


def _all_points(design: Design) -> Landmarks:
    """The landmarks u, followed by the representer points z if they differ."""
    u, z = cast(Landmarks, design.landmarks), cast(Landmarks, design.representers)
    return u if z is u else replace(u, points=np.vstack([u.points, z.points]))


# Values of the samples that are drawn, and the rows kept of them by thinning the largest bags.
_DRAWN_VALUES, _KEPT_ROWS = 2**23, 40_000


def _learn_design(
    bags: Bags,
    start: Choice,
    search: Search,
    prior: EmbeddingPrior,
    learn: tuple[str, ...],
    seed: int,
    device: str,
) -> Design:
    """Move what `learn` names, from the design that the search chose."""
    import torch

    from bpd_models.shrinkage.learning import LearningData, ShrinkageNetwork, learn_points

    design = start.design
    u, z = cast(Landmarks, design.landmarks), cast(Landmarks, design.representers)
    rows = max(_DRAWN_VALUES // u.points.shape[1], 2000)
    sample = EncodedSample.draw(bags, seed, rows, design.encoder)
    covariates = design.covariate_scale * search.covariate_values
    examples = LearningData(*_thinned(sample, start.labels, covariates))

    noise, scale = (
        float(np.mean(s)) for s in (start.initial.noise, start.initial.ridge.weight_scale)
    )
    separate = z is not u or "representers" in learn
    network = ShrinkageNetwork(
        u,
        z.points if separate else None,
        prior.mean,
        prior.covariance,
        (design.eta, design.within_scale, noise, scale),
    )
    device = torch_device(device, work=10 * examples.x.size * len(u))
    on_device = map_arrays(partial(torch.tensor, device=device), examples)
    u, z = learn_points(network.to(device), on_device, learn)
    return replace(design, landmarks=u, representers=z, shrinkage=None, eta=1.0, within_scale=1.0)


def _thinned(
    sample: EncodedSample, labels: WeightedLabels, covariates: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The fields of `LearningData`, with the largest bags thinned."""
    rank = pd.Series(sample.bag).groupby(sample.bag).cumcount().to_numpy()
    kept = np.sort(np.argsort(rank, kind="stable")[:_KEPT_ROWS])
    # Numbering bags as they turn up in the subsample leaves no trace of their original order.
    bag, positions = pd.factorize(sample.bag[kept])
    shares = sample.weights[kept] / np.bincount(bag, sample.weights[kept])[bag]
    # Sizes are rounded to powers of √2, because each distinct one costs a Cholesky factor.
    sizes = 2.0 ** (np.round(-2.0 * np.log2(np.bincount(bag, shares**2))) / 2.0)
    labels = labels[positions]
    y, errors = (each.reshape(len(positions), -1) for each in (labels.y, labels.error_variance))
    group = np.arange(len(y)) if labels.groups is None else pd.factorize(labels.groups)[0]
    by_bag = sizes, covariates[positions], y, errors, labels.weights, group
    return sample.x[kept], bag, shares, *by_bag
