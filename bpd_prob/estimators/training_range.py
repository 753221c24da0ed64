"""Where the training inputs lay, to flag inputs that are far from them and to fill unseen cells."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bpd_prob.data import (
    NUMERIC,
    Bags,
    Chunk,
    Schema,
    as_table,
    counted,
    is_numeric,
    listing,
    notify,
)
from bpd_prob.data.cells import to_text
from bpd_prob.data.folds import take
from bpd_prob.data.notation import Notation, notations_of
from bpd_prob.data.schema import Census

# The share of inputs from the training distribution that may be flagged.
_FALSE_ALARMS = 0.002
_MOST_ROWS, _MOST_JOINT_COLUMNS, _RIDGE = 4000, 64, 1e-3
_BLOCK_ROWS = 2**14
_TAIL_ROWS, _IMPUTATIONS = 16, 16
# A call gets a notice if this share of its inputs is far. A look at a few rules that out for most.
_LARGE_SHARE, _CHECKED = 0.25, 64
# A bag is far if its size is beyond those in training by this factor.
_SIZE_MARGIN = 2.0


@dataclass(frozen=True, eq=False)
class FeatureRange:
    """How far each column reaches `below` and `above` its `centre`, and all of them jointly.

    The joint reach is a `radius` after `whitening`, which catches an unusual combination of usual
    values. It is left out where there are too few rows or too many columns to learn it.

    >>> features = FeatureRange.fit(np.random.default_rng(0).normal(size=(500, 1)))
    >>> features.outside(np.array([[3.0], [np.nan], [20.0]])).tolist()
    [False, False, True]
    """

    centre: np.ndarray
    below: np.ndarray
    above: np.ndarray
    whitening: np.ndarray | None = None
    radius: float = np.inf

    @classmethod
    def fit(cls, points: np.ndarray) -> Self:
        """From points [n, p], with NaN for blanks."""
        n, p = points.shape
        ordered = np.sort(points, axis=0)
        centre = np.nan_to_num(ordered[np.sum(~np.isnan(points), axis=0) // 2, np.arange(p)])
        offsets, share = _offsets(points, centre), _FALSE_ALARMS / (2 * p + 1)
        # Differences in the last few digits are rounding.
        below, above = (_reach(side * offsets, share) + 1e-9 * np.abs(centre) for side in (-1, 1))
        if not 1 < p <= min(_MOST_JOINT_COLUMNS, n // 10):
            return cls(centre, below, above)
        scaled = _scaled(offsets, below, above)
        # Distances are measured on the half that did not shape them, whatever the rows' order.
        scaled = scaled[np.argsort(scaled @ np.cos(np.arange(p)))]
        moments = scaled[::2].T @ scaled[::2] / len(scaled[::2])
        spread = np.mean(scaled**2, axis=0)
        lower = np.linalg.cholesky(moments + np.diag(_RIDGE * spread + 1e-12))
        whitening = (np.linalg.inv(lower) * (spread > 0)).T
        distances = np.linalg.norm(scaled[1::2] @ whitening, axis=1, keepdims=True)
        return cls(centre, below, above, whitening, float(_reach(distances, _FALSE_ALARMS / 2)[0]))

    def outside(self, points: np.ndarray, trust: np.ndarray | float = 1.0) -> np.ndarray:
        """bool [n]. Each point's offset from the centre is first multiplied by `trust` [n, 1]."""
        offsets = trust * _offsets(points, self.centre)
        beyond = np.any((offsets > self.above) | (-offsets > self.below), axis=1)
        if self.whitening is None:
            return beyond
        whitened = _scaled(offsets, self.below, self.above) @ self.whitening
        return beyond | (np.linalg.norm(whitened, axis=1) > self.radius)


