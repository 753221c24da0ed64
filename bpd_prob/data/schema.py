"""The columns that a model was fitted on, and how they become numbers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.cells import CATEGORY, IF_USED, NUMERIC, infer_kind, unusable_columns
from bpd_prob.data.names import check_distinct, find_columns, is_positional

MAX_LEVELS = 64
POOLED = "(other)"


@dataclass(frozen=True)
class Schema:
    """The features in use. `kinds`, `categories` and `pooled` have an entry for each of `columns`.

    A category column has an indicator for each of its `categories`, and one more for all of its
    rarer, `pooled` levels. `left_out` pairs each unused column with the reason.

    >>> schema = Schema.fit(pd.DataFrame({"age": [30.0, 40.0], "sex": ["f", "m"]}))
    >>> schema.names
    ('age', 'sex=f', 'sex=m')
    >>> schema.encode(pd.DataFrame({"Sex": ["m", "?"], "age": [1, None]})).tolist()
    [[1.0, 0.0, 1.0], [nan, 0.0, 0.0]]
    """

    columns: tuple[Hashable, ...]
    kinds: tuple[str, ...]
    categories: tuple[tuple[str, ...], ...]
    pooled: tuple[tuple[str, ...], ...]
    left_out: tuple[tuple[Hashable, str], ...] = ()

    @classmethod
    def fit(cls, frame: pd.DataFrame, counts: np.ndarray | None = None) -> Self:
        """Infer each column's kind. Columns without names, as in an array, are never left out.

        `counts` says how many samples each row stands for.
        """
        check_distinct(frame.columns)
        kinds = {
            name: NUMERIC if dtype.kind == "f" else infer_kind(frame[name])
            for name, dtype in frame.dtypes.items()
        }
        left_out = {} if is_positional(frame.columns) else unusable_columns(kinds)
        if kinds and len(left_out) == len(kinds):
            raise ValueError(
                "no column can serve as a feature; name some in the reader's features="
            )
        kinds = {
            name: IF_USED.get(kind, kind) for name, kind in kinds.items() if name not in left_out
        }
        # Checked now, while an error can still name the user's own row.
        numeric = frame[[name for name in kinds if kinds[name] == NUMERIC]]
        _numbers(numeric)  # Refuses a cell that is not a finite number.
        levels = {n: count_levels(frame[n], counts) for n in kinds if kinds[n] == CATEGORY}
        return cls.from_counts(list(kinds), levels, left_out)

    @classmethod
    def from_counts(
        cls, columns: Sequence[Hashable], counts: Mapping[Hashable, pd.Series], left_out: Mapping
    ) -> Self:
        """From the `count_levels` of each category column; the others are numeric."""
        ranked = {
            name: list(count.sort_index().sort_values(ascending=False, kind="stable").index)
            for name, count in counts.items()
        }
        levels = [ranked.get(name, []) for name in columns]
        return cls(
            columns=tuple(columns),
            kinds=tuple(CATEGORY if name in counts else NUMERIC for name in columns),
            categories=tuple(tuple(sorted(each[:MAX_LEVELS])) for each in levels),
            pooled=tuple(tuple(sorted(each[MAX_LEVELS:])) for each in levels),
            left_out=tuple(left_out.items()),
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The p encoded features."""
        names: list[str] = []
        for i, (column, kind) in enumerate(zip(self.columns, self.kinds, strict=True)):
            name = f"x{column}" if isinstance(column, int) else str(column)
            names += [name] if kind == NUMERIC else [f"{name}={v}" for v in self._levels(i)]
        return tuple(names)

    @property
    def sources(self) -> np.ndarray:
        """The position in `columns` that each encoded feature comes from: int [p]."""
        widths = [1 if k == NUMERIC else len(self._levels(i)) for i, k in enumerate(self.kinds)]
        return np.repeat(np.arange(len(widths)), np.array(widths, dtype=np.int64))

    @property
    def is_indicator(self) -> np.ndarray:
        """Whether each encoded feature stands for a category: bool [p]."""
        return np.array([kind == CATEGORY for kind in self.kinds], dtype=bool)[self.sources]

    def select(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The fitted columns in the fitted order, as floats and pandas categoricals.

        Columns match by name, or by position if either side has no names. A level that was not
        seen in the fit becomes blank.
        """
        frame = self._match(frame)
        if CATEGORY not in self.kinds:
            return pd.DataFrame(_numbers(frame), frame.index, frame.columns, copy=False)
        columns = {
            name: cells.to_numbers(column) if kind == NUMERIC else self._categorise(i, column)
            for i, (kind, (name, column)) in enumerate(zip(self.kinds, frame.items(), strict=True))
        }
        return pd.DataFrame(columns, index=frame.index, copy=False)

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """float64 [rows, p]: numbers as they are, with NaN for blanks, and categories one-hot.

        Where there is nothing to convert, the result is a read-only view of the frame.
        """
        frame = self._match(frame)
        numeric = np.array(self.kinds) == NUMERIC
        if numeric.all():
            return _numbers(frame)
        sources = self.sources
        matrix = np.zeros((len(frame), len(sources)), order="F")
        matrix[:, numeric[sources]] = _numbers(frame.iloc[:, numeric])
        for i in np.flatnonzero(~numeric).tolist():
            codes = self._categorise(i, frame.iloc[:, i]).codes.astype(np.int64)
            rows = np.flatnonzero(codes >= 0)
            matrix[rows, np.searchsorted(sources, i) + codes[rows]] = 1.0
        return matrix

    def describe(self) -> pd.DataFrame:
        """A row for each column seen in the fit: its name, its type and whether it is used."""
        used = [(name, kind, True) for name, kind in zip(self.columns, self.kinds, strict=True)]
        unused = [(name, reason, False) for name, reason in self.left_out]
        return pd.DataFrame(used + unused, columns=["column", "type", "used"])

    def _levels(self, i: int) -> tuple[str, ...]:
        return (*self.categories[i], POOLED) if self.pooled[i] else self.categories[i]

    def _match(self, frame: pd.DataFrame) -> pd.DataFrame:
        given, fitted = list(frame.columns), list(self.columns)
        if given == fitted:
            return frame
        if not fitted:
            return frame[[]]
        if not (is_positional(given) or is_positional(fitted)):
            check_distinct(given)
            frame = frame[find_columns(fitted, given, "feature")]
        elif len(given) != len(fitted):
            raise ValueError(
                f"X has {len(given)} features, but predict is expecting {len(fitted)} features "
                "as input; columns without names are matched by position"
            )
        return frame.set_axis(fitted, axis=1)

    def _categorise(self, i: int, column: pd.Series) -> pd.Categorical:
        levels = self._levels(i)
        known = pd.Index([*levels, *self.pooled[i]], dtype="str")
        given = cells.to_categories(column)
        text = pd.Series(given.categories, dtype="str")
        found = known.get_indexer(text)
        if np.any(found < 0):
            found = np.where(found < 0, _find_by_value(text, known), found)
        found = np.append(np.minimum(found, len(levels) - 1), -1)  # The last is for blanks.
        return pd.Categorical.from_codes(found[given.codes], known[: len(levels)])


def count_levels(column: pd.Series, counts: np.ndarray | None = None) -> pd.Series:
    """How often each level occurs, indexed by its text. Blanks are not a level."""
    given = cells.to_categories(column)
    totals = np.bincount(given.codes.astype(np.int64) + 1, counts, len(given.categories) + 1)
    return pd.Series(totals[1:], given.categories.astype("str"))


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    """float64 [rows, columns]: all at once if the columns are plain: there may be thousands."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in set(frame.dtypes)):
        numbers = frame.to_numpy(np.float64)
        if not np.isinf(numbers).any():
            return numbers
    return np.column_stack([cells.to_numbers(column) for _, column in frame.items()])


def _find_by_value(text: pd.Series, known: pd.Index) -> np.ndarray:
    """Where '1' is among levels such as '01': a new file may have had its codes read as numbers."""

    def value(words: pd.Series) -> pd.Series:
        words = words.str.lower().replace({"true": "1", "false": "0"})
        return pd.to_numeric(words, errors="coerce")

    values = value(pd.Series(known)).dropna().drop_duplicates(keep=False)
    return np.append(values.index, -1)[pd.Index(values).get_indexer(value(text))]
