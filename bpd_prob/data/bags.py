"""Ragged collections of samples, one collection to a label."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bpd_prob.data.cells import as_pandas
from bpd_prob.data.names import (
    Names,
    as_list,
    check_distinct,
    counted,
    find_columns,
    listing,
    notify,
)
from bpd_prob.data.sampling import Sampler, Subsample
from bpd_prob.data.schema import Schema
from bpd_prob.data.storage import Chunk, InMemory, Piece, Source, offsets_of, split_source

_EXPECTED = "bags are a Bags object, or a list with one 2-D array or DataFrame of samples per bag"


class Bags:
    """Bags of samples, held in memory, streamed from a file or spread over a Dask cluster.

    `read_bags` makes them from a long table. From one 2-D array or DataFrame for each bag:

    >>> bags = Bags([np.ones((3, 2)), np.zeros((1, 2))], ids=["a", "b"])
    >>> bags.sizes, list(bags[[1]].ids)
    (array([3, 1]), ['b'])

    `weights` has an array of positive survey weights for each bag, and `covariates` a row of
    bag-level values for each. `counts` has an array for each bag that says how many samples each
    row stands for. Without `ids`, bags are known by their positions. From other `Bags`, only the
    samples are taken, with their weights and counts.

    >>> Bags([[[0.0], [1.0]]], counts=[[1500, 500]])
    Bags(1 bag, 2,000 samples, 1 feature)
    """

    def __init__(
        self,
        samples: "Sequence[ArrayLike | pd.DataFrame] | Bags | Source",
        *,
        ids: ArrayLike | None = None,
        weights: Sequence[ArrayLike] | None = None,
        counts: Sequence[ArrayLike] | None = None,
        covariates: ArrayLike | pd.DataFrame | None = None,
    ) -> None:
        if isinstance(samples, Bags):
            if weights is not None or counts is not None:
                raise ValueError("Bags already have their weights and counts, and take no others")
            samples = samples._source
        elif not isinstance(samples, Source):
            rows, sizes = _stack(samples)
            per_row = [_join("weights", weights, sizes), _join("counts", counts, sizes)]
            if not (kept := _without_padding(rows, sizes)).all():
                rows, sizes = rows[kept], np.add.reduceat(kept, offsets_of(sizes)[:-1], dtype=int)
                per_row = [each if each is None else each[kept] for each in per_row]
            samples = _in_memory(rows, sizes, ids, *per_row)
        self._source: Source = samples
        n = self._source.n_bags
        self.has_ids = ids is not None
        self._unseen: tuple[Schema, np.ndarray] | None = None
        self.ids: pd.Index = pd.RangeIndex(n) if ids is None else _as_index(ids)
        # The arguments with which `read_bags` finds the key, weight and count columns of new data.
        self.reading: dict[str, Any] = {"bag": [n for n in self.ids.names if isinstance(n, str)]}
        table = pd.DataFrame(index=range(n)) if covariates is None else as_pandas(covariates)
        table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
        for name, length in (("ids", len(self.ids)), ("covariates", len(table))):
            if length != n:
                raise ValueError(f"{name} has length {length} for {counted(n, 'bag')}")
        self.covariates: pd.DataFrame = table.set_axis(self.ids)

    @classmethod
    def from_rows(
        cls,
        rows: np.ndarray | pd.DataFrame,
        sizes: ArrayLike,
        *,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        covariates: ArrayLike | pd.DataFrame | None = None,
    ) -> "Bags":
        """Bags of `sizes` consecutive rows, without a copy. Weights and counts are for each row."""
        return cls(_in_memory(rows, sizes, ids, weights, counts), ids=ids, covariates=covariates)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        samples, features = int(self.sizes.sum()), len(self.columns)
        parts = counted(len(self), "bag"), counted(samples, "sample"), counted(features, "feature")
        return f"Bags({', '.join(parts)})"

    def __getitem__(self, key: Any) -> Any:
        """The bags at an integer array, slice or mask; for one integer, that bag's samples."""
        if isinstance(key, tuple) and key[1:] == (...,):  # How scikit-learn takes rows.
            key = key[0]
        positions = np.arange(len(self))[key]
        if positions.ndim == 0:
            return self.samples(int(positions))
        source = self._source.transformed(partial(Piece.take, positions=positions), len(positions))
        taken = Bags(source, ids=self.ids[positions], covariates=self.covariates.iloc[positions])
        taken.has_ids, taken.reading = self.has_ids, self.reading
        taken.totals = self.totals[positions]
        taken._unseen = self._unseen and (self._unseen[0], self._unseen[1][positions])
        return taken

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def columns(self) -> pd.Index:
        """The names of the samples' features."""
        return self._source.columns

    @property
    def sizes(self) -> np.ndarray:
        """Each bag's number of samples, to which a row adds its count."""
        return self.totals[:, 0].astype(np.int64)

    @property
    def total_weights(self) -> np.ndarray:
        """Σw for each bag, which is its size if there are no weights."""
        return self.totals[:, 1].copy()

    @property
    def effective_sizes(self) -> np.ndarray:
        """Kish's (Σw)² / Σw² for each bag, which is its size if there are no weights."""
        return self.totals[:, 1] ** 2 / self.totals[:, 2]

    def reduce(
        self, summarise: Callable[[Chunk], np.ndarray], merge: Callable = np.add
    ) -> np.ndarray:
        """One pass over the samples, giving [n_bags, k].

        `summarise(chunk)` returns [m, k] for the chunk's m bags, and `merge` joins the results
        of a bag that spans chunks. On Dask, `summarise` is pickled and runs on the workers.

        >>> bags = Bags([[[1.0], [3.0]], [[5.0]]])
        >>> bags.reduce(lambda chunk: chunk.sum(chunk.frame.to_numpy())).tolist()
        [[4.0], [5.0]]
        """
        result, counts = None, np.zeros(len(self), dtype=np.int64)
        known = vars(self).get("totals")
        for bags, sizes, part in self._source.map(partial(_summarise, summarise)):
            if result is None:
                result = np.empty((len(self), *part.shape[1:]), np.result_type(part, np.int64))
            again = counts[bags] > 0
            earlier = result[bags[again]]
            result[bags] = part
            result[bags[again]] = merge(earlier, part[again])
            counts[bags] += sizes
        if not len(self):
            raise ValueError("there are no bags; the selection is empty")
        if result is None or (known is not None and not np.array_equal(counts, known[:, 0])):
            raise ValueError("the samples have changed since read_bags read them; call it again")
        return result

    def reduce_sparse(self, summarise: Callable[[Chunk], sparse.sparray]) -> sparse.csr_array:
        """Like `reduce`, for sums [m, k] that are mostly zero."""
        bags, parts = zip(*self._source.map(partial(_summarise_sparse, summarise)), strict=True)
        owners = np.concatenate(bags)
        places = np.ones(len(owners)), (owners, np.arange(len(owners)))
        return sparse.csr_array(places, (len(self), len(owners))) @ sparse.vstack(parts, "csr")

    def subsample(self, n: int, seed: int) -> Subsample:
        """A simple random sample of n rows, or all if there are fewer, in random order.

        It does not depend on the order of rows or bags, nor on how they are stored.
        """
        return self._sampler.draw(n, seed)

    def split(self, by: Names) -> tuple["Bags", pd.DataFrame]:
        """The subgroups of each bag, and a row for each: its `parent`'s position and its values."""
        columns = find_columns(as_list(by), self.columns, "subgroup")
        source, groups = split_source(self._source, columns)
        parents = self.ids[groups["parent"]]
        levels = [parents.get_level_values(level) for level in range(parents.nlevels)]
        ids = pd.MultiIndex.from_arrays([*levels, *(groups[name] for name in columns)])
        return Bags(source, ids=ids, covariates=self.covariates.iloc[groups["parent"]]), groups

    def samples(self, position: int) -> pd.DataFrame:
        """The rows of one bag."""
        return self.chunk(position).frame

    def chunk(self, position: int) -> Chunk:
        """The rows of one bag with their weights and counts, in memory."""
        return self[[position]].collect()

    def collect(self) -> Chunk:
        """All the rows in memory, in the order of the bags, with their weights and counts."""
        if isinstance(self._source, InMemory):
            chunk = self._source.whole.chunk
        else:
            chunk = Piece.joining(list(self._source.map(Piece._make))).chunk
        return replace(chunk, frame=chunk.frame.reset_index(drop=True))

    def changed(self, change: Callable[[pd.DataFrame], pd.DataFrame], covariates: Any) -> "Bags":
        """The same bags with other covariates, and a change to the cells of each chunk."""
        source = self._source.transformed(partial(_changed, change), len(self))
        bags = Bags(source, ids=self.ids, covariates=covariates)
        bags.totals = self.totals
        return bags

    def unseen_share(self, schema: Schema) -> np.ndarray:
        """The share of each bag that has a cell which is `unseen` under a schema."""
        if self._unseen is None or self._unseen[0] is not schema:
            weights = self.reduce(partial(_unseen_weight, schema))[:, 0]
            self._unseen = schema, weights / self.total_weights
        return self._unseen[1]

    def schema(self) -> Schema:
        """The types and categories of all the samples."""
        return self._schema

    @cached_property
    def _schema(self) -> Schema:
        return self._source.schema().with_features()

    @cached_property
    def totals(self) -> np.ndarray:
        """Each bag's number of samples, Σw and Σw²: [n_bags, 3]."""
        return self.reduce(Chunk.totals)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._source, self.ids, int(self.sizes.sum()))


