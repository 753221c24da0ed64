"""Ragged collections of samples, one collection to a label."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_prob.data.names import Names, as_list, check_distinct, counted, find_columns, listing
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
    bag-level values for each. Without `ids`, bags are known by their positions.
    """

    def __init__(
        self,
        samples: Sequence[ArrayLike | pd.DataFrame] | Source,
        *,
        ids: ArrayLike | None = None,
        weights: Sequence[ArrayLike] | None = None,
        covariates: ArrayLike | pd.DataFrame | None = None,
    ) -> None:
        self._source = samples if isinstance(samples, Source) else stack(samples, weights)
        n = self._source.n_bags
        self.has_ids = ids is not None
        self.ids: pd.Index = pd.RangeIndex(n) if ids is None else _as_index(ids)
        table = pd.DataFrame(index=range(n)) if covariates is None else pd.DataFrame(covariates)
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
        covariates: ArrayLike | pd.DataFrame | None = None,
    ) -> "Bags":
        """Bags of consecutive rows, without a copy. `weights` has one value for each row."""
        return cls(from_rows(rows, sizes, weights), ids=ids, covariates=covariates)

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
        taken.has_ids = self.has_ids
        taken.totals = self.totals[positions]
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
        """The rows of one bag with their weights, in memory."""
        chunks = list(self[[position]]._source.map(attrgetter("chunk")))
        frame = pd.concat([chunk.frame for chunk in chunks], ignore_index=True)
        weighted = chunks[0].weights is not None
        weights = np.concatenate([chunk.weights for chunk in chunks]) if weighted else None
        return Chunk(frame, offsets_of(np.array([len(frame)])), weights)

    def schema(self) -> Schema:
        """The types and categories of all the samples."""
        return self._schema

    @cached_property
    def _schema(self) -> Schema:
        return self._source.schema()

    @cached_property
    def totals(self) -> np.ndarray:
        """Each bag's count, Σw and Σw²: [n_bags, 3]."""
        return self.reduce(_totals)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._source, self.ids, int(self.sizes.sum()))


def as_bags(X: Any) -> Bags:
    """`Bags` as they are, or from a list of 2-D arrays or DataFrames."""
    return X if isinstance(X, Bags) else Bags(X)


def _as_index(ids: ArrayLike) -> pd.Index:
    return ids if isinstance(ids, pd.Index) else pd.Index(ids)


def _summarise(summarise: Callable, piece: Piece) -> tuple[np.ndarray, ...]:
    return piece.bags, piece.chunk.sizes, np.asarray(summarise(piece.chunk))


def _totals(chunk: Chunk) -> np.ndarray:
    if chunk.weights is None:
        return np.repeat(chunk.sizes[:, None].astype(np.float64), 3, axis=1)
    powers = np.column_stack([np.ones_like(chunk.weights), chunk.weights])
    return np.column_stack([chunk.sizes, chunk.sum(powers)])


def stack(samples: Any, weights: Any) -> InMemory:
    """From one [size, features] array or DataFrame for each bag, and one array of weights."""
    if isinstance(samples, np.ndarray | pd.Series) and samples.ndim in (1, 3):
        samples = list(samples)
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"X is a {type(samples).__name__}, but {_EXPECTED}; "
            "for a long table use read_bags(table, bag=...)"
        )
    if not samples:
        raise ValueError(f"X is empty, but {_EXPECTED}")
    rows = (
        _stack_frames(samples) if isinstance(samples[0], pd.DataFrame) else _stack_arrays(samples)
    )
    sizes = np.fromiter(map(len, samples), np.int64, len(samples))
    if weights is not None:
        if list(map(np.size, weights)) != sizes.tolist():
            raise ValueError("weights needs an array for each bag, with a value for each sample")
        weights = np.concatenate(weights)
    return from_rows(rows, sizes, weights)


def from_rows(
    rows: np.ndarray | pd.DataFrame, sizes: ArrayLike, weights: ArrayLike | None
) -> InMemory:
    """From all the rows [samples, features], and the number in each bag."""
    frame, sizes = pd.DataFrame(rows, copy=False), np.asarray(sizes)
    check_distinct(frame.columns)
    if np.any(sizes < 1):
        raise ValueError(f"bag {np.argmax(sizes < 1)} is empty; each needs at least one sample")
    if sizes.sum() != len(frame):
        raise ValueError(f"the sizes add up to {sizes.sum()}, but there are {len(frame)} rows")
    if weights is not None:
        weights = np.asarray(weights, dtype=np.float64)
        if weights.shape != (len(frame),) or not np.all((weights > 0) & np.isfinite(weights)):
            raise ValueError("weights needs one positive, finite number for each sample")
    chunk = Chunk(frame, offsets_of(sizes), weights)
    return InMemory(Piece(np.arange(len(sizes)), chunk), len(sizes))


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
        rows = np.concatenate(arrays)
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
