"""Labels, from arrays, tensors or streams of batches, reduced to distinct values and counts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bpd_models.priors.checks import as_probabilities, require_within

# Thinning to this many values moves no quantile by more than 1/65,536 in probability.
_MAX_VALUES = 2**16
_EXTREMES_KEPT = 32


@dataclass(frozen=True, eq=False)
class Tally:
    """Sorted distinct labels [m] or [m, D], and how often each occurs [m].

    Sorting makes every fit independent of the order of the rows. If the counts are sums of weights
    that are not whole, `rows` [m] says how often each value occurred.
    """

    values: np.ndarray
    counts: np.ndarray
    rows: np.ndarray | None = None

    @classmethod
    def of(
        cls, y: Any, mask: Any = None, bounds: np.ndarray | None = None, weights: Any = None
    ) -> "Tally":
        """Count an array of labels, or a stream of batches, in bounded memory."""
        if isinstance(y, Tally):
            tally = y
        elif weights is None:
            tally = _accumulate(label_batches(y, mask))
        else:
            tally = _weighted(y, mask, weights)
        if bounds is not None:
            require_within(tally.values, bounds)
        return tally

    @property
    def repeats(self) -> np.ndarray:
        """How many labels have each value."""
        return self.counts if self.rows is None else self.rows

    def mirrored(self) -> "Tally":
        """The tally of minus the scalar labels."""
        return Tally(-self.values[::-1], self.counts[::-1])

    def columns(self) -> list["Tally"]:
        """The tally of each coordinate of the labels."""
        columns = self.values.reshape(len(self.counts), -1).T
        rows = [None if self.rows is None else _count(c, self.rows).counts for c in columns]
        return [replace(_count(c, self.counts), rows=r) for c, r in zip(columns, rows, strict=True)]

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

    @property
    def extent(self) -> np.ndarray:
        """The range [2] or [2, D] of the labels, slightly widened if they are all equal."""
        low, high = self.values.min(axis=0), self.values.max(axis=0)
        margin = np.where(high > low, 0.0, np.where(low, 1e-3 * np.abs(low), 1e-3))
        return np.array([low - margin, high + margin])

    @cached_property
    def bulk(self) -> np.ndarray:
        """A range [2] that holds all ordinary scalar labels, and that a wild one barely widens.

        It is the labels' range, as far as that lies within three times their central 98%.
        """
        share = max(0.01, 1.5 / self.total)
        low, high = self.values[self.positions(np.array([share, 1 - share]))]
        if self.total < 5 or not low < high:
            return self.extent
        return np.clip(self.extent, 2 * low - high, 2 * high - low)

    @property
    def binned_range(self) -> np.ndarray:
        """The range [2] for equal bins: that of all labels, unless a few would empty most bins."""
        inside = self.values[(self.values >= self.bulk[0]) & (self.values <= self.bulk[1])]
        is_stretched = np.ptp(self.extent) > 4 * np.ptp(self.bulk)
        return inside[[0, -1]] if is_stretched else self.extent

    @cached_property
    def units(self) -> tuple[float, float]:
        """The mean and standard deviation of scalar labels, winsorised to the `bulk`."""
        values = np.clip(self.values, *self.bulk)
        mean = values[0] + self.counts @ (values - values[0]) / self.total
        return float(mean), float(np.sqrt(self.counts @ (values - mean) ** 2 / self.total))

    @property
    def resolution(self) -> float:
        """The width over which a scalar value is spread where it needs a density."""
        if len(self.values) == 1:
            return float(np.ptp(self.extent))
        return float(max(np.median(np.diff(self.values)), 1e-6 * np.ptp(self.bulk)))


def _weighted(y: Any, mask: Any, weights: Any) -> Tally:
    """Whole weights count as repeats. Others count as given, up to the number of rows."""
    if mask is not None or not hasattr(y, "__len__"):
        raise ValueError("weights= is for one array without a mask: give masked labels weight 0")
    labels, weights = _valid_rows(y, None), to_numpy(weights).ravel()
    if len(weights) != len(labels):
        raise ValueError(f"there are {len(labels)} labels but {len(weights)} weights")
    as_probabilities(weights, "weights")
    labels, weights = labels[weights > 0], weights[weights > 0]
    if np.all(weights % 1 == 0):
        return _merge([_count(labels, weights)])
    if not 2 <= weights.sum() <= len(labels):
        weights = weights / weights.mean()
    return replace(_count(labels, weights), rows=_count(labels).counts)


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


def is_tensor(value: Any) -> bool:
    """Whether this is a torch tensor, found without importing torch."""
    return hasattr(value, "detach")


def to_numpy(array: Any) -> np.ndarray:
    """Numbers as float64, from anything array-like or a tensor on any device."""
    return np.asarray(array.detach().cpu().double() if is_tensor(array) else array, dtype=float)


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
