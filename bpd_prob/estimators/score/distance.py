"""How far an example is from the training examples, which tells how well it is predicted.

Random folds show the errors next to the training examples, and blocked folds those far from them.
Each example is scored one way or the other, so that the second stage sees both.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bpd_models.anonymity import FEWEST_EXAMPLES, distinct_rows
from bpd_models.features.sums import in_threads, serial_product
from bpd_prob.data import Schema, as_table
from bpd_prob.data.folds import Fold, as_frame, shuffled
from bpd_prob.embedding.embeddings import Embeddings
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.score.default_learners import KernelColumns
from bpd_prob.estimators.serial import column_weights

# Where distance cannot tell the two kinds of example apart, intervals should suit the far ones.
_NEAR_SHARE = 0.4
_MOST_ANCHORS, _MOST_COLUMNS, _BLOCK_ROWS = 2048, 256, 512


def near_examples(examples: Examples, seed: int) -> np.ndarray:
    """Marks those to score by random folds. The rows of one entity would give each other away."""
    n = len(examples.y)
    is_near = np.zeros(n, dtype=bool)
    if examples.groups is not None and examples.entities is None:
        is_near[shuffled(examples.X, examples.y, seed)[: int(_NEAR_SHARE * n)]] = True
    return is_near


@dataclass(frozen=True, eq=False)
class Distance:
    """The log distance to the nearest of some `anchors`, each the mean of a few neighbours.

    It reads a table by its `schema`, or else the summaries of embedded bags, and puts the `kept`
    ones of those features on the scale of the `columns`.
    """

    schema: Schema | None
    kept: np.ndarray
    columns: KernelColumns
    anchors: np.ndarray

    @classmethod
    def fit(
        cls, inputs: Any, schema: Schema | None, sequence: np.ndarray, folds: list[Fold]
    ) -> tuple[Self, np.ndarray]:
        """Also the distances of each fold's test examples from its training examples, in turn.

        Examples are neighbours if they have adjacent or equal numbers in the `sequence` [n].
        """
        raw = _features(inputs, schema)
        kept = np.unique(np.linspace(0, raw.shape[1] - 1, _MOST_COLUMNS).round().astype(int))
        columns = KernelColumns.fit(raw[:: -(-len(raw) // 20_000), kept])
        x = columns(raw[:, kept])
        # Equal rows count once, and the rows of one group are put in an order of their own.
        rows = distinct_rows(x)[0]
        rows = rows[np.argsort(sequence[rows], kind="stable")]
        length, held_out = max(FEWEST_EXAMPLES, -(-len(rows) // _MOST_ANCHORS)), []
        weights = column_weights(x[rows])
        columns, x = replace(columns, values=columns.values * weights[:, None]), x * weights

        def anchors(at: np.ndarray) -> np.ndarray:
            return _run_means(x[at], sequence[at], length)

        for train, test in folds:
            seen = rows[np.isin(rows, train)]
            held_out.append(_nearest(x[test], anchors(seen if len(seen) else rows)))
        return cls(schema, kept, columns, anchors(rows)), np.concatenate(held_out)

    def __call__(self, inputs: Any) -> np.ndarray:
        return _nearest(self.columns(_features(inputs, self.schema)[:, self.kept]), self.anchors)


def _features(inputs: Any, schema: Schema | None) -> np.ndarray:
    if isinstance(inputs, Embeddings):
        return np.hstack([inputs.summaries, inputs.covariates])
    assert schema is not None
    return schema.encode(as_table(as_frame(inputs)))


def _run_means(x: np.ndarray, groups: np.ndarray, length: int) -> np.ndarray:
    """The means of runs of at least `length` rows, which keep to one of the sorted `groups` if it
    is that large.
    """
    ends, starts = np.searchsorted(groups, groups, side="right"), [0]
    while (stop := starts[-1] + length) <= len(x):
        stop = ends[stop - 1] if ends[stop - 1] - stop < length else stop
        if stop + length > len(x):
            break
        starts.append(stop)
    return (np.add.reduceat(x, starts) / np.diff(starts, append=len(x))[:, None]).astype(np.float32)


def _nearest(x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    across, lengths = np.ascontiguousarray(-2 * anchors.T), np.vecdot(anchors, anchors)

    def of_block(start: int) -> np.ndarray:
        rows = x[start : start + _BLOCK_ROWS]
        best = np.argmin(serial_product(rows.astype(np.float32), across) + lengths, axis=1)
        return np.log(np.sum((rows - anchors[best]) ** 2, axis=1) + 1e-6) / 2

    return np.concatenate([np.empty(0), *in_threads(of_block, range(0, len(x), _BLOCK_ROWS))])
