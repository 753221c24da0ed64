"""The columns that a model was fitted on, and how they become numbers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bpd_models.anonymity import FEWEST_EXAMPLES
from bpd_prob.data import cells
from bpd_prob.data.cells import CATEGORY, IF_USED, NUMERIC, infer_kind, unusable_columns
from bpd_prob.data.names import (
    check_distinct,
    counted,
    find_columns,
    folded,
    is_positional,
    listing,
    notify,
)
from bpd_prob.data.notation import Notation, code_reach, code_sizes, has_extremes, notations_of

MAX_LEVELS = 64
POOLED = "(other)"
_BLANK, _UNSEEN = -1, -2
_PLAIN = Notation()


class Census(NamedTuple):
    """What a schema needs to know of some rows, in a form that merges across parts.

    `levels` has, for each category column, the `count` of each `level` in each of a few `example`s.
    `facts` has a row for each column: whether it has a `blank`, and its `code` and `reach`.
    """

    levels: dict[Hashable, pd.DataFrame]
    facts: pd.DataFrame

    @classmethod
    def of(cls, frame: pd.DataFrame, counts: np.ndarray | None, examples: np.ndarray) -> Self:
        """From floats and categoricals, with each row's number of samples and its example."""
        levels, is_level = {}, np.array([dtype.kind != "f" for dtype in frame.dtypes], dtype=bool)
        for name in frame.columns[is_level]:
            given = frame[name].array
            width, codes = len(given.categories) + 1, given.codes.astype(np.int64) + 1
            example, code = np.divmod(pd.unique((examples * width + codes)[codes > 0]), width)
            count = np.bincount(codes, counts, width)[code] * ~pd.Index(code).duplicated()
            found = {"level": given.categories[code - 1], "example": example, "count": count}
            levels[name] = _few_examples(pd.DataFrame(found))
        facts = pd.DataFrame({"blank": frame.isna().any() * 1.0, "code": 0.0, "reach": 0.0})
        if has_extremes(numbers := frame.loc[:, ~is_level].to_numpy(np.float64)):
            facts.iloc[~is_level, 1:] = np.c_[code_sizes(numbers).max(axis=0), code_reach(numbers)]
        return cls(levels, facts)

    def merge(self, other: "Census") -> "Census":
        levels = {n: _few_examples(pd.concat([v, other.levels[n]])) for n, v in self.levels.items()}
        return Census(levels, np.maximum(self.facts, other.facts))


