"""The samples that move a bag's prediction most, by leaving each one out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data import Bags, Chunk, as_bags
from bpd_prob.estimators.arviz import label_names
from bpd_prob.estimators.base import fitted

_BLOCK_SAMPLES = 4096


def influential_samples(model: Any, X: Any, position: int, *, top: int | None = 10) -> pd.DataFrame:
    """The `top` samples of the bag at `position` (None for all), most influential first.

    `influence` is the bag's predictive mean less what it would be without that sample, so it is
    positive for a sample that raises the prediction. It is followed by the sample's features, and
    the index is the sample's row within the bag. Where a row has a count, one of its
    samples is left out. The values are exact, and take time linear in the bag's size.
    """
    fit = fitted(model)
    if not fit.takes_bags:
        raise TypeError(f"{type(model).__name__} takes rows, not bags: see sample_function")
    bags = as_bags(X)
    if not isinstance(position, int | np.integer) or not -len(bags) <= position < len(bags):
        raise ValueError(
            f"position must be an integer below {len(bags)}, not {position!r}; for a bag's id, "
            "pass X.ids.get_loc(id)"
        )
    whole = _WholeBag(bags.chunk(int(position)), bags.covariates.iloc[[position]])
    if whole.bag.sizes[0] < 2:
        raise ValueError("the bag has one sample, so leaving it out leaves nothing to predict from")

    def mean(some: Bags) -> np.ndarray:
        return fit.predictive(fit.rows(some, model.device), some.ids, model.target).mean()

    count = len(whole.chunk.frame)
    blocks = np.array_split(np.arange(count), -(-count // _BLOCK_SAMPLES))
    without = np.concatenate([mean(_LeaveOneOutBags(whole, at)) for at in blocks])
    influence = (mean(whole.bag) - without).reshape(count, -1)
    rows = np.argsort(-np.linalg.norm(influence / fit.labels.scale, axis=1), kind="stable")[:top]
    names = label_names(fit)
    columns = ["influence"] if len(names) == 1 else [f"{name}_influence" for name in names]
    parts = [pd.DataFrame(influence[rows], rows, columns), whole.chunk.frame.iloc[rows]]
    return pd.concat(parts, axis=1).rename_axis("sample")


@dataclass(frozen=True, eq=False)
class _WholeBag:
    """One bag in memory, which remembers its summaries from one block of samples to the next."""

    chunk: Chunk
    covariates: pd.DataFrame
    summaries: dict[Any, np.ndarray] = field(default_factory=dict)

    @cached_property
    def bag(self) -> Bags:
        frame, _, weights, counts = self._columns(slice(None))
        return Bags.from_rows(
            frame, [len(frame)], weights=weights, counts=counts, covariates=self.covariates
        )

    def singly(self, rows: np.ndarray | slice) -> Bags:
        """One sample from each of the rows, as a bag of its own."""
        frame, repeats, weights, counts = self._columns(rows)
        counts = None if counts is None else counts / repeats
        return Bags.from_rows(frame, np.ones(len(frame), dtype=int), weights=weights, counts=counts)

    def two_largest(self, summarise: Callable[[Chunk], np.ndarray]) -> np.ndarray:
        """The second largest and the largest of the samples' values, [2, k]."""
        values = self.singly(slice(None)).reduce(summarise)
        if self.chunk.repeats is not None:
            values = np.repeat(values, np.minimum(self.chunk.repeats, 2), axis=0)
        return np.partition(values, -2, axis=0)[-2:]

    def _columns(self, rows: np.ndarray | slice) -> tuple[pd.DataFrame, Any, Any, Any]:
        """The rows' features, whole counts, weights of one sample, and exact counts."""
        chunk = self.chunk.rows(rows, self.chunk.offsets)
        weights = chunk.weights if chunk.counts is None else chunk.weights / chunk.counts
        return chunk.frame, chunk.repeats, weights, chunk.counts


class _LeaveOneOutBags(Bags):
    """Copies of one bag, each less one sample from one of the `rows`.

    Models read samples only through `reduce`, so no copy is ever made: a sum without a sample is
    the whole bag's less that sample's, and a maximum without it is one of the two largest values.
    """

    def __init__(self, whole: _WholeBag, rows: np.ndarray) -> None:
        self._whole, self._singles, self._passes = whole, whole.singly(rows), 0
        covariates = whole.covariates.iloc[np.zeros(len(rows), dtype=int)]
        super().__init__(self._singles, covariates=covariates)

    def reduce(
        self, summarise: Callable[[Chunk], np.ndarray], merge: Callable = np.add
    ) -> np.ndarray:
        # A model makes the same passes in the same order for every block, with new functions.
        self._passes += 1
        whole, known, is_sum = self._whole, self._whole.summaries, merge is np.add
        if self._passes not in known:
            known[self._passes] = (whole.bag.reduce if is_sum else whole.two_largest)(summarise)
        own, total = self._singles.reduce(summarise), known[self._passes]
        return total - own if is_sum else np.where(own == total[1], *total)
