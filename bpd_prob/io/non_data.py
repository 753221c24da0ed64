"""Columns and rows that are not data: copies of the label, a row of totals and a row of units."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bpd_prob.data import cells
from bpd_prob.data.examples import coded_labels
from bpd_prob.io.columns import NO_FEATURE, Conversion

# What a label may have gone through on its way to another column, before a change of units.
_FORMS = (
    np.positive,
    np.log,
    np.log1p,
    np.sqrt,
    np.square,
    np.reciprocal,
    np.exp,
    partial(np.power, 10),
)
_FEWEST_VALUES, _FEWEST_TERMS, _PROBED_ROWS = 10, 5, 16


def without_label_copies(
    features: Conversion, frame: pd.DataFrame, labels: pd.DataFrame
) -> Conversion:
    """Without the columns that give a label away. `labels` has a row for each row of `frame`."""
    y, copies = coded_labels(labels).select_dtypes(float).to_numpy(), []
    for label in y.T:
        # A wide table has thousands of columns, and in a few rows nearly all go up and down.
        order = np.argsort(label)[: np.sum(~np.isnan(label))]
        order = order[:: len(order) // _PROBED_ROWS + 1]
        probed = frame.iloc[order][features.sources]
        values = pd.to_numeric(probed.to_numpy(object).astype(str).ravel(), errors="coerce")
        steps = np.diff(np.reshape(values, probed.shape), axis=0)[np.diff(label[order]) > 0]
        for at in np.flatnonzero(~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))):
            alone = replace(features, columns=[features.columns[at]], spellings={})
            if _gives_away(coded_labels(alone(frame).iloc[:, 0]), label):
                copies += alone.columns
    if copies:
        cells.unusable_columns({column.name: "copy of the label" for column in copies})
    if not (kept := [column for column in features.columns if column not in copies]):
        raise ValueError(NO_FEATURE)
    return replace(features, columns=kept)


def _gives_away(column: pd.Series, label: np.ndarray) -> bool:
    """Whether one is the other, or a simple function of it, up to rounding and not by chance."""
    if column.dtype.kind != "f":
        return False
    pair = np.array([column, label])
    pair = pair[:, ~np.isnan(pair).any(axis=0)]
    if np.allclose(pair[0], pair[1], rtol=1e-6, atol=0):
        return len(np.unique(pair[1])) >= (2 if len(label) >= _FEWEST_VALUES else 3)
    pair = np.unique(pair[:, :: pair.shape[1] // 10**5 + 1], axis=1)
    if min(len(np.unique(each)) for each in pair) < _FEWEST_VALUES:
        return False
    return any(_is_rounded_from(a, b) for a, b in (pair, pair[::-1]))


@np.errstate(all="ignore")
def _is_rounded_from(a: np.ndarray, b: np.ndarray) -> bool:
    """Rounding errors fill their interval evenly, and those of a column that is close do not."""
    units = (
        u for u in 10.0 ** np.arange(6, -10, -1) if np.allclose(a, (a / u).round() * u, 1e-12, 0)
    )
    unit, margin = next(units, 0.0), len(a) ** -0.5

    def is_rounding(errors: np.ndarray, slack: float) -> bool:
        largest, spread = np.abs(errors).max(), np.sqrt(np.mean(errors**2))
        is_exact = largest <= min(1e-5 * np.abs(a).max(), 1e-4 * a.std())
        return is_exact or (
            largest <= (0.5 + slack) * unit and spread > (0.289 - 0.4 * margin) * unit
        )

    for x in (form(b) for form in _FORMS):
        x = (x - x.mean()) / x.std()
        # A fitted line passes near any few steps, so it has to follow many.
        if is_rounding(
            a - a.mean() - x * np.mean(a * x), 2 * margin if unit < a.std() / 20 else -1
        ):
            return True
    return is_rounding(a - b, 1e-4)


def refuse_totals(sums: np.ndarray, terms: np.ndarray, names: list[str]) -> None:
    """Refuse a first or last example that is the sum of all the others, in enough columns.

    `sums` and `terms` [examples, columns] are their totals and their numbers of cells that are not
    zero. `names` say what the first and the last are called.
    """
    whole, all_terms = np.nansum(sums, axis=0), terms.sum(axis=0)
    for end, name in zip((0, -1), names, strict=True):
        total, count = sums[end], all_terms - terms[end]
        is_sum = np.isclose(whole - total, total, 1e-3, 0) & (total != 0) & (count > 2)
        # In a series that doubles, each value is about the sum of the earlier ones.
        is_sum[is_sum] = ~np.isclose(2 * sums[:, is_sum], total[is_sum], 1e-3, 0).any(axis=0)
        if count[is_sum].sum() >= _FEWEST_TERMS and 10 * is_sum.sum() >= np.sum(terms[end] > 0):
            raise ValueError(
                f"{name} looks like a row of totals, since it is the sum of all the others; remove "
                "it, or if it is data move it away from the table's end"
            )


def refuse_units(frame: pd.DataFrame) -> None:
    """Refuse a first row of text that has words or dashes, and no number, above rows of numbers."""
    first = cells.to_text(frame.iloc[0].astype(object))
    if cells.looks_numeric(first.str.lower()).any():
        return
    head = frame.iloc[1:21].select_dtypes(["object", "string"])
    numeric = [name for name, column in head.items() if cells.infer_kind(column) == cells.NUMERIC]
    numeric = [name for name in numeric if cells.written_values(head[name]).notna().any()]
    words, dashes = cells.written_values(first).notna(), first.isin(["-", "–", "—"])
    words &= ~first.str.match(r"[-+]?[^\w(\[]?\d")
    if words[numeric].any() or (dashes[numeric].any() and not words.any()):
        raise ValueError(
            f"row {frame.index[0]} holds no number, and looks like a row of units; remove it, or "
            "if it is data leave its cells empty or name them in missing="
        )
