"""Labels that are known only to lie between two limits."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.priors import Atoms

TAKEN_BY = "DebiasedRegressor, BagRegressor and BayesianPD"


class Censored:
    """Labels [n] or [n, D] that lie from `low` to `high`.

    Equal limits are an exact label, and an infinite or blank limit is open. A limit is itself a
    possible label, as in "5 or more", unless the label is marked `strict`, as in "over 5". That
    matters only for labels such as counts, which have a probability of their own.

    The limits may be Series or DataFrames, whose `index` then pairs the labels with the examples,
    and whose `names` are the labels'. `y[rows]` selects by position, as for an array.

    >>> y = Censored([1.0, 4.0, -np.inf], [1.0, np.inf, 0.5])
    >>> y.is_exact.tolist(), y[1:].low.tolist()
    ([True, False, False], [4.0, -inf])
    """

    def __init__(self, low: ArrayLike, high: ArrayLike, *, strict: ArrayLike = False) -> None:
        tables = [each for each in (low, high) if isinstance(each, pd.Series | pd.DataFrame)]
        if len(tables) == 2 and not tables[0].index.equals(tables[1].index):
            raise ValueError("low and high have different indexes: put them in one order")
        try:
            low, high, strict = np.broadcast_arrays(_numbers(low), _numbers(high), strict)
        except ValueError as error:
            raise ValueError(f"low and high must be numbers of one shape: {error}") from None
        if low.ndim not in (1, 2):
            raise ValueError(f"the limits have shape {low.shape}, but need to be [n] or [n, D]")
        self.low = np.where(np.isnan(low), -np.inf, low)
        self.high = np.where(np.isnan(high), np.inf, high)
        self.strict = strict.astype(bool) & (self.low < self.high)
        self.index = tables[0].index if tables else None
        self.names = label_names(tables[0]) if tables else ()
        wrong = (self.low > self.high) | np.isposinf(self.low) | np.isneginf(self.high)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            row = at[0] if self.index is None else self.index[at[0]]
            raise ValueError(
                f"no label lies from {self.low[at]:g} to {self.high[at]:g} (row {row}): give the "
                "lower limit first, and open an end with -inf for low or inf for high"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def ndim(self) -> int:
        return self.low.ndim

    @property
    def is_exact(self) -> np.ndarray:
        return self.low == self.high

    @property
    def is_blank(self) -> np.ndarray:
        return np.isinf(self.low) & np.isinf(self.high)

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Any) -> "Censored":
        # scikit-learn asks for y[rows, ...].
        rows = rows[0] if isinstance(rows, tuple) and rows[1:] == (...,) else rows
        if isinstance(rows, tuple):
            raise IndexError("Censored labels are selected by rows: see .low and .high for columns")
        at = np.atleast_1d(np.arange(len(self))[rows])
        some = Censored(self.low[at], self.high[at], strict=self.strict[at])
        some.index, some.names = None if self.index is None else self.index[at], self.names
        return some

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"censored labels are limits, and not numbers: {TAKEN_BY} fit them, and "
            "Predictive.log_prob, metrics.nll and metrics.coverage score them"
        )

    def __repr__(self) -> str:
        return f"<Censored labels of shape {self.shape}: {self.describe()}>"

    def by_position(self) -> "Censored":
        """The same labels without ids or names."""
        return Censored(self.low, self.high, strict=self.strict)

    def describe(self) -> str:
        """How many labels there are of each kind."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        kinds = {
            "exact": self.is_exact,
            "above a limit": has_low & ~has_high,
            "below a limit": ~has_low & has_high,
            "between two limits": has_low & has_high & ~self.is_exact,
            "blank": self.is_blank,
        }
        return ", ".join(f"{np.sum(at):,} {kind}" for kind, at in kinds.items() if at.any())

    def stand_ins(self) -> np.ndarray:
        """Finite numbers to sort and recognise labels by: a limit, or the middle of two."""
        low = np.where(np.isinf(self.low), self.high, self.low)
        high = np.where(np.isinf(self.high), self.low, self.high)
        middles = np.ma.masked_array(np.where(self.is_blank, 0.0, low), self.is_blank)
        middles = middles / 2 + np.where(self.is_blank, 0.0, high) / 2
        return np.where(self.is_blank, np.ma.filled(np.ma.median(middles, axis=0), 0.0), middles)

    def half_open(self, atoms: Sequence[Atoms | None]) -> np.ndarray:
        """Limits [n, D, 2] of intervals (a, b] with the same labels, given each column's `atoms`.

        Those of an exact label stay equal.
        """
        limits = np.stack([self.low, self.high], axis=-1).reshape(len(self), -1, 2)
        moves = np.stack([~self.strict & ~self.is_exact, self.strict], -1).reshape(limits.shape)
        for d, own in enumerate(atoms):
            if own is not None:
                finite = np.nan_to_num(limits[:, d], posinf=0.0, neginf=0.0)
                moved = moves[:, d] & np.isfinite(limits[:, d]) & own.contains(finite)
                limits[:, d] = np.where(moved, own.just_below(finite), limits[:, d])
        return limits


def label_names(y: Any) -> tuple[str, ...]:
    """The names of the columns of labels in any form, if they have some."""
    if isinstance(y, Censored):
        return y.names
    columns = y.columns if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    return tuple(str(name) for name in columns if name is not None)


def with_blanks(y: Any) -> Any:
    """Vector labels with blank coordinates as `Censored`, and all other labels as they are."""
    if isinstance(y, Censored):
        return y
    values = np.asarray(y)
    is_vector = values.ndim == 2 and values.shape[1] > 1
    return Censored(y, y) if is_vector and pd.isna(values).any() else y


def _numbers(limits: Any) -> np.ndarray:
    if isinstance(limits, pd.Series | pd.DataFrame):
        return limits.to_numpy(float, na_value=np.nan)
    return np.asarray(limits, dtype=float)