def as_bags(X: Any) -> Bags:
    """`Bags` as they are, or from a list of 2-D arrays or DataFrames."""
    return X if isinstance(X, Bags) else Bags(X)


def _as_index(ids: ArrayLike) -> pd.Index:
    return ids if isinstance(ids, pd.Index) else pd.Index(ids)


def _changed(change: Callable[[pd.DataFrame], pd.DataFrame], piece: Piece) -> Piece:
    return piece._replace(chunk=replace(piece.chunk, frame=change(piece.chunk.frame)))


def _unseen_weight(schema: Schema, chunk: Chunk) -> np.ndarray:
    if not (unseen := schema.unseen(chunk.frame)).any():
        return np.zeros((len(chunk.sizes), 1))
    return chunk.sum(np.max(unseen, axis=1)[:, None])


def _summarise(summarise: Callable, piece: Piece) -> tuple[np.ndarray, ...]:
    return piece.bags, piece.chunk.n_samples(), np.asarray(summarise(piece.chunk))


def _summarise_sparse(summarise: Callable, piece: Piece) -> tuple[np.ndarray, sparse.sparray]:
    return piece.bags, summarise(piece.chunk)


def _stack(samples: Any) -> tuple[np.ndarray | pd.DataFrame, np.ndarray]:
    """All the rows, and the number in each bag, from an array or DataFrame for each bag."""
    if isinstance(samples, np.ndarray | pd.Series) and samples.ndim in (1, 3):
        samples = list(samples)
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"X is a {type(samples).__name__}, but {_EXPECTED}; "
            "for a long table use read_bags(table, bag=...)"
        )
    if not samples:
        raise ValueError(f"X is empty, but {_EXPECTED}")
    if hasattr(samples[0], "__arrow_c_stream__"):
        samples = list(map(as_pandas, samples))
    rows = (
        _stack_frames(samples) if isinstance(samples[0], pd.DataFrame) else _stack_arrays(samples)
    )
    return rows, np.fromiter(map(len, samples), np.int64, len(samples))


