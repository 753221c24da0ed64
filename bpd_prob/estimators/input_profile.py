"""How the training inputs vary with the label, against which label shift is tested."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_prob.data.repeats import design_effect, effective_count
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.input_statistics import FEWEST, InputStatistics
from bpd_prob.estimators.mean_prediction import some_rows
from bpd_prob.estimators.training_range import BagRange, TableRange

_CELLS = 16
_MOST_STATISTICS = 256


@dataclass(frozen=True, eq=False)
class InputProfile:
    """The `means` and `variances` [G, d] of the `kept` input statistics, in G cells of the label.

    `counts` [G] are the cells' effective numbers of examples, and `varied` [G] marks those with
    more than one value of the label. Groups of examples multiply the variance of a statistic's
    mean by at most `input_effect`, and that of the mean label by `label_effect`.
    """

    statistics: InputStatistics
    kept: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    varied: np.ndarray
    input_effect: float
    label_effect: float

    @classmethod
    def fit(cls, examples: Examples, known: BagRange | TableRange | None) -> Self | None:
        """From distinct examples. None for vector labels, few examples, or no columns."""
        if examples.y.ndim > 1 or len(examples.y) < 2 * FEWEST:
            return None
        some = examples.subset(some_rows(len(examples.y)))
        try:
            statistics = InputStatistics.fit(some.X, known)
            values = statistics(some.X).astype(float)
        except (TypeError, ValueError, LookupError):
            if known is not None:
                raise
            return None  # A user's own learner reads texts, or other things that are not columns.
        kept, at = _chosen(values, some.y, some.weights)
        values, y, weights = values[np.ix_(at, kept)], some.y[at], some.weights[at]
        cells = _label_cells(y, weights)
        if len(cells) < 2 or not len(kept):
            return None
        counts = np.array([effective_count(weights[cell]) for cell in cells])
        means, variances = _moments(values, weights, cells)
        # One more example, with the variance over all cells, keeps a small cell's above zero.
        variances = variances + values.var(axis=0) / counts[:, None]
        groups = None if some.groups is None else some.groups[at]
        return cls(
            statistics,
            kept,
            means,
            variances,
            counts,
            varied=np.array([np.ptp(y[cell]) > 0 for cell in cells]),
            input_effect=max(design_effect(column, groups) for column in values.T),
            label_effect=design_effect(examples.y, examples.groups),
        )


def _chosen(
    values: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The statistics to keep, and the examples to summarise them on.

    Of too many, half of the examples choose those that vary most with the label. The summaries come
    from the other half, since the choice would bias them.
    """
    at = np.arange(len(y))
    kept = np.flatnonzero(_is_informed(values))
    if len(kept) <= _MOST_STATISTICS:
        return kept, at
    first, second = np.array_split(np.random.default_rng(0).permutation(at), 2)
    kept = kept[_is_informed(values[np.ix_(second, kept)])]
    some, cells = values[np.ix_(first, kept)], _label_cells(y[first], weights[first])
    means, _ = _moments(some, weights[first], cells)
    between = np.array([len(cell) for cell in cells]) @ (means - some.mean(axis=0)) ** 2
    order = np.argsort(-between / (some.var(axis=0) + 1e-12), kind="stable")
    return np.sort(kept[order[:_MOST_STATISTICS]]), second


def _is_informed(values: np.ndarray) -> np.ndarray:
    """Which statistics depart from their usual value in enough examples."""
    # The margin is for rounding in a bag's mean. A statistic that is ever NaN fails.
    return np.sum(np.abs(values - np.median(values, axis=0)) > 1e-6, axis=0) >= FEWEST


def _label_cells(y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The positions in each cell. Cells are finer in the tails, and never part equal labels."""
    order = np.argsort(y, kind="stable")
    levels = (1 - np.cos(np.linspace(0, np.pi, _CELLS + 1)[1:-1])) / 2
    marks = np.quantile(y, levels, method="lower")
    starts, ends = (np.searchsorted(y[order], marks, side) for side in ("left", "right"))
    # A value that many labels share gets a cell of its own.
    cuts = np.unique(np.r_[starts[ends - starts >= FEWEST], ends])
    cells, start = [], 0
    for cut in cuts:
        parts = order[start:cut], order[cut:]
        if all(len(part) and effective_count(weights[part]) > FEWEST - 1e-6 for part in parts):
            cells.append(parts[0])
            start = cut
    return [*cells, order[start:]]


def _moments(
    values: np.ndarray, weights: np.ndarray, cells: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Means and variances [G, d]."""
    means, squares = (
        np.array([np.average(values[cell] ** power, 0, weights[cell]) for cell in cells])
        for power in (1, 2)
    )
    return means, np.maximum(squares - means**2, 0.0)
