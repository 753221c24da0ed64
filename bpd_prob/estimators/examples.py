"""The data of a fit: checked, aligned, and reduced to weighted independent examples."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.basis import RowSpace
from bpd_models.censoring import Censored
from bpd_models.label_errors import true_labels
from bpd_models.priors import Binned, Independent
from bpd_models.priors.tails import impossible_label
from bpd_models.ridge import Ridge
from bpd_prob.data import (
    Bags,
    Schema,
    Standardiser,
    by_example,
    counted,
    fingerprints,
    listing,
    notify,
    paired,
)
from bpd_prob.data.folds import Fold, as_frame, make_folds, take
from bpd_prob.data.notation import code_reach, code_sizes
from bpd_prob.data.repeats import (
    equal_rows,
    find_copies,
    find_entities,
    independent_share,
    repeats_by_chance,
)
from bpd_prob.estimators.fitted import Rows, TrainingData
from bpd_prob.estimators.pilot import complete
from bpd_prob.estimators.serial import serial_correlation, stretches
from bpd_prob.estimators.training_range import bag_moments

# A frequency table is spelled out as rows up to this many.
_MOST_REPEATS = 10**6
_MOST_SPLITS = 32
# Inputs vouch for a far label if they explain this share of its lead, so that a curve may bend up.
_EXPLAINED = 0.05
_BY_EXAMPLE = (
    "y",
    "index",
    "weights",
    "groups",
    "group_names",
    "entities",
    "label_std",
    "censored",
)


@dataclass(frozen=True, eq=False)
class Examples:
    """Checked inputs `X`, with their ids and all else that is known of each, in one order.

    `y` is [n] or [n, D] in its own units, `label_std` has its shape, and `names` and `levels`
    describe its columns. `groups` are numbers, for the `group_names` if the user stated those.
    `splits` are folds that the user stated, by position in the user's data. Examples of equal
    `entities` were found to share a label, and are in one group. If neighbours' errors
    have a `serial` correlation, the `groups` are short stretches of them.

    If some labels are `censored`, `y` has their stand-ins. Once they are `completed` it has draws,
    and a learner is given their `centres`.
    """

    X: Any
    y: np.ndarray
    index: pd.Index
    names: tuple[str, ...]
    levels: tuple[Any, ...]
    weights: np.ndarray
    groups: np.ndarray | None = None
    label_std: np.ndarray | None = None
    group_names: np.ndarray | None = None
    splits: list[Fold] | None = None
    entities: np.ndarray | None = None
    serial: float = 0.0
    censored: Censored | None = None
    centres: np.ndarray | None = None

    @property
    def seen(self) -> np.ndarray | Censored:
        """The labels as they were given."""
        return self.y if self.censored is None else self.censored

    @property
    def open_ends(self) -> np.ndarray:
        """[2, ...]: whether any label is known only to be below a limit, and whether above one."""
        y = self.censored
        limits = np.array([self.y[:1]] * 2 if y is None else [y.low, y.high])
        return np.any(np.isinf(limits) & np.isfinite(limits[::-1]), axis=1)

    @property
    def noun(self) -> str:
        return "bag" if isinstance(self.X, Bags) else "row"

    @property
    def owners(self) -> np.ndarray:
        """A number for each example, which the rows of one entity share."""
        if self.entities is None:
            return np.arange(len(self.y))
        return np.unique(self.entities, return_inverse=True)[1]

    @property
    def sequence(self) -> np.ndarray:
        """A number for each example, which is equal or adjacent for those that are dependent."""
        return np.arange(len(self.y)) if self.serial or self.groups is None else self.groups

    def inputs(self, at: np.ndarray) -> Any:
        return take(self.X, at)

    def require(self, count: int) -> None:
        if len(self.y) < count:
            raise ValueError(
                f"a fit needs at least {count} {self.noun}s, but got {len(self.y)} sample(s)"
            )

    def subset(self, at: np.ndarray) -> Self:
        """The examples at some positions."""
        if np.array_equal(at, np.arange(len(self.y))):
            return self
        by_example = {name: getattr(self, name) for name in _BY_EXAMPLE}
        some = {name: values[at] for name, values in by_example.items() if values is not None}
        return replace(self, X=self.inputs(at), **some)

    def without(self, at: np.ndarray) -> Self:
        return self.subset(np.delete(np.arange(len(self.y)), at))

    def training_data(
        self, rows: Rows, schema: Schema | None, at: Any = slice(None)
    ) -> TrainingData:
        """The record of a fit whose program has `rows` for the examples `at`."""
        rows = {"weight": self.weights[at]} | rows
        y = self.y if self.censored is None else self.censored.stand_ins()
        return TrainingData(self.index[at], rows, fingerprints(self.X, y, schema))

    def completed(self, bounds: np.ndarray | None) -> Self:
        """With censored labels drawn from a quick regression, for the prior and a first stage."""
        if self.censored is None:
            return self
        drawn, centres = complete(self.censored, self.features(), self.weights, bounds)
        return replace(self, y=drawn, centres=centres)

    def label_prior(self, bounds: np.ndarray | None) -> Binned | Independent:
        """The distribution of the true labels, which a group's like examples say less about."""
        ranks = pd.DataFrame(self.y).rank().to_numpy().T
        share = min(independent_share(each, self.groups, self.weights) for each in ranks)
        y, weights = true_labels(self.y, self.label_std, self.weights * share, bounds)
        kind = Binned if y.ndim == 1 else Independent
        return kind.fit(y, weights=weights, bounds=bounds, open_ends=self.open_ends)

    def in_blocks(self) -> Self:
        """With stretches of the examples as their groups, if they are serial and have none."""
        if self.group_names is not None:
            return self
        first = np.unique(self.owners, return_index=True)[1]
        apart = self.subset(np.sort(first))
        if not (serial := serial_correlation(apart.y, apart.features)):
            return self
        groups = np.empty(len(first), int)
        groups[np.argsort(first)] = stretches(apart.y)
        return replace(self, groups=groups[self.owners], serial=serial)

    def dependent(self) -> Self:
        """With the stated groups, or else those of any copies, entities or stretches."""
        if self.groups is not None:
            return self
        distinct, source = self.distinct()
        if (distinct := distinct.in_blocks()).groups is None:
            return replace(
                self, groups=None if np.all(source == np.arange(len(source))) else source
            )
        # An example without weight gets a group of its own, or that of its neighbour.
        groups = distinct.groups.max() + 1 + np.arange(len(source))
        if distinct.serial:
            groups = distinct.groups[
                np.searchsorted(distinct.index, np.arange(len(source))).clip(
                    max=len(distinct.y) - 1
                )
            ]
        groups[distinct.index] = distinct.groups
        return replace(self, groups=groups[source], serial=distinct.serial)

    def folds(self, count: int, seed: int) -> list[Fold]:
        """Shuffled folds that keep groups together, or unbroken stretches of serial examples."""
        groups = self.groups
        if groups is not None and self.serial:
            stretches = np.unique(groups, return_inverse=True)[1]
            groups = stretches * count // (stretches.max() + 1)
        return make_folds(count, self.X, self.y, groups, seed)

    def describe_dependence(self) -> dict[str, str]:
        """The summary's line on what was found."""
        lines = {}
        if self.entities is not None:
            found = self.owners.max() + 1
            lines["entities"] = f"{found:,}, whose rows share a label and are held out together"
        if self.serial:
            lines["dependence"] = (
                f"neighbouring {self.noun}s have errors with a correlation of {self.serial:.2f}, "
                "so whole stretches are held out"
            )
        return lines

    def distinct(self) -> tuple[Self, np.ndarray]:
        """The examples that a model is fitted to, and the position of each given one's original.

        Copies become one example with their total weight, so that a whole-number weight and
        repeating a row are the same thing. Rows of one entity become a group. The weights are
        scaled to sum to Kish's effective number of examples, and the index holds positions.
        """
        n, weights = len(self.y), self.weights
        # Without weights or equal labels, no example repeats another.
        is_plain = np.all(weights == 1) and len(np.unique(self.y, axis=0)) == n
        own, features = np.arange(n), None if is_plain else self.features()
        source, entities = own, None
        if features is not None:
            known = [self.y, *(each for each in (self.label_std, self.groups) if each is not None)]
            if self.censored is not None:
                known += [self.censored.low, self.censored.high]
            # Copies that the user's own folds keep apart stay apart.
            known += [np.isin(own, test) for _, test in (self.splits or [])[:_MOST_SPLITS]]
            table = pd.concat([features, *map(pd.DataFrame, known)], axis=1, ignore_index=True)
            if repeated := self._frequency_table(table):
                return repeated, own
            source = find_copies(table)
        totals = np.bincount(source, weights, n)
        kept = np.flatnonzero(totals)
        merged = replace(self, index=pd.RangeIndex(n), weights=totals).subset(kept)
        if features is not None:
            entities = find_entities(features.iloc[kept], merged.y)
        units = merged.weights if entities is None else np.bincount(entities, merged.weights)
        scaled = merged.weights * units.sum() / np.sum(units**2)
        if merged.groups is None:
            merged = replace(merged, groups=entities, entities=entities)
        return replace(merged, weights=scaled), source

    def features(self) -> pd.DataFrame | None:
        """A row that describes each example, unless the inputs are no table."""
        if not isinstance(self.X, Bags):
            return as_frame(self.X)
        # In single precision, the order in which a bag's samples were summed leaves no trace.
        moments = np.c_[bag_moments(self.X.schema(), self.X), self.X.sizes].astype(np.float32)
        parts = self.X.covariates.reset_index(drop=True), pd.DataFrame(moments)
        return pd.concat(parts, axis=1, ignore_index=True)

    def _frequency_table(self, table: pd.DataFrame) -> Self | None:
        """Each row repeated by its weight, if the weights count rows that repeat by chance."""
        weights, n = self.weights, len(self.y)
        if np.all(weights <= 1) or np.any(weights % 1) or weights.sum() > _MOST_REPEATS:
            return None
        totals = np.bincount(equal_rows(table), weights, n)
        if not repeats_by_chance(table.iloc[totals > 0], totals[totals > 0]):
            return None
        once = replace(self, index=pd.RangeIndex(n), weights=np.ones(n))
        return once.subset(np.repeat(np.arange(n), weights.astype(int)))

    def without_codes(self, bounds: np.ndarray | None) -> Self:
        """With no weight for labels that are codes such as -999, unless stated bounds hold them."""
        y = self.y.reshape(len(self.y), -1)
        if not (sizes := code_sizes(y)).any():
            return self
        low, high = (-np.inf, np.inf) if bounds is None else bounds.reshape(2, -1)
        is_held = np.isfinite(np.where(y < 0, low, high)) & (low <= y) & (y <= high)
        is_code = (sizes > code_reach(y)) & ~is_held
        if not (rows := is_code.any(axis=1)).any() or rows.all():
            return self
        notify(
            f"{counted(rows.sum(), 'label')} far beyond all the others got no weight: "
            f"{y[is_code][0]:g} is a code for a missing value. State bounds= that hold a real one."
        )
        return replace(self, weights=self.weights * ~rows)

    def typos(self, bounds: np.ndarray | None) -> np.ndarray:
        """The positions of lone labels that are all but impossible, and that nothing vouches for.

        Stated `bounds` [2, ...] on its side vouch for a label, and so do inputs that point to it.
        """
        y, found = self.y.reshape(len(self.y), -1), []
        ends = np.broadcast_to(np.inf if bounds is None else bounds.reshape(2, -1), (2, y.shape[1]))
        # Labels that are censored on a side may all be as far out.
        ends = np.where(self.open_ends.reshape(2, -1), 0.0, ends)
        for side, d in np.argwhere(np.isinf(ends)):
            column = (2 * side - 1) * y[:, d]
            at = impossible_label(column, self.weights)
            if at is not None and not self._points_to(at, column):
                found.append(at)
        return np.unique(found).astype(int)

    def _points_to(self, at: int, y: np.ndarray) -> bool:
        """Whether a ridge regression of the other labels explains some of its lead over them."""
        if (features := self.features()) is None:
            return False
        x = features.select_dtypes("number").to_numpy(float, na_value=np.nan)
        if not x.size:
            return False
        others = np.arange(len(y)) != at
        x = Standardiser.fit(x[others]).transform(x)
        x = x if (space := RowSpace.fit(x[others])) is None else space.transform(x)
        z = (y - y[others].mean()) / y[others].std()
        expected = Ridge.fit(x[others], z[others]).predict(x)
        return bool(expected[at] - expected[others].max() > _EXPLAINED * (z[at] - z[others].max()))

    def name_typos(self, at: np.ndarray) -> str:
        """Give notice of the typos at some positions, and return a line for the summary."""
        found = ", ".join(
            f"{np.array2string(self.y[i], precision=6)} ({self.noun} {listing(self.index[[i]])})"
            for i in at[:5]
        )
        notify(
            f"{counted(len(at), 'label')} far beyond all the others got no weight in the fit: "
            f"{found}{', ...' * (len(at) > 5)}. Check for a typo or a missing-value code, or state "
            "bounds= that hold a real one."
        )
        return f"{len(at):,} far beyond all the others, and given no weight"