def _without_padding(rows: np.ndarray | pd.DataFrame, sizes: np.ndarray) -> np.ndarray:
    """Marks the samples. Blank rows are padding if all stand at the ends, or all at the starts."""
    frame, everything = pd.DataFrame(rows, copy=False), np.ones(len(rows), dtype=bool)
    # One blank cell is a sample like any other, unless it evens out the bags' lengths.
    if sizes.min() < 1 or (frame.shape[1] == 1 and (np.ptp(sizes) or len(sizes) == 1)):
        return everything
    if not frame.iloc[:, :1].isna().any(axis=None):
        return everything
    kept = frame.notna().any(axis=1).to_numpy()
    steps = np.delete(np.diff(kept.astype(int)), offsets_of(sizes)[1:-1] - 1)
    if kept.all() or (np.any(steps > 0) and np.any(steps < 0)):
        return everything
    if not np.logical_or.reduceat(kept, offsets_of(sizes)[:-1]).all():
        return everything
    notify(
        f"left out {counted(int(np.sum(~kept)), 'row')} of blanks, which pad the bags; if they are "
        "samples, use Bags.from_rows"
    )
    return kept


def _join(name: str, arrays: Any, sizes: np.ndarray) -> np.ndarray | None:
    if arrays is not None and list(map(np.size, arrays)) != sizes.tolist():
        raise ValueError(f"{name} needs an array for each bag, with a value for each sample")
    return None if arrays is None else np.concatenate(arrays)


