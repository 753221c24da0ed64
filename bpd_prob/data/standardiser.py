"""Putting encoded features on one scale, with no blanks."""

import re
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bpd_prob.data.schema import Schema

# An outlier is this many times as far from the median as the next value.
_GAP = 4.0
# The chance that a column's own heavy tail leaves a gap that is taken for an outlier's.
_FALSE_ALARM = 1e-3
_MOST_VALUES, _RARE, _TAIL_CELLS = 4, 0.01, 20
_MISSING_CODE = re.compile(r"-9+\.9*0?|9+[789]\.9*0?")


@dataclass(frozen=True, eq=False)
class Standardiser:
    """(x − centre) · factor, then an is-blank indicator for each column in `had_blanks`.

    A blank becomes 0, which is the mean. The factor is 1 / sd, except that a column with two
    values, such as a category's indicator, is divided by their gap (a rare level would otherwise
    dominate every distance), and a constant column is multiplied by 0.

    `outliers` [k, 2] pairs a column with a value that was isolated in the fit, such as -999. Cells
    with exactly that value become 0 too. No other value is changed, however far out it is.

    >>> matrix = np.array([[0.0, 7.0], [np.nan, 7.0], [4.0, 7.0]])
    >>> Standardiser.fit(matrix).transform(matrix).tolist()
    [[-0.5, 0.0, 0.0], [0.0, 0.0, 1.0], [0.5, 0.0, 0.0]]
    """

    centre: np.ndarray
    factor: np.ndarray
    had_blanks: np.ndarray
    outliers: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))

    @classmethod
    def fit(cls, matrix: np.ndarray) -> Self:
        """From [rows, p], with NaN for blanks."""
        matrix = np.asfortranarray(matrix)  # Reductions down a few long columns are much quicker.
        blank, centre, sd, low, high = _moments(matrix)
        had_blanks = np.asarray(blank.any(axis=0))
        # An outlier inflates the sd, so that in n rows it lies at most √n sds out.
        far = np.fmax(high - centre, centre - low) > min(4.5, 0.7 * len(matrix) ** 0.5) * sd
        suspects = [i for i in range(len(sd)) if far[i] or _is_code(low[i]) or _is_code(high[i])]
        outliers = [(i, value) for i in suspects for value in _isolated(matrix[~blank[:, i], i])]
        if outliers:
            matrix = matrix.copy(order="F")
            for i, value in outliers:
                matrix[matrix[:, i] == value, i] = np.nan
                had_blanks[i] |= _is_code(value)
            blank, centre, sd, low, high = _moments(matrix)
        two_valued = np.all(blank | (matrix == low) | (matrix == high), axis=0)
        scale = np.where(two_valued, high - low, sd)
        # Differences in the last few bits are rounding, not signal.
        varies = high - low > 8 * np.finfo(np.float64).eps * np.abs(centre)
        factor = np.divide(1.0, scale, out=np.zeros_like(centre), where=varies)
        return cls(centre, factor, np.flatnonzero(had_blanks), np.reshape(outliers, (-1, 2)))

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        """[rows, p] -> a new array [rows, p + len(had_blanks)]."""
        # With few features, NumPy's loops are only long enough when they run down the columns.
        result = np.subtract(matrix, self.centre, order="F" if matrix.shape[1] < 64 else "K")
        result *= self.factor
        for column, value in self.outliers:
            result[matrix[:, int(column)] == value, int(column)] = np.nan
        blank = np.isnan(result)
        if blank.any():
            result[blank] = 0.0
        return np.hstack([result, blank[:, self.had_blanks]]) if len(self.had_blanks) else result

    def names(self, schema: Schema) -> tuple[str, ...]:
        """The name of each column of `transform`."""
        names = schema.names
        return (*names, *(f"{names[i]} is blank" for i in self.had_blanks))

    def describe(self, schema: Schema) -> list[str]:
        """A sentence for each outlier, for a model's summary."""
        names = schema.names
        return [
            f"{value:g} in {names[int(column)]} is far from all other values, and counts as blank."
            for column, value in self.outliers
        ]

    def sources(self, schema: Schema) -> np.ndarray:
        """The position in `schema.columns` that each column of `transform` comes from."""
        return np.concatenate([schema.sources, schema.sources[self.had_blanks]])


def _moments(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    """Which cells are blank, and each column's mean, sd, least and greatest value."""
    blank = np.isnan(matrix)
    count = np.maximum(len(matrix) - blank.sum(axis=0), 1)
    centre = np.where(blank, 0.0, matrix).sum(axis=0) / count
    sd = np.sqrt((np.where(blank, 0.0, matrix - centre) ** 2).sum(axis=0) / count)
    return blank, centre, sd, np.fmin.reduce(matrix, axis=0), np.fmax.reduce(matrix, axis=0)


def _is_code(value: float) -> bool:
    """Whether a number is a usual code for a missing value, such as -9, -999.9, 998 or 9999."""
    return bool(_MISSING_CODE.fullmatch(str(np.round(float(value), 3))))


def _isolated(column: np.ndarray) -> np.ndarray:
    """The few distinct values of a column that a wide gap parts from all the others.

    They have to be codes for a missing value, or else both rare and too far out for the tail of
    the other values, so that a heavy-tailed column keeps its extremes.
    """
    values, counts = np.unique(column, return_counts=True)
    distances = np.abs(values - np.median(column))
    order = np.argsort(-distances)[: _MOST_VALUES + _TAIL_CELLS + 1]
    values, counts, distances = values[order], counts[order], distances[order]
    # At least two values remain, or the column would be constant.
    for n in range(min(_MOST_VALUES, len(values) - 2), 0, -1):
        gap = distances[n - 1] / distances[n]
        others = counts[:n][[not _is_code(value) for value in values[:n]]].sum()
        if gap < _GAP or others > max(1, _RARE * len(column)):
            continue
        tail = np.repeat(distances[n:], counts[n:].clip(max=_TAIL_CELLS + 1))
        tail = tail[tail > 0][: min(_TAIL_CELLS, len(column) // 4) + 1]
        if not others or np.log(gap) > _widest_log_gap(tail):
            return values[:n]
    return values[:0]


def _widest_log_gap(tail: np.ndarray) -> float:
    """How far the log of a new maximum may exceed that of `tail` [k + 1], which is decreasing.

    In a Pareto tail, that gap over Hill's estimate of the tail index has an F(2, 2k) distribution.
    """
    k = len(tail) - 1
    if k < 1:
        return np.inf
    return float(np.log(tail[:-1] / tail[-1]).mean() * k * (_FALSE_ALARM ** (-1 / k) - 1))