def sample_weights(sample_weight: Any, X: Any, index: pd.Index) -> np.ndarray:
    """A `sample_weight=` argument as an array [n], for the examples X with their `index`."""
    if sample_weight is None:
        return np.ones(len(index))
    weights = _numbers(sample_weight, X, index, "sample_weight")
    if not weights.any():
        raise ValueError("sample_weight is zero for every example: some weight must be positive")
    return weights


def group_names(groups: Any, X: Any, index: pd.Index) -> np.ndarray | None:
    """A `groups=` argument as an array [n]."""
    return None if groups is None else by_example(groups, X, len(index), "groups")


def label_errors(label_std: Any, X: Any, index: pd.Index, y: np.ndarray) -> np.ndarray | None:
    """A `label_std=` argument in the shape of the labels, or None if they are exact."""
    if label_std is None:
        return None
    columns = [label_std]
    if np.asarray(label_std).ndim == 2:
        table = pd.DataFrame(paired(label_std, X, "label_std"))
        columns = [column.to_numpy() for _, column in table.items()]
    if len(columns) not in (1, y[0].size):
        raise ValueError(f"label_std has {len(columns)} columns, but the labels have {y[0].size}")
    errors = np.column_stack([_numbers(column, X, index, "label_std") for column in columns])
    return np.broadcast_to(errors, (len(y), y[0].size)).reshape(y.shape) if errors.any() else None


def _numbers(values: Any, X: Any, index: pd.Index, name: str) -> np.ndarray:
    n = len(index)
    given = np.full(n, values) if np.isscalar(values) else by_example(values, X, n, name)
    numbers = pd.to_numeric(pd.Series(given), errors="coerce").to_numpy(float)
    if (wrong := ~(np.isfinite(numbers) & (numbers >= 0))).any():
        raise ValueError(
            f"{name} must be a finite number that is not negative, but it is {given[wrong][0]} "
            f"for {listing(index[wrong], 1)}"
        )
    return numbers