@dataclass(frozen=True)
class Schema:
    """The features in use. `kinds`, `categories` and `pooled` have an entry for each of `columns`.

    A category column has an indicator for each of its `categories`, and one more for all of its
    rarer, `pooled` levels. A level that fewer than three examples have is not kept. `left_out`
    pairs each unused column with the reason, `complete` lists the columns that had no blank in the
    fit, `notations` say how columns were written, and `findings` are sentences for the user.

    >>> schema = Schema.fit(pd.DataFrame({"age": [30.0, 40.0] * 3, "sex": ["f", "m"] * 3}))
    >>> schema.names
    ('age', 'sex=f', 'sex=m')
    >>> schema.encode(pd.DataFrame({"Sex": ["m", "?"], "age": [1, -999]})).tolist()
    [[1.0, 0.0, 1.0], [nan, 0.0, 0.0]]
    """

    columns: tuple[Hashable, ...]
    kinds: tuple[str, ...]
    categories: tuple[tuple[str, ...], ...]
    pooled: tuple[tuple[str, ...], ...]
    left_out: tuple[tuple[Hashable, str], ...] = ()
    complete: tuple[Hashable, ...] = ()
    notations: Mapping[Hashable, Notation] = field(default_factory=dict)
    findings: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        counts: np.ndarray | None = None,
        examples: np.ndarray | None = None,
    ) -> Self:
        """Infer each column's kind. Columns without names, as in an array, are never left out.

        `counts` says how many samples each row stands for, and `examples` which example it is of.
        """
        check_distinct(frame.columns)
        kinds = {
            name: NUMERIC if dtype.kind == "f" else infer_kind(frame[name])
            for name, dtype in frame.dtypes.items()
        }
        left_out = {} if is_positional(frame.columns) else unusable_columns(kinds)
        notations, used = notations_of(frame), frame.drop(columns=list(left_out))
        for name, dtype in used.dtypes.items():
            if IF_USED.get(kinds[name], kinds[name]) == CATEGORY:
                used[name] = cells.to_categories(used[name])
            elif not cells.is_numeric(dtype):
                notations[name] = Notation(None).of(used[name])
                used[name] = notations[name].numbers(used[name])
            elif dtype not in (np.float64, np.float32):
                used[name] = _PLAIN.numbers(used[name])
        examples = np.arange(len(frame)) if examples is None else examples
        schema = cls.of(Census.of(used, counts, examples), notations)
        # Checked now, while an error can still name the user's own row.
        schema._numbers(used)
        return replace(schema, left_out=tuple(left_out.items())).announced()

    @classmethod
    def of(cls, census: Census, notations: Mapping[Hashable, Notation]) -> Self:
        """That of all the rows in a census, which the reader wrote in these `notations`."""
        facts, notations, ranked, findings = census.facts, dict(notations), {}, []
        complete = facts["blank"] == 0
        for name, (_, code, reach) in facts[facts["code"] + facts["reach"] > 0].iterrows():
            own = notations.get(name, _PLAIN)
            notations[name] = own = replace(own, codes_beyond=max(own.codes_beyond, float(reach)))
            if code > own.codes_beyond:
                complete[name] = False
                findings.append(code_notice(name, code))
        for name, found in census.levels.items():
            levels = found.groupby("level")["count"].agg(["sum", "size"])
            kept = levels["sum"][levels["size"] >= FEWEST_EXAMPLES]
            ranked[name] = list(kept.sort_values(ascending=False, kind="stable").index)
            if rare := len(levels) - len(kept):
                findings.append(
                    f"{name!r} has {counted(rare, 'level')} with fewer than three examples, which "
                    "a model does not keep: such cells count as unknown."
                )
            if len(twins := case_twins(kept.index)):
                findings.append(f"{listing(twins)} in {name!r} are taken for different levels.")
        levels = [ranked.get(name, []) for name in facts.index]
        return cls(
            columns=tuple(facts.index),
            kinds=tuple(CATEGORY if name in ranked else NUMERIC for name in facts.index),
            categories=tuple(tuple(sorted(each[:MAX_LEVELS])) for each in levels),
            pooled=tuple(tuple(sorted(each[MAX_LEVELS:])) for each in levels),
            complete=tuple(facts.index[complete]),
            notations=notations,
            findings=tuple(findings),
        )

    def announced(self) -> Self:
        """Itself, after notice of its findings."""
        for finding in self.findings:
            notify(finding)
        return self

    def with_features(self) -> Self:
        """Itself, unless it has no feature, which only a bag's covariates may lack."""
        if not len(self.sources):
            raise ValueError(
                "no column can serve as a feature: a level needs three examples, and a column "
                "that was left out has to be named in the reader's features="
            )
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """The p encoded features."""
        names: list[str] = []
        for i, (column, kind) in enumerate(zip(self.columns, self.kinds, strict=True)):
            name = f"x{column}" if isinstance(column, int) else str(column)
            names += [name] if kind == NUMERIC else [f"{name}={v}" for v in self._indicators(i)]
        return tuple(names)

    @cached_property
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
        numbers = self._numbers(frame)
        table = pd.DataFrame(numbers, frame.index, frame.columns[self._is_numeric], copy=False)
        for i in np.flatnonzero(~self._is_numeric).tolist():
            table.insert(i, self.columns[i], self._categorise(i, frame.iloc[:, i]))
        return table

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """float64 [rows, p]: numbers as they are, with NaN for blanks, and categories one-hot.

        Where there is nothing to convert, the result is a read-only view of the frame.
        """
        frame, numeric, sources = self._match(frame), self._is_numeric, self.sources
        if numeric.all():
            return self._numbers(frame)
        matrix = np.zeros((len(frame), len(sources)), order="F")
        matrix[:, numeric[sources]] = self._numbers(frame)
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

        >>> schema = Schema.fit(pd.DataFrame({"age": [30.0, 40.0] * 3, "sex": ["f", None] * 3}))
        >>> schema.unseen(pd.DataFrame({"age": [None, 1, 2], "sex": ["f", "x", None]})).tolist()
        [[True, False], [False, True], [False, False]]
        """
        frame, known, numeric = self._match(frame), set(self.complete), self._is_numeric
        complete = np.array([name in known for name in self.columns], dtype=bool)
        mask = np.zeros(frame.shape, dtype=bool)
        mask[:, numeric] = np.isnan(self._numbers(frame)) & complete[numeric]
        # A column without levels tells the model nothing, whatever it holds.
        for i in filter(self.levels, np.flatnonzero(~numeric).tolist()):
            codes = self._codes(i, frame.iloc[:, i])
            mask[:, i] = (codes == _UNSEEN) | ((codes == _BLANK) & complete[i])
        return mask

    def positions(self, frame: pd.DataFrame) -> np.ndarray:
        """Where each fitted column is in a new table."""
        return self._match(
            pd.DataFrame([np.arange(frame.shape[1])], columns=frame.columns)
        ).to_numpy()[0]

    def describe(self) -> pd.DataFrame:
        """A row for each column seen in the fit: its name, its type and whether it is used."""
        used = [(name, kind, True) for name, kind in zip(self.columns, self.kinds, strict=True)]
        unused = [(name, reason, False) for name, reason in self.left_out]
        return pd.DataFrame(used + unused, columns=["column", "type", "used"])

    @cached_property
    def _is_numeric(self) -> np.ndarray:
        return np.array([kind == NUMERIC for kind in self.kinds], dtype=bool)

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        """The numeric columns as float64: all at once if they are plain, as thousands may be."""
        frame = frame if self._is_numeric.all() else frame.iloc[:, self._is_numeric]
        is_plain = all(isinstance(d, np.dtype) and d.kind in "iuf" for d in set(frame.dtypes))
        numbers = frame.to_numpy(np.float64) if is_plain and not self._blanks_numbers else None
        if numbers is not None and not has_extremes(numbers):
            return numbers
        notations = [self.notations.get(name, _PLAIN) for name in frame.columns.tolist()]
        if numbers is None or np.isinf(numbers).any():
            pairs = zip(notations, frame.items(), strict=True)
            numbers = np.array([own.of(each).numbers(each) for own, (_, each) in pairs]).T
        is_code = code_sizes(numbers) > [own.codes_beyond for own in notations]
        return np.where(is_code, np.nan, numbers) if is_code.any() else numbers

    @cached_property
    def _blanks_numbers(self) -> bool:
        numeric = (self.columns[i] for i in np.flatnonzero(self._is_numeric))
        stated = {self.notations.get(name, _PLAIN).missing or () for name in numeric}
        return any(isinstance(value, float) for values in stated for value in values)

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
        column = self.notations.get(self.columns[i], _PLAIN).blanked(column)
        known, given = pd.Index(self.levels(i), dtype="str"), cells.to_categories(column)
        text = given.categories.astype("str")
        found = known.get_indexer(text)
        for spelling in (_without_case, _by_value):
            if np.any(found < 0):
                # Levels that this spelling would merge were told apart in the fit.
                apart = spelling(known).dropna().drop_duplicates(keep=False)
                alike = np.append(apart.index, _UNSEEN)[pd.Index(apart).get_indexer(spelling(text))]
                if spelling is _without_case and np.any(new := (found < 0) & (alike >= 0)):
                    usual = listing(known[alike[new]])
                    notify(f"read {listing(text[new])} in {column.name!r} as {usual}")
                found = np.where(found < 0, alike, found)
        return np.append(found, _BLANK)[given.codes]


def code_notice(name: Hashable, size: float) -> str:
    value = f"{-size:.7g}" if size < 1e30 else f"±{size:.3g}"
    return (
        f"{value} in {name!r} is far from all other values, and counts as blank; if it is data, "
        f"read it with missing={{{name!r}: []}}."
    )


def case_twins(levels: pd.Index) -> pd.Index:
    """The levels that differ from another only in their letters' case."""
    return levels[levels.astype("str").str.lower().duplicated(keep=False)]


def _few_examples(found: pd.DataFrame) -> pd.DataFrame:
    """Only as many examples of each level as show that it may be kept, and the same counts."""
    totals = found.groupby("level")["count"].sum()
    few = found.drop_duplicates(["level", "example"]).groupby("level").head(FEWEST_EXAMPLES)
    return few.assign(count=few["level"].map(totals) * ~few["level"].duplicated())


def _without_case(levels: pd.Index) -> pd.Series:
    return pd.Series([folded(level) for level in levels], dtype="str")


def _by_value(levels: pd.Index) -> pd.Series:
    """'01' as 1, since a new file may have had its codes read as numbers."""
    return pd.to_numeric(
        _without_case(levels).replace({"true": "1", "false": "0"}), errors="coerce"
    )
