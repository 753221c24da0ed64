"""Simple random samples that do not depend on row order, bag order or partitioning.

Rows are put in a canonical order, by a hash of their values and of their bag's contents, and
the seed draws ranks in that order. Drawing ranks, rather than keeping the smallest hashes, is
what keeps the sample fair when rows repeat. Nothing is sorted in full: a histogram of the hashes
says which bucket holds each rank, and only the rows of those buckets are collected.
A row with a count takes as many ranks as it would if it were repeated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from bpd_prob.data.cells import is_numeric
from bpd_prob.data.storage import InMemory, Piece, Source, offsets_of

T = TypeVar("T")
_CELLS_PER_BLOCK = 2**15  # The intermediate arrays stay in cache.
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio


class Subsample(NamedTuple):
    """Rows in random order, with each one's bag position and weight."""

    frame: pd.DataFrame
    bag: np.ndarray
    weights: np.ndarray | None


class _DistinctRows(NamedTuple):
    """Distinct rows; `facts` has each one's key, weight, bag and number of copies."""

    frame: pd.DataFrame
    facts: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Sampler:
    source: Source
    ids: pd.Index
    n_samples: int

    def draw(self, n: int, seed: int) -> Subsample:
        rng = np.random.default_rng(seed)
        ranks = rng.choice(self.n_samples, min(n, self.n_samples), replace=False)
        starts = self._bucket_starts
        # Binary searches are several times quicker on sorted queries.
        by_rank = np.argsort(ranks)
        ranks = ranks[by_rank]
        buckets = np.searchsorted(starts, ranks, side="right") - 1
        wanted = np.zeros(len(starts) - 1, dtype=bool)
        wanted[buckets] = True

        parts = list(self._map(partial(_collect, self._salts, self._shift, wanted)))
        facts = {name: np.concatenate([p.facts[name] for p in parts]) for name in parts[0].facts}
        order = _canonical_order(facts["key"], facts.get("weight"))
        skipped = np.cumsum(np.diff(starts) * ~wanted)[buckets]
        rows = np.empty_like(ranks)
        ends = np.cumsum(facts["copies"][order])
        rows[by_rank] = order[np.searchsorted(ends, ranks - skipped, side="right")]

        frame = pd.concat([part.frame for part in parts]).iloc[rows].reset_index(drop=True)
        weights = facts["weight"][rows] if "weight" in facts else None
        return Subsample(frame, facts["bag"][rows], weights)

    def _map(self, task: Callable[[Piece, np.ndarray], T]) -> Iterator[T]:
        """Run a task on each piece and its row hashes, which are kept only if the rows are."""
        if isinstance(self.source, InMemory):
            return map(task, self.source.pieces, self._hashes)
        return self.source.map(partial(_with_hashes, task))

    @cached_property
    def _hashes(self) -> list[np.ndarray]:
        return list(self.source.map(lambda piece: hash_rows(piece.chunk.frame)))

    @cached_property
    def _salts(self) -> np.ndarray:
        """A hash of each bag's contents. Only bags with equal contents are told apart by id."""
        sums = np.zeros(len(self.ids), dtype=np.uint64)
        for bags, part in self._map(_sum_hashes):
            sums[bags] += part
        twins = np.flatnonzero(pd.Index(sums).duplicated(keep=False))
        if len(twins):
            names = pd.util.hash_pandas_object(self.ids[twins], index=False).to_numpy()
            twins = twins[np.argsort(names, kind="stable")]
            contents = pd.Series(sums[twins])
            sums[twins] += contents.groupby(contents).cumcount().to_numpy(np.uint64)
        return scramble(sums)

    @property
    def _shift(self) -> np.uint64:
        """Keeps the high bits of a key that number its bucket: a few rows to a bucket."""
        return np.uint64(64 - int(np.clip(self.n_samples.bit_length() - 2, 1, 22)))

    @cached_property
    def _bucket_starts(self) -> np.ndarray:
        counts = np.zeros(2 ** (64 - int(self._shift)), dtype=np.int64)
        for buckets, repeats in self._map(partial(_buckets, self._salts, self._shift)):
            np.add.at(counts, buckets, 1 if repeats is None else repeats)
        return offsets_of(counts)


def _with_hashes(task: Callable[[Piece, np.ndarray], T], piece: Piece) -> T:
    return task(piece, hash_rows(piece.chunk.frame))


def _sum_hashes(piece: Piece, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if (repeats := piece.chunk.repeats) is not None:
        hashes = hashes * repeats.astype(np.uint64)
    return piece.bags, np.add.reduceat(hashes, piece.chunk.offsets[:-1])


def _keys(salts: np.ndarray, piece: Piece, hashes: np.ndarray) -> np.ndarray:
    keys = np.repeat(salts[piece.bags], piece.chunk.sizes)
    keys += hashes
    return keys


def _buckets(
    salts: np.ndarray, shift: np.uint64, piece: Piece, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    return (_keys(salts, piece, hashes) >> shift).astype(np.int32), piece.chunk.repeats


def _canonical_order(keys: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    # Weights only break ties: in the hash, rescaling them would change the sample.
    return np.argsort(keys) if weights is None else np.lexsort((weights, keys))


def _collect(
    salts: np.ndarray, shift: np.uint64, wanted: np.ndarray, piece: Piece, hashes: np.ndarray
) -> _DistinctRows:
    chunk, keys = piece.chunk, _keys(salts, piece, hashes)
    rows = np.flatnonzero(wanted.take((keys >> shift).view(np.int64)))
    bag = piece.bags[np.searchsorted(chunk.offsets, rows, side="right") - 1]
    facts = {"key": keys[rows]}
    if (weights := chunk.unit_weights) is not None:
        facts["weight"] = weights[rows]
    order = _canonical_order(facts["key"], facts.get("weight"))
    is_new = np.arange(len(rows)) == 0
    for values in facts.values():
        is_new[1:] |= np.diff(values[order]) != 0
    first = order[is_new]
    facts = {name: values[first] for name, values in (facts | {"bag": bag}).items()}
    repeats = chunk.repeats
    copies = np.ones(len(rows), dtype=np.int64) if repeats is None else repeats[rows[order]]
    facts["copies"] = np.add.reduceat(copies, np.flatnonzero(is_new))
    return _DistinctRows(chunk.frame.iloc[rows[first]], facts)


def scramble(values: np.ndarray) -> np.ndarray:
    """A one-to-one map of uint64 values in which each bit affects the high bits non-linearly."""
    for _ in range(2):
        values = values ^ (values >> np.uint64(32))
        values *= _ODD
    return values


def hash_rows(frame: pd.DataFrame) -> np.ndarray:
    """A uint64 for each row. Equal numbers hash alike whatever their dtype, as does equal text."""
    numeric = np.array([is_numeric(dtype) for dtype in frame.dtypes], dtype=bool)
    numbers = (frame if numeric.all() else frame.loc[:, numeric]).to_numpy(np.float64)
    factors = scramble(np.arange(1, numbers.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = np.empty(len(frame), dtype=np.uint64)
    step = max(_CELLS_PER_BLOCK // max(len(factors), 1), 256)
    for start in range(0, len(frame), step):
        bits = numbers[start : start + step].view(np.uint64)
        # Small integers differ only in their high bits, which a product would push out.
        folded = bits >> np.uint64(32)
        folded ^= bits
        hashes[start : start + step] = scramble(np.einsum("ij,j->i", folded, factors))
    if not numeric.all():
        text = pd.util.hash_pandas_object(frame.loc[:, ~numeric], index=False)
        hashes = scramble(hashes + text.to_numpy())
    return hashes
