"""The features of the poster's models, and the search that chooses their width and scales."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY
from bpd_models.features.landmarks import DoubleSum, KernelExpansion, Landmarks
from bpd_models.initial_fit import InitialFit, WeightedLabels
from bpd_models.programs.shrinkage import sampling_variance
from bpd_models.shrinkage.posterior import EmbeddingPosterior
from bpd_prob.data import Bags, offsets_of
from bpd_prob.embedding.pipeline import Covariates, EncodedSample, Encoder, embed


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

    @property
    def names(self) -> list[str]:
        """Of the features."""
        count = len(self.representers) if self.whitening is None else self.whitening.shape[1]
        return [f"point {i}" for i in range(count)] + self.covariates.names

    def unshrunk(self) -> Self:
        """The design whose features are the empirical embeddings at the same points."""
        return replace(self, landmarks=self.representers, shrinkage=None)

    def with_covariates(
        self, embedded: np.ndarray, covariates: np.ndarray, spread: float = 1.0
    ) -> tuple[Self, np.ndarray]:
        """With covariates that together vary `spread` times as much as the embeddings do.

        The features of those bags are returned too.
        """
        variance = embedded.var(axis=0).sum()
        scale = spread * np.sqrt(
            (variance if variance > 1e-20 else 1.0) / (covariates.shape[1] or 1)
        )
        features = np.hstack([embedded, scale * covariates])
        return replace(self, covariate_scale=float(scale)), features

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
        if not self.covariates.names:
            return embedded
        return np.hstack([embedded, self.covariate_scale * self.covariates.transform(bags)])

    def features_times(self, bags: Bags, weights: np.ndarray, device: str) -> np.ndarray:
        """`features(bags) @ weights` for weights [d, D], if possible without the features."""
        if self.shrinkage is not None or not isinstance(self.landmarks, Landmarks):
            return self.features(bags, device) @ weights
        own, others = np.split(weights, [len(self.landmarks)])
        (means,) = embed(bags, self.encoder, [KernelExpansion(self.landmarks, own)], device)
        return means + self.covariate_scale * self.covariates.transform(bags) @ others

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


# Multiples of a candidate's own η and Σ, and of the scale at which the covariates together vary
# as much as the embedding does. Each search starts in the middle.
_MULTIPLES = tuple(4.0**power for power in range(-6, 7))
# More bags than this would only sharpen differences that no longer matter.
_MOST_BAGS = 4000
# Chance alone gains this much log score about one time in twenty. So where the labels cannot tell
# (few bags, or equal sizes), a choice stays at its start and does not flatter the fit.
_WORTH_A_STEP = 2.0


class Candidate(NamedTuple):
    """A design, and the training bags' empirical embeddings [n, L] under it."""

    design: Design
    embeddings: np.ndarray


class Choice(NamedTuple):
    """A design, the training bags' features [n, d] under it, and the initial fit to them.

    The weights of the `labels` have been discounted for the correlation within groups.
    """

    design: Design
    features: np.ndarray
    labels: WeightedLabels
    initial: InitialFit


