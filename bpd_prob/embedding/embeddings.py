"""The embeddings of the same bags that `BagRegressor` chooses among, computed in one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from bpd_models.backend import map_arrays
from bpd_models.features.additive import Marginal
from bpd_models.features.landmarks import Landmarks, median_distance, place_landmarks
from bpd_models.features.leaves import Leaves
from bpd_prob.data import Bags, Chunk
from bpd_prob.embedding.pipeline import EncodedSample, Encoder, embed

_SUBSAMPLE, _SUBSAMPLE_CELLS = 20_000, 10**7
_QUANTILES = (0.25, 0.5, 0.75)
# With more features than this, a bag's summary is its means alone.
_SUMMARISED = 64


@dataclass(frozen=True)
class Embeddings:
    """Matrices with a row per bag.

    `additive`, `joint` and `leaves` are mean embeddings. `summaries` are each feature's mean,
    standard deviation, quartiles and extremes, which suit layers that are not linear. An
    embedding that was not asked for has no columns.
    """

    additive: np.ndarray
    joint: np.ndarray
    leaves: np.ndarray
    summaries: np.ndarray
    covariates: np.ndarray
    sizes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Embeddings":
        return map_arrays(lambda values: values[rows], self)

    def canonical_order(self, y: np.ndarray) -> np.ndarray:
        """By label, then by content: the same bags in the same order, however they were given."""
        content = self.summaries @ np.cos(np.arange(self.summaries.shape[1]))
        return np.lexsort((*self.covariates.T, np.round(content, 7), *np.atleast_2d(y.T)[::-1]))


@dataclass(frozen=True, eq=False)
class SampleFeatures:
    """All the features of an encoded sample, summed per bag in one pass."""

    marginals: tuple[Marginal, ...]
    landmarks: Landmarks | None
    leaves: Leaves | None

    @classmethod
    def fit(cls, x: np.ndarray, names: tuple[str, ...], n_landmarks: int, seed: int) -> Self:
        """From a subsample [n, p], for the embeddings in `names`."""
        marginals, landmarks = tuple(Marginal.fit(column, x.shape[1]) for column in x.T), None
        if "joint" in names:
            pairs = zip(marginals, x.T, strict=True)
            scores = np.column_stack([m.normal_scores(*m.locate(column)) for m, column in pairs])
            points = place_landmarks(scores, n_landmarks, seed)
            landmarks = Landmarks.at(points, 0.6 * median_distance(scores))
        leaves = Leaves.fit(x, np.random.default_rng(seed)) if "leaves" in names else None
        return cls(marginals, landmarks, leaves)

    @property
    def widths(self) -> list[int]:
        """The columns of `sums`: landmarks, leaves, means, squares, then each histogram."""
        count, knots = len(self.marginals), [len(m.knots) for m in self.marginals]
        return [len(self.landmarks or ()), len(self.leaves or ()), count, count, *knots]

    def __len__(self) -> int:
        return sum(self.widths)

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str
    ) -> np.ndarray:
        x, bag = _tamed(x), np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        scores, histograms = np.empty_like(x), []
        for column, marginal in enumerate(self.marginals):
            place = marginal.locate(x[:, column])
            scores[:, column] = marginal.normal_scores(*place)
            histograms.append(marginal.histograms(*place, bag, weights))
        weighted = x if weights is None else x * weights[:, None]
        return np.hstack(
            [
                *(
                    [self.landmarks.sums(scores, offsets, weights, device)]
                    if self.landmarks
                    else []
                ),
                *([self.leaves.sums(x, bag, weights)] if self.leaves else []),
                np.add.reduceat(weighted, offsets[:-1]),
                np.add.reduceat(weighted * x, offsets[:-1]),
                *histograms,
            ]
        )


@dataclass(frozen=True, eq=False)
class Embedder:
    """Turns `Bags` into `Embeddings`. It never sees a label."""

    encoder: Encoder
    features: SampleFeatures

    @classmethod
    def fit(cls, bags: Bags, names: tuple[str, ...], n_landmarks: int, seed: int) -> Self:
        rows = min(_SUBSAMPLE, _SUBSAMPLE_CELLS // len(bags.columns))
        sample = EncodedSample.draw(bags, seed, rows)
        return cls(sample.encoder, SampleFeatures.fit(sample.x, names, n_landmarks, seed))

    def __call__(self, bags: Bags, covariates: np.ndarray, device: str) -> Embeddings:
        (sums,) = embed(bags, self.encoder, [self.features], device)
        joint, leaves, means, squares, *histograms = np.split(
            sums, np.cumsum(self.features.widths)[:-1], axis=1
        )
        pairs = list(zip(self.features.marginals, histograms, strict=True))
        summaries = [means]
        if len(pairs) <= _SUMMARISED:
            # The floor keeps the root of a rounding error from looking like a spread.
            summaries.append(np.sqrt(np.maximum(squares - means**2, 1e-8)))
            summaries.append(bags.reduce(partial(_extremes, self.encoder), merge=np.maximum))
            summaries += [m.quantiles(h, _QUANTILES) for m, h in pairs if len(m.knots) > 2]
        additive = np.hstack([h @ m.functions for m, h in pairs])
        # By far the widest embedding, and only shares.
        leaves = leaves.astype(np.float32)
        return Embeddings(
            additive, joint.copy(), leaves, np.hstack(summaries), covariates, bags.effective_sizes
        )


def _tamed(x: np.ndarray) -> np.ndarray:
    """No feature tells a million standard deviations from more, and squares must stay finite."""
    return np.clip(x, -1e6, 1e6)


def _extremes(encoder: Encoder, chunk: Chunk) -> np.ndarray:
    x = _tamed(encoder.transform(chunk.frame))
    both = np.hstack([x, -x])
    if chunk.weights is not None:
        both[chunk.weights == 0] = -np.inf
    return np.maximum.reduceat(both, chunk.offsets[:-1])
