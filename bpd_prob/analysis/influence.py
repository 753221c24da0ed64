"""The samples that move a bag's prediction most, by leaving each one out."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bpd_inference import Posterior
from bpd_prob.data import Bags, Chunk, as_bags
from bpd_prob.estimators.base import BagModel, fitted

_BLOCK_SAMPLES, _SHORTLIST = 4096, 500


def influential_samples(model: Any, X: Any, position: int, *, top: int | None = 10) -> pd.DataFrame:
    """The `top` samples of the bag at `position` (None for all), most influential first.

    `influence` is the bag's predictive mean less what it would be without that sample, so it is
    positive for a sample that raises the prediction. It is followed by the sample's features, and
    the index is the sample's row within the bag. The values are exact, and take linear time: in a
    large bag, a pass at the posterior mean first draws up a generous shortlist.
    """
    fitted(model)
    if not isinstance(model, BagModel):
        raise TypeError(f"{type(model).__name__} takes rows, not bags: see sample_function")
    bags = as_bags(X)
    if not isinstance(position, int | np.integer) or not -len(bags) <= position < len(bags):
        raise ValueError(
            f"position must be an integer below {len(bags)}, not {position!r}; for a bag's id, "
            "pass X.ids.get_loc(id)"
        )
    whole = _Whole.of(bags[[position]])
    if (size := len(whole.frame)) < 2:
        raise ValueError("the bag has one sample, so leaving it out leaves nothing to predict from")
    rows = np.arange(size)
    if top is not None and size > (shortlist := max(_SHORTLIST, 5 * top)):
        rows = _ranked(_at_posterior_mean(model), whole, rows)[0][:shortlist]
    rows, influence = _ranked(model, whole, rows)
    names = model.labels_.names or [f"y{d}" for d in range(influence.shape[1])]
    columns = ["influence"] if influence.shape[1] == 1 else [f"{n}_influence" for n in names]
    table = pd.concat([pd.DataFrame(influence, rows, columns), whole.frame.iloc[rows]], axis=1)
    return table.iloc[:top].rename_axis("sample")


def _ranked(model: Any, whole: "_Whole", rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and their influence [rows, D], the largest first."""
    blocks = np.array_split(rows, -(-len(rows) // _BLOCK_SAMPLES))
    without = np.concatenate([model.predict_dist(_Without(whole, at)).mean() for at in blocks])
    influence = (model.predict_dist(whole.bag).mean() - without).reshape(len(rows), -1)
    order = np.argsort(-np.linalg.norm(influence / model.labels_.scale, axis=1), kind="stable")
    return rows[order], influence[order]


def _at_posterior_mean(model: Any) -> Any:
    point, posterior = copy.copy(model), model.posterior_
    centre = {name: v.mean(axis=(0, 1), keepdims=True) for name, v in posterior.draws.items()}
    point.fitted_ = replace(model.fitted_, posterior=Posterior(centre, posterior.diagnostics))
    return point


@dataclass(frozen=True, eq=False)
class _Whole:
    """One bag in memory, which remembers its summaries from one block of samples to the next."""

    bag: Bags
    frame: pd.DataFrame
    weights: np.ndarray | None
    _known: dict[Any, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, bag: Bags) -> "_Whole":
        chunks = [piece.chunk for piece in bag._source.map(lambda piece: piece)]
        frame = pd.concat([chunk.frame for chunk in chunks], ignore_index=True)
        weighted = chunks[0].weights is not None
        weights = np.concatenate([chunk.weights for chunk in chunks]) if weighted else None
        return cls(
            Bags.from_rows(frame, [len(frame)], weights=weights, covariates=bag.covariates),
            frame,
            weights,
        )

    def singly(self, rows: np.ndarray | slice) -> Bags:
        """Each of the samples as a bag of its own."""
        frame, weights = self.frame.iloc[rows], None if self.weights is None else self.weights[rows]
        return Bags.from_rows(frame, np.ones(len(frame), dtype=int), weights=weights)

    def summary(self, summarise: Callable[[Chunk], np.ndarray], merge: Callable) -> np.ndarray:
        """The bag's sums [1, k], or its second largest and largest values [2, k]."""
        # A model binds its summarising functions anew for each block, but to the same arguments.
        key = getattr(summarise, "func", summarise)
        if key not in self._known:
            self._known[key] = (
                self.bag.reduce(summarise)
                if merge is np.add
                else np.partition(self.singly(slice(None)).reduce(summarise), -2, axis=0)[-2:]
            )
        return self._known[key]


class _Without(Bags):
    """Copies of one bag, each less one of the samples `rows`.

    Models read samples only through `reduce`, so no copy is ever made: a sum without a sample is
    the whole bag's less that sample's, and a maximum without it is one of the two largest values.
    """

    def __init__(self, whole: _Whole, rows: np.ndarray | slice) -> None:
        self._whole, self._singles = whole, whole.singly(rows)
        covariates = whole.bag.covariates.iloc[np.zeros(len(self._singles), dtype=int)]
        super().__init__(self._singles._source, covariates=covariates)

    def reduce(
        self, summarise: Callable[[Chunk], np.ndarray], merge: Callable = np.add
    ) -> np.ndarray:
        own, whole = self._singles.reduce(summarise), self._whole.summary(summarise, merge)
        return whole - own if merge is np.add else np.where(own == whole[1], *whole)
