"""Putting encoded features on one scale, with no blanks."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bpd_prob.data.schema import Schema


@dataclass(frozen=True, eq=False)
class Standardiser:
    """(x − centre) · factor, then an is-blank indicator for each column in `had_blanks`.

    A blank becomes 0, which is the mean. The factor is 1 / sd, except that a column with two
    values, such as a category's indicator, is divided by their gap (a rare level would otherwise
    dominate every distance), and a constant column is multiplied by 0.

    `outliers` [k, 2] pairs a column with a value that also counts as blank. Only model files from
    version 0.2 have any.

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
        blank = np.isnan(matrix)
        count = np.maximum(len(matrix) - blank.sum(axis=0), 1)
        centre = np.where(blank, 0.0, matrix).sum(axis=0) / count
        sd = np.sqrt((np.where(blank, 0.0, matrix - centre) ** 2).sum(axis=0) / count)
        low, high = np.fmin.reduce(matrix, axis=0), np.fmax.reduce(matrix, axis=0)
        two_valued = np.all(blank | (matrix == low) | (matrix == high), axis=0)
        scale = np.where(two_valued, high - low, sd)
        # Differences in the last few bits are rounding, not signal.
        varies = high - low > 8 * np.finfo(np.float64).eps * np.abs(centre)
        factor = np.divide(1.0, scale, out=np.zeros_like(centre), where=varies)
        return cls(centre, factor, np.flatnonzero(blank.any(axis=0)))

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

    def sources(self, schema: Schema) -> np.ndarray:
        """The position in `schema.columns` that each column of `transform` comes from."""
        return np.concatenate([schema.sources, schema.sources[self.had_blanks]])
