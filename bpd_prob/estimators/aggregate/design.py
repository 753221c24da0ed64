"""From `Bags` to the rows of the aggregate program, in one pass over the people."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.anonymity import FEWEST_EXAMPLES
from bpd_models.features.additive import Marginal
from bpd_models.features.landmarks import Landmarks, median_distance, place_landmarks
from bpd_prob.data import Bags, Chunk, by_example, counted, notify
from bpd_prob.embedding.pipeline import Covariates, EncodedSample, Encoder

Rows = dict[str, np.ndarray]

AREA, SLOPES = "area", "numeric slopes"
# More numeric features than this are replaced by as many principal components.
_MOST_NUMERIC = 128
_MOST_CURVED, _LANDMARKS, _CURVES, _CURVE_ROWS = 32, 24, 16, 4000
# A column with more levels than this has one scale for the area effects of them all.
_MOST_SCALED_LEVELS, _MOST_SCALED_GROUPS = 8, 24
_MOST_CONTEXTS, _MOST_GROUPS = 16, 500
# People of at most this many kinds are merged exactly. Others are binned into a few cells.
# Very many areas get fewer kinds, to keep to this many cells in all.
_MOST_KINDS, _CELLS, _MOST_CELLS = 48, 8, 2**18
_BLOCK_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class PersonFeatures:
    """φ(x): the linear features, and then `curves`, which are smooth functions and interactions.

    The linear features are the encoded ones, after a `rotation` if they are very many. The curves
    are principal components of what the additive and landmark features add to them: `mixing`
    times the linear, additive and landmark features, less `offset`.
    """

    encoder: Encoder
    rotation: np.ndarray | None
    curved: tuple[int, ...]
    marginals: tuple[Marginal, ...]
    landmarks: Landmarks | None
    mixing: np.ndarray
    offset: np.ndarray

    @classmethod
    def fit(cls, sample: EncodedSample, seed: int) -> Self:
        encoder, rotation = sample.encoder, _rotation(sample, seed)
        x = sample.x[:_CURVE_ROWS] if rotation is None else sample.x[:_CURVE_ROWS] @ rotation
        curved = [j for j, column in enumerate(x.T) if len(np.unique(column)) > 2]
        curved = curved if len(curved) <= _MOST_CURVED else []
        marginals = tuple(Marginal.fit(x[:, j], 2 * _MOST_CURVED) for j in curved)
        landmarks = None
        if len(encoder.schema.columns) > 1 and np.ptp(x, axis=0).any():
            points = place_landmarks(x, sample.bag[:_CURVE_ROWS], _LANDMARKS, seed)
            landmarks = Landmarks.at(points, median_distance(x))
        plain = cls(encoder, rotation, tuple(curved), marginals, landmarks, x[:0], x[0])
        raw, p = plain._raw_sums(x, np.arange(len(x) + 1), None), x.shape[1]
        centred = raw - raw.mean(axis=0)
        curves = np.eye(raw.shape[1])[:, p:]
        curves[:p] = -np.linalg.lstsq(centred[:, :p], centred[:, p:], rcond=1e-8)[0]
        # The additive and the landmark features each get the same prior variance.
        n_additive = sum(marginal.functions.shape[1] for marginal in marginals)
        for block in np.split(curves, [n_additive], axis=1):
            variance = np.sum((centred @ block) ** 2) / len(x)
            block *= (variance > 1e-12) / np.sqrt(variance + 1e-12)
        _, spreads, axes = np.linalg.svd(centred @ curves / np.sqrt(len(x)), full_matrices=False)
        curves = curves @ axes[spreads > 1e-3][:_CURVES].T
        mixing = np.hstack([np.eye(raw.shape[1], p), curves])
        return replace(plain, mixing=mixing, offset=np.r_[np.zeros(p), raw.mean(axis=0) @ curves])

    def __len__(self) -> int:
        return len(self.offset)

    @property
    def names(self) -> list[str]:
        """Of the linear features."""
        if self.rotation is None:
            return self.encoder.names
        kept = [self.encoder.names[j] for j in np.flatnonzero(_is_level(self.encoder))]
        return [*kept, *(f"component {j}" for j in range(self.rotation.shape[1] - len(kept)))]

    @property
    def sources(self) -> np.ndarray:
        """The column that each linear feature comes from, or −1 for a principal component."""
        if self.rotation is None:
            return self.encoder.sources
        kept = self.encoder.sources[_is_level(self.encoder)]
        return np.r_[kept, np.full(self.rotation.shape[1] - len(kept), -1)]

    @property
    def is_level(self) -> np.ndarray:
        """Whether each linear feature stands for a level of a category."""
        return _is_level(self.encoder) if self.rotation is None else self.sources >= 0

    def linear(self, frame: pd.DataFrame) -> np.ndarray:
        return self.rotated(self.encoder.transform(frame))

    def rotated(self, encoded: np.ndarray) -> np.ndarray:
        return encoded if self.rotation is None else encoded @ self.rotation

    def times(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """φ · weights [rows, m], from the linear features x and weights [F, m]."""
        mixing, at = self.mixing @ weights, x.shape[1]
        values = x @ mixing[:at] - self.offset @ weights
        for j, marginal in zip(self.curved, self.marginals, strict=True):
            count = marginal.functions.shape[1]
            table, at = marginal.functions @ mixing[at : at + count], at + count
            below, share = marginal.locate(x[:, j])
            values += table[below] + share[:, None] * np.diff(table, axis=0)[below]
        return values + self.landmarks.features(x) @ mixing[at:] if self.landmarks else values

    def sums(self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σw and Σ w φ [runs, 1 + F] over the rows `offsets[i]:offsets[i + 1]` of x."""
        total = np.add.reduceat(weights, offsets[:-1])[:, None]
        sums = self._raw_sums(x, offsets, weights) @ self.mixing - total * self.offset
        return np.hstack([total, sums])

    def _raw_sums(self, x: np.ndarray, offsets: np.ndarray, weights: Any) -> np.ndarray:
        run = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        sums = [np.add.reduceat(x if weights is None else x * weights[:, None], offsets[:-1])]
        for j, marginal in zip(self.curved, self.marginals, strict=True):
            histograms = marginal.histograms(*marginal.locate(x[:, j]), run, weights)
            sums.append(histograms @ marginal.functions)
        if self.landmarks:
            sums.append(self.landmarks.sums(x, offsets, weights, "cpu"))
        return np.hstack(sums)