@dataclass(frozen=True, eq=False)
class Search:
    """The training bags' labels, effective sizes and encoded covariates.

    `scales` holds the `noise` and `weight_scale` that the user fixed.
    """

    labels: WeightedLabels
    sizes: np.ndarray
    covariates: Covariates
    covariate_values: np.ndarray
    scales: Mapping[str, float | None]

    def best(
        self,
        candidates: Sequence[Callable[[], Candidate]],
        free_eta: bool = False,
        free_within: bool = False,
    ) -> Choice:
        """Climb to the best score of an initial fit.

        Candidates go from narrow to wide, and are built on demand.
        """
        built = [cache(candidate) for candidate in candidates]
        free = free_eta, free_within, bool(self.covariates.names)
        grids = [_MULTIPLES if searched else (1.0,) for searched in free]
        shape = len(built), *map(len, grids)
        middle = tuple(length // 2 for length in shape)
        # Taken evenly through an order that the bags' own order has no part in.
        order = np.argsort(built[middle[0]]().embeddings.sum(axis=1), kind="stable")
        some = order[:: -(-len(order) // _MOST_BAGS)]

        def at(place: tuple[int, ...], rows: np.ndarray | slice) -> tuple[Design, np.ndarray]:
            eta, within, spread = (grid[i] for grid, i in zip(grids, place[1:], strict=True))
            design, embeddings = built[place[0]]()
            design = design.scaled(eta, within)
            embedded = design.embedded(embeddings[rows], self.sizes[rows])
            return design.with_covariates(embedded, self.covariate_values[rows], spread)

        def score(place: tuple[int, ...]) -> float:
            return self._fit(*at(place, some), compared, self.sizes[some]).score

        compared = self.labels[some].discounted(at(middle, some)[1])
        design, features = at(_climb(score, shape), slice(None))
        labels = self.labels.discounted(features)
        return Choice(design, features, labels, self._fit(design, features, labels, self.sizes))

    def _fit(
        self, design: Design, features: np.ndarray, labels: WeightedLabels, sizes: np.ndarray
    ) -> InitialFit:
        if design.shrinkage is None:
            return InitialFit.linear(features, labels, **self.scales)
        data = design.uncertainty() | {"size": sizes, "outputs": outputs_of(labels.y)}
        variance_of = partial(sampling_variance, NUMPY, data=data)
        return InitialFit.reweighted(features, labels, variance_of, **self.scales)


def outputs_of(y: np.ndarray) -> int | None:
    """A program's "outputs": None for labels [n], and D for labels [n, D]."""
    return y.shape[1] if y.ndim == 2 else None


def _climb(score: Callable[[tuple[int, ...]], float], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A local maximum on a grid, by steps along its axes from the middle."""
    if max(shape) == 1:
        return (0,) * len(shape)
    score, place = cache(score), tuple(length // 2 for length in shape)
    while True:
        neighbours = [
            (*place[:axis], place[axis] + step, *place[axis + 1 :])
            for axis, length in enumerate(shape)
            for step in (1, -1)
            if 0 <= place[axis] + step < length
        ]
        best = max(neighbours, key=score)
        if not score(best) > score(place) + _WORTH_A_STEP:
            return place
        place = best


# Ten billion kernel values, and an eigendecomposition of about the same cost.
MOST_SAMPLES, MOST_BAGS = 100_000, 3_000


def check_exact_size(bags: Bags) -> None:
    """Refuse, before any work, a double sum that would take hours or exhaust memory."""
    samples = int(bags.sizes.sum())
    if samples > MOST_SAMPLES or len(bags) > MOST_BAGS:
        raise ValueError(
            f"n_landmarks=None compares every pair of samples, and is limited to {MOST_SAMPLES:,} "
            f"samples in {MOST_BAGS:,} bags, but there are {samples:,} in {len(bags):,}: use "
            "landmarks, such as n_landmarks=500"
        )


def exact_candidate(bags: Bags, design: Design, landmarks: Landmarks, device: str) -> Candidate:
    """Features whose inner products are the double sums K_ij under the kernel of `landmarks`.

    Ridge regression on K^(−1/2) (⟨μ̂, μ̂_i⟩)_i is kernel ridge regression.
    """
    sample = EncodedSample.draw(bags, 0, int(bags.sizes.sum()), design.encoder)
    order = np.argsort(sample.bag, kind="stable")
    shares = sample.weights / bags.total_weights[sample.bag]
    samples = replace(landmarks, points=sample.x[order])
    double_sum = DoubleSum(samples, offsets_of(bags.sizes), shares[order])
    (gram,) = embed(bags, design.encoder, [double_sum], device)
    values, vectors = np.linalg.eigh((gram + gram.T) / 2)
    kept = values > 1e-12 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    exact = replace(design, landmarks=double_sum, representers=double_sum, whitening=whitening)
    return Candidate(exact, gram)
