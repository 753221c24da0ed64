"""The embeddings of the same bags that `BagRegressor` chooses among, computed in one pass."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from bpd_models.backend import map_arrays
from bpd_models.features.additive import Marginal
from bpd_models.features.landmarks import Landmarks, median_distance, place_landmarks
from bpd_models.features.leaves import Leaves
from bpd_prob.data import Bags, Chunk, Schema
from bpd_prob.embedding.pipeline import Covariates, EncodedSample, Encoder, embed

_SUBSAMPLE, _SUBSAMPLE_CELLS = 20_000, 10**7
_QUANTILES = (0.25, 0.5, 0.75)
# With more features than this, a bag's summary is its means alone.
_SUMMARISED = 64


@dataclass(frozen=True)
class Embeddings:
    """Matrices with a row per bag.

    `additive`, `joint` and `leaves` are mean embeddings. `summaries` are each feature's mean,
    standard deviation, quartiles and extremes, which suit layers that are not linear. An
    embedding that was not asked for has no columns. `levels` are any `level_shares`.
    """

    additive: np.ndarray
    joint: np.ndarray
    leaves: np.ndarray
    summaries: np.ndarray
    covariates: np.ndarray
    sizes: np.ndarray
    levels: tuple[sparse.csr_array, ...] = ()

    def __getitem__(self, rows: np.ndarray) -> "Embeddings":
        return map_arrays(lambda values: values[rows], self)

    def canonical_order(self, y: np.ndarray) -> np.ndarray:
        """By label, then by content: the same bags in the same order, however they were given."""
        return np.lexsort((*self.content(), *np.atleast_2d(y.T)[::-1]))

    def content(self) -> list[np.ndarray]:
        """Keys for `np.lexsort` that tell bags apart, and put those of one level side by side."""
        hashes = (
            part @ np.cos(np.arange(part.shape[1])) for part in (self.summaries, *self.levels)
        )
        return [*self.covariates.T, *(np.round(each, 7) for each in hashes)]


@dataclass(frozen=True, eq=False)
class SampleFeatures:
    """All the features of an encoded sample, summed per bag in one pass."""

    marginals: tuple[Marginal, ...]
    landmarks: Landmarks | None
    leaves: Leaves | None

    @classmethod
    def fit(
        cls, sample: EncodedSample, names: tuple[str, ...], n_landmarks: int, seed: int
    ) -> Self:
        """For the embeddings in `names`."""
        x = sample.x
        marginals, landmarks = tuple(Marginal.fit(column, x.shape[1]) for column in x.T), None
        if "joint" in names:
            pairs = zip(marginals, x.T, strict=True)
            scores = np.column_stack([m.normal_scores(*m.locate(column)) for m, column in pairs])
            points = place_landmarks(scores, sample.bag, n_landmarks, seed)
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
        sums, scores = np.empty((len(offsets) - 1, len(self))), np.empty_like(x)
        joint, leaves, means, squares, *histograms = self.split(sums)
        for column, marginal in enumerate(self.marginals):
            place = marginal.locate(x[:, column])
            histograms[column][:] = marginal.histograms(*place, bag, weights)
            if self.landmarks:
                scores[:, column] = marginal.normal_scores(*place)
        if self.landmarks:
            joint[:] = self.landmarks.sums(scores, offsets, weights, device)
        if self.leaves:
            self.leaves.sums(x, bag, weights, leaves)
        weighted = x if weights is None else x * weights[:, None]
        means[:] = np.add.reduceat(weighted, offsets[:-1])
        squares[:] = np.add.reduceat(weighted * x, offsets[:-1])
        return sums

    def split(self, sums: np.ndarray) -> list[np.ndarray]:
        """Views of the parts of `sums` [bags, len(self)]."""
        return np.split(sums, np.cumsum(self.widths)[:-1], axis=1)


@dataclass(frozen=True, eq=False)
class Embedder:
    """Turns `Bags` into `Embeddings`. It never sees a label."""

    encoder: Encoder
    features: SampleFeatures

    @classmethod
    def fit(cls, bags: Bags, names: tuple[str, ...], n_landmarks: int, seed: int) -> Self:
        rows = min(_SUBSAMPLE, _SUBSAMPLE_CELLS // len(bags.columns))
        sample = EncodedSample.draw(bags, seed, rows)
        return cls(sample.encoder, SampleFeatures.fit(sample, names, n_landmarks, seed))

    def keeping(self, names: Collection[str]) -> Self:
        """An embedder that spares itself the joint embedding and the leaves unless `names` them."""
        landmarks = self.features.landmarks if "joint" in names else None
        leaves = self.features.leaves if "leaves" in names else None
        return replace(self, features=replace(self.features, landmarks=landmarks, leaves=leaves))

    def __call__(self, bags: Bags, covariates: np.ndarray, device: str) -> Embeddings:
        (sums,) = embed(bags, self.encoder, [self.features], device)
        joint, leaves, means, squares, *histograms = self.features.split(sums)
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


def level_shares(
    bags: Bags, encoder: Encoder, covariates: Covariates
) -> tuple[sparse.csr_array, ...]:
    """Each bag's shares [bags, 1 + levels] in each category that has too many levels to encode.

    The first column is for blanks and new levels. The samples' categories precede the covariates'.
    """
    found, schema = [], encoder.schema
    for column in with_many_levels(schema):
        totals = bags.reduce_sparse(partial(_level_totals, schema, column))
        found.append(sparse.diags_array(1 / bags.total_weights) @ totals)
    if covariates.encoder:
        schema, table = covariates.encoder.schema, Chunk(bags.covariates, np.arange(len(bags) + 1))
        found += [_level_totals(schema, column, table) for column in with_many_levels(schema)]
    return tuple(found)


def with_many_levels(schema: Schema) -> list[int]:
    """The positions of the columns in which some levels share an indicator."""
    return [column for column, pooled in enumerate(schema.pooled) if pooled]


def _level_totals(schema: Schema, column: int, chunk: Chunk) -> sparse.csr_array:
    codes = schema.level_codes(chunk.frame)[column] + 1
    weights = np.ones(len(codes)) if chunk.weights is None else chunk.weights
    bag = np.repeat(np.arange(len(chunk.sizes)), chunk.sizes)
    shape = len(chunk.sizes), 1 + len(schema.levels(column))
    return sparse.csr_array((weights, (bag, codes)), shape)


def _tamed(x: np.ndarray) -> np.ndarray:
    """No feature tells a million standard deviations from more, and squares must stay finite."""
    return np.clip(x, -1e6, 1e6)


def _extremes(encoder: Encoder, chunk: Chunk) -> np.ndarray:
    x = _tamed(encoder.transform(chunk.frame))
    both = np.hstack([x, -x])
    if chunk.weights is not None:
        both[chunk.weights == 0] = -np.inf
    return np.maximum.reduceat(both, chunk.offsets[:-1])
