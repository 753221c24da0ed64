"""Labels, from arrays, tensors or streams of batches, reduced to distinct values and counts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bpd_models.priors.interface import require_within

# Thinning to this many values moves no quantile by more than 1/65,536 in probability.
_MAX_VALUES = 2**16
_EXTREMES_KEPT = 32


@dataclass(frozen=True, eq=False)
class Tally:
    """Sorted distinct labels [m] or [m, D], and how often each occurs [m].

    Sorting makes every fit independent of the order of the rows.
    """

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, y: Any, mask: Any = None, bounds: np.ndarray | None = None) -> "Tally":
        """Count an array of labels, or a stream of batches, in bounded memory."""
        tally = y if isinstance(y, Tally) else _accumulate(label_batches(y, mask))
        if bounds is not None:
            require_within(tally.values, bounds)
        return tally

    @property
    def dim(self) -> int:
        return self.values[0].size

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def positions(self, levels: np.ndarray) -> np.ndarray:
        """Indices of the values at quantile `levels`."""
        found = np.searchsorted(np.cumsum(self.counts), levels * self.total)
        return np.minimum(found, len(self.counts) - 1)

    def thinned(self, limit: int) -> "Tally":
        """At most `limit` values at even steps of probability, standing for all the labels."""
        if len(self.counts) <= limit:
            return self
        kept, steps = np.unique(
            self.positions((np.arange(limit) + 0.5) / limit), return_counts=True
        )
        return Tally(self.values[kept], steps * (self.total / limit))

    @cached_property
    def core(self) -> tuple[float, float]:
        """The range of scalar labels without the last at each end, which may be a typo."""
        skip = len(self.values) >= 5
        low = self.values[int(skip and self.counts[0] == 1)]
        high = self.values[-1 - int(skip and self.counts[-1] == 1)]
        margin = 0.0 if high > low else 1e-3 * (abs(low) or 1.0)
        return float(low - margin), float(high + margin)

    @property
    def extent(self) -> np.ndarray:
        """The range [2] or [2, D] of the labels, without any that lie far outside the `core`."""
        if self.dim > 1:
            return np.transpose([_count(column, self.counts).extent for column in self.values.T])
        core, ends = np.array(self.core), self.values[[0, -1]]
        return np.where((np.abs(ends - core) < np.ptp(core)) & (ends[0] < ends[1]), ends, core)

    @cached_property
    def step(self) -> float:
        """The spacing of scalar labels that repeat on a lattice, as integers do; otherwise 0."""
        if len(self.values) < 2 or np.sum(self.counts > 1) < max(2, 0.1 * len(self.values)):
            return 0.0
        gaps = np.diff(self.values)
        multiples = gaps / gaps.min()
        on_lattice = np.mean(np.abs(multiples - np.round(multiples)) < 0.02) >= 0.9
        return float(gaps.min()) if on_lattice and np.median(multiples) < 1e3 else 0.0

    @cached_property
    def resolution(self) -> float:
        """The width over which a repeated scalar value is spread, so that it has a density."""
        first, third = np.quantile(self.values, [0.25, 0.75], method="nearest")
        spread = min(third - first or np.inf, self.core[1] - self.core[0])
        return self.step or max(1e-3 * spread, 64 * float(np.spacing(max(map(abs, self.core)))))


def _accumulate(batches: Iterator[np.ndarray]) -> Tally:
    parts: list[Tally] = []
    pending = 0
    for labels in batches:
        if parts and labels.shape[1:] != parts[0].values.shape[1:]:
            raise ValueError(
                "the batches hold labels of different dimensions: "
                f"{parts[0].dim} at first, then {labels[0].size}"
            )
        parts.append(_count(labels))
        pending += len(parts[-1].counts)
        if pending > 4 * _MAX_VALUES:
            parts, pending = [_merge(parts)], 0
    if not parts:
        raise ValueError("there are no labels to fit a prior to: all are masked, or none given")
    return _merge(parts)


def _count(labels: np.ndarray, counts: np.ndarray | None = None) -> Tally:
    if labels.ndim == 1 and counts is None:
        values, occurrences = np.unique(labels, return_counts=True)
        return Tally(values, occurrences.astype(float))
    columns = labels.reshape(len(labels), -1)
    order = np.lexsort(columns.T[::-1])
    changes = (np.diff(columns[order], axis=0) != 0).any(axis=1)
    starts = np.flatnonzero(np.r_[True, changes])
    counts = np.ones(len(labels)) if counts is None else counts
    return Tally(labels[order[starts]], np.add.reduceat(counts[order], starts))


def _merge(parts: list[Tally]) -> Tally:
    tally = parts[0]
    if len(parts) > 1:
        values = np.concatenate([part.values for part in parts])
        tally = _count(values, np.concatenate([part.counts for part in parts]))
    if len(tally.counts) <= _MAX_VALUES + 2 * _EXTREMES_KEPT:
        return tally
    keep = _EXTREMES_KEPT
    middle = Tally(tally.values[keep:-keep], tally.counts[keep:-keep]).thinned(_MAX_VALUES)
    return Tally(
        np.concatenate([tally.values[:keep], middle.values, tally.values[-keep:]]),
        np.concatenate([tally.counts[:keep], middle.counts, tally.counts[-keep:]]),
    )


def label_batches(y: Any, mask: Any = None) -> Iterator[np.ndarray]:
    """The valid labels, [n] or [n, D], of an array or of each batch in a stream.

    Labels are [n], [n, D], per-pixel [B, H, W] or [B, D, H, W]. A stream is any other iterable of
    such arrays or of (labels, mask) pairs. A mask is true where the label is valid.
    """
    if hasattr(y, "shape") or (isinstance(y, list | tuple) and not any(map(_is_batch, y[:1]))):
        pairs: Iterable[Any] = [(y, mask)]
    elif mask is None:
        pairs = (batch if _is_pair(batch) else (batch, None) for batch in y)
    else:
        raise ValueError("mask= is for one array: let a stream yield (labels, mask) pairs instead")
    return (labels for pair in pairs if len(labels := _valid_rows(*pair)))


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2 and _is_batch(batch[0])


def _is_batch(item: Any) -> bool:
    first = item[0] if isinstance(item, list | tuple) and item else item
    return len(getattr(first, "shape", ())) > 0


def to_numpy(array: Any) -> np.ndarray:
    """Numbers as float64, from anything array-like or a tensor on any device."""
    tensor = hasattr(array, "detach")
    return np.asarray(array.detach().cpu().double() if tensor else array, dtype=float)


def _valid_rows(y: Any, mask: Any) -> np.ndarray:
    labels = np.atleast_1d(to_numpy(y))
    valid = None if mask is None else to_numpy(mask)
    if valid is not None and not np.isin(valid, (0, 1)).all():
        raise ValueError(
            "a mask must be true or false for each label: from a loader of (features, labels) "
            "pairs, pass `(labels for _, labels in loader)`"
        )
    shape = labels.shape
    if labels.ndim in (1, 3) or (labels.ndim == 2 and valid is not None and valid.shape == shape):
        labels = labels[:, None]
    labels = np.moveaxis(labels, 1, -1)
    if valid is None:
        rows = labels.reshape(-1, labels.shape[-1])
    else:
        rows = labels[_row_mask(valid, labels.shape[:-1], shape)]
    if not np.isfinite(rows).all():
        raise ValueError(
            f"{np.sum(~np.isfinite(rows))} labels are NaN or infinite: drop them or mask them out"
        )
    return rows[:, 0] if rows.shape[1] == 1 else rows


def _row_mask(valid: np.ndarray, rows: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    if valid.shape == rows:
        return valid.astype(bool)
    if valid.shape in (shape, (rows[0], 1, *rows[1:])):
        return valid.min(axis=1) > 0
    raise ValueError(f"the mask has shape {valid.shape}, but the labels have shape {shape}")
