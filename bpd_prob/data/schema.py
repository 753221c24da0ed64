"""The columns that a model was fitted on, and how they become numbers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.cells import CATEGORY, IF_USED, NUMERIC, infer_kind, unusable_columns
from bpd_prob.data.names import check_distinct, find_columns, folded, is_positional

MAX_LEVELS = 64
POOLED = "(other)"
_BLANK, _UNSEEN = -1, -2


@dataclass(frozen=True)
class Schema:
    """The features in use. `kinds`, `categories` and `pooled` have an entry for each of `columns`.

    A category column has an indicator for each of its `categories`, and one more for all of its
    rarer, `pooled` levels. `left_out` pairs each unused column with the reason, and `complete`
    lists the columns that had no blank in the fit.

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
    complete: tuple[Hashable, ...] = ()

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
        filled = dict(zip(numeric, ~np.isnan(_numbers(numeric)).any(axis=0), strict=True))
        levels = {n: count_levels(frame[n], counts) for n in kinds if kinds[n] == CATEGORY}
        filled |= {name: not cells.to_categories(frame[name]).isna().any() for name in levels}
        return cls.from_counts(list(kinds), levels, left_out, [n for n in kinds if filled[n]])

    @classmethod
    def from_counts(
        cls,
        columns: Sequence[Hashable],
        counts: Mapping[Hashable, pd.Series],
        left_out: Mapping,
        complete: Sequence[Hashable],
    ) -> Self:
        """From the `count_levels` of each category column; the others are numeric."""
        ranked = {
            name: list(_commonest_first(_cases_merged(count)).index)
            for name, count in counts.items()
        }
        levels = [ranked.get(name, []) for name in columns]
        return cls(
            columns=tuple(columns),
            kinds=tuple(CATEGORY if name in counts else NUMERIC for name in columns),
            categories=tuple(tuple(sorted(each[:MAX_LEVELS])) for each in levels),
            pooled=tuple(tuple(sorted(each[MAX_LEVELS:])) for each in levels),
            left_out=tuple(left_out.items()),
            complete=tuple(complete),
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The p encoded features."""
        names: list[str] = []
        for i, (column, kind) in enumerate(zip(self.columns, self.kinds, strict=True)):
            name = f"x{column}" if isinstance(column, int) else str(column)
            names += [name] if kind == NUMERIC else [f"{name}={v}" for v in self._indicators(i)]
        return tuple(names)

    @property
    def sources(self) -> np.ndarray:
        """The position in `columns` that each encoded feature comes from: int [p]."""
        widths = [1 if k == NUMERIC else len(self._indicators(i)) for i, k in enumerate(self.kinds)]
        return np.repeat(np.arange(len(widths)), np.array(widths, dtype=np.int64))

    @property
    def is_indicator(self) -> np.ndarray:
        """Whether each encoded feature stands for a category: bool [p]."""
        return np.array([kind == CATEGORY for kind in self.kinds], dtype=bool)[self.sources]

    def select(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The fitted columns in the fitted order, as floats and pandas categoricals.

        Columns match by name, or by position if either side has no names. Levels match whatever
        their case and padding, unless the fit kept both spellings. An unseen level is blank.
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

    def levels(self, i: int) -> tuple[str, ...]:
        """Every level of the i-th column, including those that share one indicator."""
        return (*self.categories[i], *self.pooled[i])

    def level_codes(self, frame: pd.DataFrame) -> dict[int, np.ndarray]:
        """For each category column i, each row's position in `levels(i)`: -1 if blank or unseen."""
        frame = self._match(frame)
        categories = (i for i, kind in enumerate(self.kinds) if kind == CATEGORY)
        return {i: self._codes(i, frame.iloc[:, i]).clip(-1) for i in categories}

    def unseen(self, frame: pd.DataFrame) -> np.ndarray:
        """Which cells are a new level, or a blank in a `complete` column: bool [rows, columns].

        >>> schema = Schema.fit(pd.DataFrame({"age": [30.0, 40.0], "sex": ["f", None]}))
        >>> schema.unseen(pd.DataFrame({"age": [None, 1, 2], "sex": ["F", "x", None]})).tolist()
        [[True, False], [False, True], [False, False]]
        """
        frame, known = self._match(frame), set(self.complete)
        numeric = np.array([kind == NUMERIC for kind in self.kinds], dtype=bool)
        complete = np.array([name in known for name in self.columns], dtype=bool)
        mask = np.zeros(frame.shape, dtype=bool)
        mask[:, numeric] = np.isnan(_numbers(frame.iloc[:, numeric])) & complete[numeric]
        for i in np.flatnonzero(~numeric).tolist():
            codes = self._codes(i, frame.iloc[:, i])
            mask[:, i] = (codes == _UNSEEN) | ((codes == _BLANK) & complete[i])
        return mask

    def describe(self) -> pd.DataFrame:
        """A row for each column seen in the fit: its name, its type and whether it is used."""
        used = [(name, kind, True) for name, kind in zip(self.columns, self.kinds, strict=True)]
        unused = [(name, reason, False) for name, reason in self.left_out]
        return pd.DataFrame(used + unused, columns=["column", "type", "used"])

    def _indicators(self, i: int) -> tuple[str, ...]:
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
        indicators = pd.Index(self._indicators(i), dtype="str")
        codes = np.minimum(self._codes(i, column).clip(-1), len(indicators) - 1)
        return pd.Categorical.from_codes(codes, indicators)

    def _codes(self, i: int, column: pd.Series) -> np.ndarray:
        """Each cell's position in `levels(i)`, or _BLANK, or _UNSEEN."""
        known, given = pd.Index(self.levels(i), dtype="str"), cells.to_categories(column)
        text = given.categories.astype("str")
        found = known.get_indexer(text)
        for spelling in (_without_case, _by_value):
            if np.any(found < 0):
                # Levels that this spelling would merge were told apart in the fit.
                apart = spelling(known).dropna().drop_duplicates(keep=False)
                alike = np.append(apart.index, _UNSEEN)[pd.Index(apart).get_indexer(spelling(text))]
                found = np.where(found < 0, alike, found)
        return np.append(found, _BLANK)[given.codes]


def count_levels(column: pd.Series, counts: np.ndarray | None = None) -> pd.Series:
    """How often each level occurs, indexed by its text. Blanks are not a level."""
    given = cells.to_categories(column)
    totals = np.bincount(given.codes.astype(np.int64) + 1, counts, len(given.categories) + 1)
    return pd.Series(totals[1:], given.categories.astype("str"))


def _commonest_first(counts: pd.Series) -> pd.Series:
    return counts.sort_index().sort_values(ascending=False, kind="stable")


def _cases_merged(counts: pd.Series) -> pd.Series:
    """'North', 'north' and 'NORTH' as their commonest spelling. Codes such as 'Aa' stay apart."""
    counts = _commonest_first(counts)
    levels = pd.Series(counts.index, dtype="str")
    word = _without_case(counts.index)
    if word.is_unique:
        return counts
    usual = [
        len(level) > 2
        and level in (level.lower(), level.upper(), level.title(), level.capitalize())
        for level in levels
    ]
    is_word = pd.Series(usual).groupby(word).transform("all")
    spelling = levels.mask(is_word, levels.groupby(word).transform("first"))
    return counts.groupby(spelling.to_numpy()).sum()


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    """float64 [rows, columns]: all at once if the columns are plain: there may be thousands."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in set(frame.dtypes)):
        numbers = frame.to_numpy(np.float64)
        if not np.isinf(numbers).any():
            return numbers
    return np.column_stack([cells.to_numbers(column) for _, column in frame.items()])


def _without_case(levels: pd.Index) -> pd.Series:
    return pd.Series([folded(level) for level in levels], dtype="str")


def _by_value(levels: pd.Index) -> pd.Series:
    """'01' as 1, since a new file may have had its codes read as numbers."""
    return pd.to_numeric(
        _without_case(levels).replace({"true": "1", "false": "0"}), errors="coerce"
    )
