"""A quick, smooth regression on any examples, before a model has been fitted."""

import numpy as np
import pandas as pd

from bpd_models.censoring import Censored
from bpd_models.features.layer import Layer, principal_span
from bpd_models.transformation import Completion, completed
from bpd_prob.data import NUMERIC, Schema, Standardiser
from bpd_prob.data.cells import CATEGORY, infer_kind, to_categories
from bpd_prob.data.notation import Notation, notations_of
from bpd_prob.data.schema import Census
from bpd_prob.estimators.score.default_learners import KernelColumns

_MOST_COLUMNS, _ANCHOR_ROWS = 64, 200
# In standard deviations, so that one wild cell cannot set a slope.
_FURTHEST = 6.0


def plain_schema(table: pd.DataFrame | None, fewest: int = 1) -> Schema | None:
    """That of a table's numbers and categories, without notices. The rest is passed over.

    A category is used if its commonest level has the `fewest` rows.
    """
    if table is None:
        return None
    used, notations = {}, dict.fromkeys(table, Notation(None)) | notations_of(table)
    for name, column in table.items():
        kind = NUMERIC if column.dtype.kind == "f" else infer_kind(column)
        if kind == NUMERIC:
            used[name] = Notation(None).numbers(column)
        elif kind == CATEGORY and column.value_counts().max() >= fewest:
            used[name] = to_categories(column)
    if not used:
        return None
    schema = Schema.of(Census.of(pd.DataFrame(used), None, np.arange(len(table))), notations)
    return schema if len(schema.sources) else None


def linear_features(table: pd.DataFrame | None, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Centred columns [n, p] on one scale: as they are, and halfway to their normal scores."""
    if table is None or (schema := plain_schema(table)) is None:
        return np.zeros((n, 1)), np.zeros((n, 1))
    encoded = schema.encode(table[list(schema.columns)])
    straight = np.clip(Standardiser.fit(encoded).transform(encoded), -_FURTHEST, _FURTHEST)
    return _leading(straight), _leading(KernelColumns.fit(encoded)(encoded))


def _leading(x: np.ndarray) -> np.ndarray:
    """The centred columns, or their leading components if they are many."""
    x = x - x.mean(axis=0)
    if x.shape[1] <= _MOST_COLUMNS:
        return x
    x = principal_span(x)[0]
    return x @ np.linalg.eigh(x.T @ x)[1][:, -_MOST_COLUMNS:]


def smooth_features(x: np.ndarray) -> np.ndarray:
    """A few centred features of a kernel on x, which together vary as much as x does."""
    some = x[np.argsort(x @ np.cos(np.arange(x.shape[1])))[:: -(-len(x) // _ANCHOR_ROWS)]]
    features = Layer.fit(some, None, np.arange(len(some))).features(x)[0]
    features -= features.mean(axis=0)
    return features * np.sqrt(np.sum(x**2) / (np.sum(features**2) + 1e-12))


def complete(
    y: Censored, table: pd.DataFrame | None, weights: np.ndarray, bounds: np.ndarray | None
) -> Completion:
    """Labels within their limits and any `bounds` [2, ...], each column on its own."""
    limits, x = np.array([y.low, y.high]), linear_features(table, len(y))
    if bounds is not None:
        # An exact label may have been measured beyond them.
        limits = np.where(y.is_exact, limits, np.clip(limits, *bounds))
        if (outside := ~y.is_exact & ((y.low > bounds[1]) | (y.high < bounds[0]))).any():
            raise ValueError(
                f"a label lies from {y.low[outside][0]:g} to {y.high[outside][0]:g}, which is "
                "outside the bounds: widen them, or correct it"
            )
    limits, strict = limits.reshape(2, len(y), -1), y.strict.reshape(len(y), -1)
    stated = np.array([y.low, y.high]).reshape(limits.shape)
    features, found = [*x, smooth_features(x[1])], []
    for d in range(limits.shape[2]):
        is_finite = np.isfinite(stated[..., d])
        if not is_finite.any(axis=1).all() or np.ptp(stated[..., d][is_finite]) == 0:
            which = f" in column {d}" * (y.ndim > 1)
            raise ValueError(
                f"the censored labels{which} cannot show the labels' distribution ({y.describe()})"
                ": some need a lower and some an upper limit, and not all the same one"
            )
        found.append(completed(limits[..., d], strict[:, d], features, weights))
    return Completion(*np.stack(found, axis=-1).reshape(2, *y.shape))