@dataclass(frozen=True, eq=False)
class TableRange:
    """The range of a table's encoded rows.

    `values` spans each column's distribution in a few quantiles or levels, in no common order.
    """

    schema: Schema
    features: FeatureRange
    values: pd.DataFrame | None

    @classmethod
    def fit(cls, schema: Schema, table: pd.DataFrame) -> Self:
        some = table.iloc[_some(len(table))]
        return cls(schema, FeatureRange.fit(schema.encode(some)), _typical_values(schema, some))

    @classmethod
    def of_numbers(cls, X: Any, takes_blanks: bool) -> Self | None:
        """Only a user's own learner knows what its input means, unless it is a table of numbers."""
        if not isinstance(X, pd.DataFrame | np.ndarray) or X.ndim != 2 or not X.size:
            return None
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X, copy=False)
        if not (table.columns.is_unique and all(map(is_numeric, table.dtypes))):
            return None
        table = table.astype(float)
        if np.isinf(table.to_numpy()).any():
            return None
        # Such a learner gets every number as it comes.
        notations, census = notations_of(table), Census.of(table, None, np.arange(len(table)))
        for name, (_, code, reach) in census.facts[census.facts["code"] > 0].iterrows():
            own = notations.get(name, Notation())
            if code > max(reach, own.codes_beyond):
                notify(f"{name!r} holds a code such as -999, which your model takes for a number")
            notations[name] = replace(own, codes_beyond=np.inf)
        known = cls.fit(Schema.of(census, notations), table)
        # A learner that refuses blanks is left to say so.
        return known if takes_blanks else replace(known, values=None)

    def far(self, X: Any) -> np.ndarray:
        table = _as_table(X)
        starts = range(0, len(table), _BLOCK_ROWS)
        blocks = (self.schema.encode(table.iloc[at : at + _BLOCK_ROWS]) for at in starts)
        outside = np.concatenate([self.features.outside(block) for block in blocks])
        return outside | self.unseen(table)

    def unseen(self, X: Any) -> np.ndarray:
        """Which rows hold a new level, or a blank in a column that had none."""
        if self.values is None:
            return np.zeros(len(_as_table(X)), dtype=bool)
        return np.asarray(self.schema.unseen(_as_table(X)).any(axis=1))

    def imputations(self, X: Any) -> Iterator[Any]:
        """Versions of the rows, with each of the `values` in turn in their unseen cells."""
        assert self.values is not None
        for values in self.values.itertuples(index=False):
            filled = _filled(self.schema, values, _as_table(X))
            yield filled.to_numpy() if isinstance(X, np.ndarray) else filled

    def give_notice(self, X: Any) -> None:
        """Tell the user of unseen cells, and of a call in which many rows are far."""
        table = _as_table(X)
        if (unseen := self.unseen(table)).any():
            _notice_unseen(unseen, "row", _name_unseen(self.schema, table[unseen]))
        else:
            _notice_far(self.far, table, "row")