@dataclass(frozen=True, eq=False)
class PersonCells:
    """The people whose scores φ · `weights` lie nearest to one of the `centres` form a cell."""

    weights: np.ndarray
    centres: np.ndarray

    @classmethod
    def fit(
        cls,
        people: PersonFeatures,
        sample: EncodedSample,
        weights: np.ndarray,
        n_areas: int,
        seed: int,
    ) -> Self:
        """From a sample of people, and the initial weights [F, K]."""
        # The nudge tells apart kinds of people to whom the initial fit gives one score.
        weights = weights + 1e-3 * np.cos(1.0 + np.arange(len(weights)) ** 2)[:, None]
        scores = people.times(people.rotated(sample.x), weights).round(10)
        count = len(np.unique(scores, axis=0))
        if count > min(_MOST_KINDS, _MOST_CELLS // n_areas):
            count = _CELLS * min(weights.shape[1], 2)
        return cls(weights, place_landmarks(scores, sample.bag, count, seed))

    def of(self, people: PersonFeatures, x: np.ndarray) -> np.ndarray:
        scores = people.times(x, self.weights)
        return np.argmin(np.sum(self.centres**2, axis=1) - 2 * scores @ self.centres.T, axis=1)


@dataclass(frozen=True, eq=False)
class AreaEffects:
    """z = `offset` + x · `matrix`: a constant, each group's indicator, and each numeric feature.

    Effect q has the scale called `names[scales[q]]`. Where that is −1, z marks a level that the fit
    never saw, whose effect is as uncertain as a weight is under its prior.
    """

    offset: np.ndarray
    matrix: np.ndarray
    scales: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def fit(cls, people: PersonFeatures, x: np.ndarray) -> Self:
        sources, columns = people.sources, people.encoder.schema.columns
        effects = [(0, 0.0, 1.0, AREA)]
        for j, (name, low, high) in enumerate(zip(people.names, x.min(0), x.max(0), strict=True)):
            levels = np.sum(sources == sources[j])
            if high == low:
                continue
            if np.any((x[:, j] > low) & (x[:, j] < high)):
                effects.append((j, 1.0, 0.0, SLOPES))
                continue
            apart = levels <= _MOST_SCALED_LEVELS and len(effects) <= _MOST_SCALED_GROUPS
            shared = str(columns[sources[j]]) if levels > 1 else SLOPES
            effects.append((j, 1 / (high - low), -low / (high - low), name if apart else shared))
            if levels == 1 and apart:
                effects.append((j, -1 / (high - low), high / (high - low), f"not {name}"))
        features, slopes, offset, names = map(np.array, zip(*effects, strict=True))
        # However many columns there are, their effects together are as large as the area's.
        size = np.where(np.arange(len(names)), count_columns(sources) ** -0.5, 1.0)
        scales, distinct = pd.factorize(names)
        matrix = np.eye(x.shape[1])[:, features] * slopes * size
        offset = offset * size
        for source in np.unique(sources[people.is_level]):
            levels = (sources == source) & (np.ptp(x, axis=0) > 0)
            if levels.any() and np.ptp(sums := x @ levels) < 1e-9:
                offset, matrix = np.r_[offset, sums[0]], np.column_stack([matrix, -1.0 * levels])
                scales = np.r_[scales, -1]
        return cls(offset, matrix, scales, tuple(map(str, distinct)))

    def of(self, features: np.ndarray) -> np.ndarray:
        return self.offset + features[..., : len(self.matrix)] @ self.matrix


@dataclass(frozen=True, eq=False)
class Context:
    """Two standardised functions of an area's mean of each of some `effects`: a line and a bend."""

    effects: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    bend: np.ndarray

    @classmethod
    def fit(cls, means: np.ndarray) -> Self:
        """From the areas' means of z, [n, Q]."""
        std = means.std(axis=0)
        effects = np.sort(
            np.argsort(-std, kind="stable")[: min(_MOST_CONTEXTS, np.sum(std > 1e-6))]
        )
        mean, std = means[:, effects].mean(axis=0), std[effects]
        line = (means[:, effects] - mean) / std
        bent = np.sqrt(1 + line**2)
        level, slope = bent.mean(axis=0), np.mean(bent * line, axis=0)
        spread = np.std(bent - slope * line, axis=0)
        return cls(effects, mean, std, np.stack([level, slope, np.maximum(spread, 0.05)]))

    def of(self, means: np.ndarray) -> np.ndarray:
        """All the lines and then all the bends, [n, 2 · len(effects)]."""
        line = (means[:, self.effects] - self.mean) / self.std
        level, slope, spread = self.bend
        return np.hstack([line, (np.sqrt(1 + line**2) - level - slope * line) / spread])


@dataclass(frozen=True, eq=False)
class AreaDesign:
    """All that turns bags into the program's rows. `groups` are the levels of the higher level."""

    people: PersonFeatures
    effects: AreaEffects
    context: Context
    covariates: Covariates
    groups: tuple[str, ...] | None
    cells: PersonCells | None = None

    @property
    def area_blocks(self) -> list[tuple[str, list[str]]]:
        """The name and the features of each covariate, and of the higher level."""
        blocks = []
        if encoder := self.covariates.encoder:
            names = np.array(encoder.names)
            for at, column in enumerate(encoder.schema.columns):
                blocks.append((str(column), names[encoder.sources == at].tolist()))
        if self.groups is not None:
            blocks.append(("groups", [f"group={level}" for level in self.groups]))
        return blocks

    def rows(self, bags: Bags, groups: Any = None) -> Rows:
        shares, features = cell_means(self.people, self.cells, bags, trim=False)
        return self.cell_rows(shares, features, self.area_rows(bags, shares, features, groups))

    def area_rows(self, bags: Bags, shares: np.ndarray, features: np.ndarray, groups: Any) -> Rows:
        """What an area gives to all of its people: its context, features and unknown levels."""
        known, unknown = [np.empty((len(bags), 0))], [np.empty((len(bags), 0))]
        values = self.covariates.transform(bags)
        if encoder := self.covariates.encoder:
            schema = encoder.schema
            missing = schema.select(bags.covariates).isna().to_numpy()
            known.append(values[:, np.argsort(encoder.sources, kind="stable")])
            unknown.append(missing)
        if self.groups is not None:
            names = np.full(len(bags), None) if groups is None else group_names(groups, bags)
            at = pd.Index(self.groups, dtype=object).get_indexer(names)
            known.append(at[:, None] == np.arange(len(self.groups)))
            unknown.append(at[:, None] < 0)
        elif groups is not None:
            raise ValueError("the model was fitted without groups=, so it knows none of them")
        context = self.context.of(self.effects.of(np.einsum("nc,ncf->nf", shares, features)))
        return {"context": context, "known": np.hstack(known), "unknown": np.hstack(unknown)}

    def cell_rows(self, shares: np.ndarray, features: np.ndarray, areas: Rows) -> Rows:
        """The rows for cells [n, C] of the areas that `area_rows` describes, one area to a row."""
        effects, context = self.effects.of(features), areas["context"]
        own = effects[..., np.tile(self.context.effects, 2)] * context[:, None]
        unknown = np.repeat(areas["unknown"][:, None], shares.shape[1], axis=1)
        return {
            "shares": shares,
            "features": np.concatenate([features, own], axis=-1),
            "effects": np.concatenate([effects, unknown], axis=-1),
            "area_features": np.hstack([context, areas["known"]]),
        }


def cell_means(
    people: PersonFeatures, cells: PersonCells | None, bags: Bags, trim: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's share of its bag [n, C], and its people's mean features [n, C, F].

    With `trim`, a bag's largest cells come first, and cells that no bag fills are left out.
    """
    sums = bags.reduce(partial(_cell_sums, people, cells)).reshape(len(bags), -1, 1 + len(people))
    if trim:
        filled = np.sum(sums[..., 0] > 0, axis=1).max()
        largest = np.argsort(-sums[..., 0], axis=1, kind="stable")[:, :filled]
        sums = np.take_along_axis(sums, largest[..., None], axis=1)
    weights = sums[..., 0]
    features = sums[..., 1:] / np.where(weights > 0, weights, 1.0)[..., None]
    return weights / weights.sum(axis=1, keepdims=True), features


def group_names(groups: Any, bags: Bags) -> np.ndarray:
    """A `groups=` argument as text, with None for blanks."""
    values = pd.Series(by_example(groups, bags, len(bags), "groups")).convert_dtypes()
    return values.astype("string").to_numpy(object, na_value=None)


def group_levels(groups: Any, bags: Bags) -> tuple[str, ...]:
    """The groups that get a weight. The effect of any other is integrated out."""
    sizes = pd.Series(group_names(groups, bags)).value_counts().sort_index()
    largest = sizes[sizes >= FEWEST_EXAMPLES].sort_values(ascending=False, kind="stable")
    kept = largest.index[:_MOST_GROUPS]
    if left_out := int(np.sum(sizes.drop(kept) > 1)):
        notify(
            f"up to {_MOST_GROUPS} groups of three or more areas get an effect of their own, "
            f"and the areas of {counted(left_out, 'smaller group')} are taken as independent"
        )
    return tuple(sorted(kept))


def _cell_sums(people: PersonFeatures, cells: PersonCells | None, chunk: Chunk) -> np.ndarray:
    count, sizes = 1 if cells is None else len(cells.centres), chunk.sizes
    first = np.repeat(np.arange(len(sizes)) * count, sizes)
    weights = np.ones(len(first)) if chunk.weights is None else chunk.weights
    sums = np.zeros((len(sizes) * count, 1 + len(people)))
    for start in range(0, len(first), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        x, cell, weight = people.linear(chunk.frame.iloc[rows]), first[rows], weights[rows]
        if cells is not None:
            cell = cell + cells.of(people, x)
            order = np.argsort(cell, kind="stable")
            x, cell, weight = x[order], cell[order], weight[order]
        starts = np.flatnonzero(np.diff(cell, prepend=-1))
        sums[cell[starts]] += people.sums(x, np.append(starts, len(x)), weight)
    return sums.reshape(len(sizes), -1)


def _is_level(encoder: Encoder) -> np.ndarray:
    indicators = encoder.schema.is_indicator
    return np.r_[indicators, np.zeros(len(encoder.names) - len(indicators), dtype=bool)]


def count_columns(sources: np.ndarray) -> int:
    return max(len(np.unique(sources[sources >= 0])) + int(np.sum(sources < 0)), 1)


def _rotation(sample: EncodedSample, seed: int) -> np.ndarray | None:
    is_level = _is_level(sample.encoder)
    if np.sum(~is_level) <= _MOST_NUMERIC:
        return None
    from sklearn.utils.extmath import randomized_svd

    numbers = sample.x[:_CURVE_ROWS] * ~is_level
    _, spreads, axes = randomized_svd(numbers, _MOST_NUMERIC, n_iter=1, random_state=seed % 2**32)
    levels = np.arange(len(is_level))[:, None] == np.flatnonzero(is_level)
    return np.hstack([levels, axes.T / np.sqrt(np.mean(spreads**2) / len(numbers) + 1e-12)])