def _in_memory(rows: Any, sizes: Any, ids: Any, weights: Any, counts: Any) -> InMemory:
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, copy=False)
    frame, sizes = frame.copy(deep=False), np.asarray(sizes)
    check_distinct(frame.columns)
    if np.any(sizes < 1):
        raise ValueError(f"bag {np.argmax(sizes < 1)} is empty; each needs at least one sample")
    if sizes.sum() != len(frame):
        raise ValueError(f"the sizes add up to {sizes.sum()}, but there are {len(frame)} rows")
    if weights is not None:
        weights = np.asarray(weights, dtype=np.float64)
        if weights.shape != (len(frame),) or not np.all((weights > 0) & np.isfinite(weights)):
            raise ValueError("weights needs one positive, finite number for each sample")
    kept: np.ndarray | slice = slice(None)
    if counts is not None:
        counts = np.asarray(counts, dtype=np.float64)
        _check_counts(counts, sizes, pd.RangeIndex(len(sizes)) if ids is None else _as_index(ids))
        kept = counts > 0
        sizes = np.add.reduceat(kept, offsets_of(sizes)[:-1], dtype=np.int64)
    chunk = Chunk.ungrouped(frame, weights, counts).rows(kept, offsets_of(sizes))
    return InMemory(Piece(np.arange(len(sizes)), chunk), len(sizes))


def _check_counts(counts: np.ndarray, sizes: np.ndarray, ids: pd.Index) -> None:
    if counts.shape != (sizes.sum(),):
        raise ValueError("counts needs one number for each row")
    starts = offsets_of(sizes)[:-1]
    faults = {
        "a count that is negative, blank or infinite": np.logical_or.reduceat(
            (counts < 0) | ~np.isfinite(counts), starts
        ),
        "no samples, since all its counts are zero": np.maximum.reduceat(counts, starts) == 0,
    }
    for fault, wrong in faults.items():
        if wrong.any():
            first = listing(ids[np.flatnonzero(wrong)[:1]])
            raise ValueError(f"bag {first} has {fault}; correct it, or leave the bag out")


def _stack_frames(frames: Any) -> pd.DataFrame:
    columns = frames[0].columns
    for position, frame in enumerate(frames):
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"bag 0 is a DataFrame but bag {position} is not; use one type for all")
        if not frame.columns.equals(columns) and set(frame.columns) != set(columns):
            odd = listing(set(frame.columns) ^ set(columns))
            raise ValueError(f"bags 0 and {position} have different columns: only one has {odd}")
    return pd.concat(frames, ignore_index=True)


def _stack_arrays(arrays: Any) -> np.ndarray:
    try:
        is_masked = np.ma.isMaskedArray(arrays[0])
        rows = (
            np.ma.concatenate(arrays).astype(float).filled(np.nan)
            if is_masked
            else np.concatenate(arrays)
        )
    except ValueError as error:
        raise ValueError(_describe_shapes(arrays)) from error
    if rows.ndim != 2:
        raise ValueError(_describe_shapes(arrays))
    if rows.dtype.kind == "c":
        raise ValueError("the samples are complex; pass their real and imaginary parts as features")
    return rows


def _describe_shapes(arrays: Any) -> str:
    shapes = [np.shape(array) for array in arrays]
    position = next(i for i, s in enumerate(shapes) if len(s) != 2 or s[1] != shapes[0][1])
    if len(shapes[position]) != 2:
        return f"bag {position} has shape {shapes[position]}, but {_EXPECTED}: [samples, features]"
    return f"bag {position} has {shapes[position][1]} features, but bag 0 has {shapes[0][1]}"
