"""The learned function of one sample, feature by feature."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data import NUMERIC, Bags, Names, as_list, as_table, find_columns
from bpd_prob.estimators.base import fitted

_SAMPLE_ROWS, _BACKGROUND_ROWS = 2000, 40


def sample_function(
    model: Any, X: Any, *, features: Names | None = None, points: int = 21, level: float = 0.9
) -> pd.DataFrame:
    """The partial dependence of the learned f on each feature, with a pointwise credible band.

        effect_j(v) = mean over samples x of  f(x with feature j set to v) − f(x)

    For a bag model, f is the function whose mean over a bag's samples gives its prediction. For a
    table model it is the prediction itself. Effects are in the label's units. A numeric feature is
    set to `points` quantiles of `X`, from 1% to 99%, and a category to its commonest levels.

    Returns columns feature, value, mean, lower and upper, after `label` for vector labels.
    """
    fit = fitted(model)
    if not 0 < level < 1 or points < 2:
        raise ValueError(f"level must be in (0, 1) and points at least 2, not {level} and {points}")
    if (schema := fit.schema) is None:
        raise ValueError("the model's inputs have no columns to vary: fit it to a table")
    frame = _fair_sample(model.inputs(X)[0])
    if isinstance(frame.columns, pd.RangeIndex) and len(frame.columns) == len(schema.columns):
        frame = frame.set_axis(list(schema.columns), axis=1)
    typed, background = schema.select(frame), frame.iloc[:_BACKGROUND_ROWS]
    baseline, tables = _draws(model, background).mean(axis=1, keepdims=True), []
    names = (
        schema.columns
        if features is None
        else find_columns(as_list(features), schema.columns, "feature")
    )
    for name in names:
        (column,) = find_columns([name], frame.columns, "feature")
        numeric = schema.kinds[schema.columns.index(name)] == NUMERIC
        values = _quantiles(typed[name], points) if numeric else _levels(frame[column], points)
        if not len(values):
            continue
        grid = background.iloc[np.tile(np.arange(len(background)), len(values))].copy()
        grid[column] = np.repeat(values, len(background))
        f = _draws(model, grid.reset_index(drop=True))
        effects = f.reshape(len(f), len(values), len(background), -1).mean(axis=2) - baseline
        tables.append(_bands(name, values if numeric else values.astype(str), effects, level))
    table = pd.concat(tables, ignore_index=True)
    if baseline.shape[2] == 1:
        return table.drop(columns="label")
    return table.assign(label=table["label"].replace(dict(enumerate(model.labels_.names))))


def _fair_sample(X: Any) -> pd.DataFrame:
    """Rows in random order. Survey weights count, by drawing again in proportion to them."""
    rng = np.random.default_rng(0)
    if not isinstance(X, Bags):
        table = as_table(X)
        return table.iloc[rng.choice(len(table), min(len(table), _SAMPLE_ROWS), replace=False)]
    frame, _, weights = X.subsample(_SAMPLE_ROWS, 0)
    if weights is None:
        return frame
    return frame.iloc[rng.choice(len(frame), len(frame), p=weights / weights.sum())]


def _quantiles(column: pd.Series, points: int) -> np.ndarray:
    levels = np.linspace(0.01, 0.99, points)
    return column.quantile(levels, interpolation="nearest").dropna().unique()


def _levels(column: pd.Series, points: int) -> np.ndarray:
    counts = column.value_counts()
    return counts[counts > 0].index[:points].to_numpy()


def _draws(model: Any, frame: pd.DataFrame) -> np.ndarray:
    """f as [draws, rows, D]."""
    f = model.fitted_.sample_function(frame, model.target, model.device)
    return f.reshape(len(f), len(frame), -1)


def _bands(name: Any, values: np.ndarray, effects: np.ndarray, level: float) -> pd.DataFrame:
    """From effects [draws, values, D]."""
    lower, upper = np.quantile(effects, [(1 - level) / 2, (1 + level) / 2], axis=0)
    bands = {"mean": effects.mean(axis=0), "lower": lower, "upper": upper}
    keys = {"label": np.arange(effects.shape[2]).repeat(len(values)), "feature": name}
    keys["value"] = np.tile(values, effects.shape[2])
    return pd.DataFrame(keys | {column: band.T.ravel() for column, band in bands.items()})