@dataclass(frozen=True, eq=False)
class BagRange:
    """The range of the bags' feature means and standard deviations, covariates and `sizes`.

    A bag smaller than the usual `small_size` is noisier, by 1/√N, and is forgiven that much. Where
    size predicts the label, `size_model` holds the intercept and slopes of log size on the feature
    means, and last the greatest usual residual: a bag that is sampled differently is far too.

    `values` are the samples', as in a `TableRange`. Training bags had up to a share of
    `usual_unseen` in levels that were too rare to keep.
    """

    schema: Schema
    features: FeatureRange
    small_size: float
    covariates: TableRange | None
    sizes: np.ndarray | None
    size_model: np.ndarray | None
    values: pd.DataFrame | None
    usual_unseen: float

    @classmethod
    def fit(cls, bags: Bags, y: np.ndarray | None = None) -> Self:
        """Pass the labels `y` if the model takes a bag's size as a covariate."""
        schema, table = bags.schema(), bags.covariates
        moments = bag_moments(schema, bags)
        return cls(
            schema,
            FeatureRange.fit(moments[_some(len(bags))]),
            float(np.quantile(bags.effective_sizes, 0.1)),
            TableRange.fit(Schema.fit(table), table) if table.shape[1] else None,
            np.quantile(bags.sizes, [0, 1]),
            None if y is None else _size_model(moments, np.log(bags.sizes), y),
            _typical_values(schema, bags.subsample(_MOST_ROWS // 4, 0).frame),
            float(np.quantile(bags.unseen_share(schema), 0.9)) if schema.findings else 0.0,
        )

    def far(self, bags: Bags) -> np.ndarray:
        moments = bag_moments(self.schema, bags)
        trust = np.sqrt(np.minimum(bags.effective_sizes / self.small_size, 1.0))
        far = self.features.outside(moments, trust[:, None])
        if self.sizes is not None:
            least, greatest = self.sizes * [1 / _SIZE_MARGIN, _SIZE_MARGIN]
            far |= (bags.sizes < least) | (bags.sizes > greatest) | self._unseen_samples(bags)
        if self.size_model is not None:
            expected = _with_intercept(moments) @ self.size_model[:-1]
            far |= np.abs(np.log(bags.sizes) - expected) > self.size_model[-1]
        return far | self.covariates.far(bags.covariates) if self.covariates else far

    def unseen(self, bags: Bags) -> np.ndarray:
        """Which bags are predicted by `imputations`, for a new level or a new blank."""
        unseen = self._unseen_covariates(bags)
        return unseen if self.values is None else unseen | self._unseen_samples(bags)

    def imputations(self, bags: Bags) -> Iterator[Bags]:
        """Versions of the bags, with each of the `values` in turn in all their unseen cells."""
        tables = [bags.covariates] * _IMPUTATIONS
        if self.covariates and self._unseen_covariates(bags).any():
            tables = list(self.covariates.imputations(bags.covariates))
        for k, table in enumerate(tables):
            values = () if self.values is None else tuple(self.values.iloc[k])
            yield bags.changed(partial(_filled, self.schema, values), table)

    def give_notice(self, bags: Bags) -> None:
        """Tell the user of unseen cells, and of a call in which many bags are far."""
        if self.covariates and not bags.covariates.shape[1]:
            return  # The prediction is refused.
        in_covariates, in_samples = self._unseen_covariates(bags), self._unseen_samples(bags)
        cells = []
        if self.covariates and in_covariates.any():
            cells += _name_unseen(self.covariates.schema, bags.covariates)
        if in_samples.any():
            cells += _name_unseen(self.schema, bags[np.flatnonzero(in_samples)[:5]].collect().frame)
        if cells:
            _notice_unseen(in_covariates | in_samples, "bag", cells)
        else:
            _notice_far(self.far, bags, "bag")

    def _unseen_samples(self, bags: Bags) -> np.ndarray:
        return bags.unseen_share(self.schema) > self.usual_unseen

    def _unseen_covariates(self, bags: Bags) -> np.ndarray:
        if self.covariates is None or not bags.covariates.shape[1]:
            return np.zeros(len(bags), dtype=bool)
        return self.covariates.unseen(bags.covariates)


def _filled(schema: Schema, values: Sequence, table: pd.DataFrame) -> pd.DataFrame:
    """A table with a value for each fitted column in that column's unseen cells."""
    unseen, numbers = schema.unseen(table), schema.select(table)
    filled, positions = table.copy(deep=False), schema.positions(table)
    for i in np.flatnonzero(unseen.any(axis=0) & bool(values)).tolist():
        column = (
            numbers.iloc[:, i]
            if schema.kinds[i] == NUMERIC
            else to_text(table.iloc[:, positions[i]])
        )
        filled.isetitem(positions[i], column.mask(unseen[:, i], values[i]))
    return filled


def _name_unseen(schema: Schema, table: pd.DataFrame) -> list[str]:
    """Each column that has unseen cells, with the first of them."""
    unseen, positions = schema.unseen(table), schema.positions(table)
    return [
        f"{schema.columns[i]!r} ({listing(cells.fillna('').unique(), 3)})"
        for i in np.flatnonzero(unseen.any(axis=0))[:5]
        for cells in [to_text(table.iloc[unseen[:, i], positions[i]])]
    ]


def _notice_unseen(unseen: np.ndarray, noun: str, cells: list[str]) -> None:
    notify(
        f"{unseen.sum():,} of {counted(len(unseen), noun)} hold a level or a blank that the fit "
        f"never saw, or too rarely to keep, in {', '.join(cells)}. They are predicted as if that "
        "cell were unknown, and to_frame() marks them as far."
    )


def _as_table(X: Any) -> pd.DataFrame:
    return as_table(X.toarray() if sparse.issparse(X) else X)


def _notice_far(is_far: Callable[[Any], np.ndarray], X: Any, noun: str) -> None:
    if len(X) > _CHECKED:
        some = np.sort(np.random.default_rng(0).choice(len(X), _CHECKED, replace=False))
        if is_far(take(X, some)).mean() < _LARGE_SHARE / 4:
            return
    if (share := is_far(X).mean()) > _LARGE_SHARE:
        notify(
            f"About {share:.0%} of these {noun}s are unlike all the training {noun}s, so their "
            "intervals may not hold. predict_dist(X).to_frame() marks them as far."
        )


def _typical_values(schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced quantiles of each column. A category's are taken in order of its codes."""
    levels, rng = (np.arange(_IMPUTATIONS) + 0.5) / _IMPUTATIONS, np.random.default_rng(0)
    ordered = np.sort(schema.encode(table)[:, ~schema.is_indicator], axis=0)
    places = np.multiply.outer(levels, np.sum(~np.isnan(ordered), axis=0)).astype(int)
    numeric = np.flatnonzero(np.array(schema.kinds) == NUMERIC).tolist()
    columns = dict(zip(numeric, np.take_along_axis(ordered, places, axis=0).T, strict=True))
    for i, codes in schema.level_codes(table).items():
        chosen = np.quantile(codes, levels, method="inverted_cdf")
        columns[i] = np.array([*schema.levels(i), None], dtype=object)[chosen]
    return pd.DataFrame({i: rng.permutation(columns[i]) for i in sorted(columns)})


def _size_model(moments: np.ndarray, log_sizes: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """See `BagRange`. None unless size tells more of the labels than the feature means do."""
    x, targets = _with_intercept(moments), np.column_stack([log_sizes, y])
    if not np.ptp(log_sizes) or len(x) < 10 * x.shape[1]:
        return None
    slopes = np.linalg.lstsq(x, targets)[0]
    size, *labels = (targets - x @ slopes).T
    explained = max((size @ e) ** 2 / (size @ size * (e @ e) + 1e-300) for e in labels)
    if explained < max(0.1, 16 / len(x)):
        return None
    return np.r_[slopes[:, 0], max(2.25 * size.std(), np.quantile(np.abs(size), 0.97))]


def _with_intercept(moments: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(moments)), np.nan_to_num(np.hsplit(moments, 2)[0])])


def _some(n: int) -> np.ndarray | slice:
    return slice(None) if n <= _MOST_ROWS else np.random.default_rng(0).choice(n, _MOST_ROWS, False)


def _offsets(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(points), 0.0, points - centre)


def _scaled(offsets: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """In units of the range's width. Clipping keeps one typo from shaping the joint limit."""
    span = below + above
    return np.clip(offsets, -below, above) / np.where(span > 0, span, 1.0)


def _reach(offsets: np.ndarray, share: float) -> np.ndarray:
    """The offset [p] that only `share` of the rows [n, p] would exceed, and at least the largest.

    Weissman's estimate continues the tail from the k-th largest offset as a power law. So a heavy
    tail gets a distant limit, and a feature with a sharp end, such as a date, a limit just past it.
    """
    n, columns = len(offsets), np.arange(offsets.shape[1])
    top = np.maximum(np.sort(offsets, axis=0)[::-1][:_TAIL_ROWS], 0.0)
    count = np.sum(top > 0, axis=0)
    k = np.maximum(count - 1, 0)
    base = top[k, columns]
    ratios = np.divide(top, base, out=np.ones_like(top), where=(base > 0) & (top > 0))
    # Hill's exponent. The very largest offset may be a typo, and counts as the next one.
    first = np.where(count > 10, 1, 0)
    logs = np.log(np.minimum(ratios, ratios[first, columns]))
    exponent = np.minimum(logs.sum(axis=0) / np.maximum(k, 1), 2.0)
    # A discrete feature may well take one more step.
    largest = top[first, columns]
    step = largest - np.max(offsets, axis=0, where=offsets < largest, initial=0.0)
    return np.maximum(base * ((k + 1) / (n * share)) ** exponent, largest + 1.001 * step)


def bag_moments(schema: Schema, bags: Bags) -> np.ndarray:
    """Each encoded feature's mean and then its standard deviation, [bags, 2p], blanks aside."""
    weight, total, squares = np.split(bags.reduce(partial(_power_sums, schema)), 3, axis=1)
    weight = np.where(weight > 0, weight, np.nan)
    mean = total / weight
    # The floor keeps the root of a rounding error from looking like a spread.
    return np.hstack([mean, np.sqrt(np.maximum(squares / weight - mean**2, 1e-13 * mean**2))])


def _power_sums(schema: Schema, chunk: Chunk) -> np.ndarray:
    x = schema.encode(chunk.frame)
    blank = np.isnan(x)
    if blank.any():
        x, weight = np.where(blank, 0.0, x), chunk.sum(~blank)
    else:
        weight = np.repeat(chunk.sum(np.ones((len(x), 1))), x.shape[1], axis=1)
    x = np.clip(x, -1e100, 1e100)  # Squares must stay finite.
    return np.hstack([weight, chunk.sum(x), chunk.sum(x * x)])
