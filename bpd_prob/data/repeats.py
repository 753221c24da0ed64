"""Finding examples that are not independent: copies, and several rows of one entity.

A model that is tested on the copy of a training example looks better than it is, and its intervals
come out too narrow. Discrete data repeat by chance, though, and those repeats are real.
"""

import numpy as np
import pandas as pd

from bpd_prob.data import hash_rows

# Copies are no accident if they make this many times the pairs that chance would.
_BEYOND_CHANCE = 20
# A value that is this many times as frequent as the typical one is a feature of the population,
# such as a label of zero, and not a repeated example.
_COMMON = 20
_FEWEST_UNITS, _MOST_COLUMNS = 5, 64


def equal_rows(table: pd.DataFrame) -> np.ndarray:
    """For each row, the position of the first row that equals it."""
    _, first, codes = np.unique(hash_rows(table), return_index=True, return_inverse=True)
    return first[codes]


def repeats_by_chance(distinct: pd.DataFrame, counts: np.ndarray) -> bool:
    """Whether rows could occur `counts` times each just because their columns have few values."""
    total, equal = counts.sum(), np.sum(counts * (counts - 1)) / 2
    pairs = total * (total - 1) / 2
    expected = pairs
    for _, column in distinct.iloc[:, -_MOST_COLUMNS:].items():
        codes, values = pd.factorize(column, use_na_sentinel=False)
        sizes = np.bincount(codes, counts)
        # How often this column agrees in rows that are not copies.
        agreement = (np.sum(sizes * (sizes - 1)) / 2 - equal + 1) / (pairs - equal + 1)
        expected *= max(agreement, 1 / _possible_values(column, values))
    return len(distinct) < _FEWEST_UNITS or equal < _BEYOND_CHANCE * expected


def find_copies(table: pd.DataFrame) -> np.ndarray:
    """For each row, the position of the row that it is a copy of, or else its own.

    The table holds the features and then the labels.
    """
    first, own = equal_rows(table), np.arange(len(table))
    kept, counts = np.unique(first, return_counts=True)
    if len(kept) == len(table) or repeats_by_chance(table.iloc[kept], counts):
        return own
    return np.where(np.bincount(first)[first] > _COMMON * np.median(counts), own, first)


def find_entities(features: pd.DataFrame, y: np.ndarray) -> np.ndarray | None:
    """A number for each row's entity, if equal labels mark the rows of one entity.

    They do if rows with the same label are much more alike, in some feature, than rows with
    neighbouring labels. Counts and ratings repeat by chance, and are never taken for entities.
    """
    first = equal_rows(pd.DataFrame(y))
    sizes, values = np.bincount(first)[first], y.reshape(len(y), -1)[:, 0]
    kept = sizes <= min(_COMMON * np.median(sizes[np.unique(first)]), len(y) / _FEWEST_UNITS)
    distinct = len(np.unique(first[kept]))
    crowded = y.ndim == 1 and _is_whole(pd.Series(y)) and np.ptp(y) < 50 * distinct
    if crowded or distinct < _FEWEST_UNITS or distinct == kept.sum():
        return None
    order = np.lexsort((hash_rows(features), *np.atleast_2d(y.T)[::-1]))
    order = order[kept[order]]
    same = np.diff(first[order]) == 0
    ranks = features.iloc[order, :_MOST_COLUMNS].rank(pct=True).fillna(0.0).to_numpy()
    gaps = np.abs(np.diff(ranks, axis=0))
    within, between = gaps[same].mean(axis=0), gaps[~same].mean(axis=0)
    error = gaps[~same].std(axis=0) * np.sqrt(1 / same.sum() + 1 / np.sum(~same))
    # A feature that merely follows the label takes steps as small as the label's own.
    label_step = np.diff(pd.Series(values[order]).rank(pct=True))[~same].mean()
    alike = (within < between / 2) & (between - within > 3 * error) & (between > 2 * label_step)
    if not alike.any():
        return None
    codes = np.unique(y, axis=0, return_inverse=True)[1].ravel()
    return np.where(kept, codes, len(y) + np.arange(len(y)))


def design_effect(residuals: np.ndarray, groups: np.ndarray | None) -> float:
    """How many times the variance of the mean residual exceeds that of independent examples."""
    centred = residuals - residuals.mean()
    if groups is None or not centred.any():
        return 1.0
    return max(float(np.sum(np.bincount(groups, centred) ** 2) / np.sum(centred**2)), 1.0)


def independent_share(values: np.ndarray, groups: np.ndarray | None, weights: np.ndarray) -> float:
    """The share of their `weights` that examples are worth, if a group's `values` are alike."""
    return min(len(values) / design_effect(values, groups) / float(weights.sum()), 1.0)


def _possible_values(column: pd.Series, distinct: pd.Index) -> float:
    """How many values a column could take: its levels, or the steps across its whole numbers."""
    if column.dtype.kind not in "fiu" or len(distinct) == 1:
        return len(distinct)
    return (
        (distinct.max() - distinct.min()) / np.diff(np.sort(distinct)).min() + 1
        if _is_whole(column)
        else np.inf
    )


def _is_whole(column: pd.Series) -> bool:
    return column.dtype.kind in "fiu" and bool(np.all(column % 1 == 0))


def effective_count(weights: np.ndarray) -> float:
    """Kish's (Σw)² / Σw²."""
    return float(weights.sum() ** 2 / (weights @ weights))
