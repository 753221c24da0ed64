"""What a model has learned, feature by feature, and where its predictive variance comes from."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data import NUMERIC, Bags, Names, as_list, as_table, find_columns
from bpd_prob.estimators.arviz import label_names
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.embedding_model import EmbeddingModel
from bpd_prob.summary import Findings

# Removing a smaller share of the variance narrows the intervals by under 5%.
_WORTHWHILE = 0.1
# The samples that give a feature's distribution, and those that the other features are taken from.
_SAMPLE_ROWS, _BACKGROUND_ROWS = 4000, 40


def decompose(model: Any, X: Any) -> Findings:
    """Split each predictive variance by the law of total variance, in the label's units squared.

    With θ the parameters and μ the embedding that an endless bag would have,

        Var y  =  E Var[y | μ, θ]  +  Var E[y | θ]  +  E Var_μ E[y | μ, θ]
        total  =  label_noise      +  weights       +  bag_sampling

    For a model with a first stage, `weights` also has the part of that stage's error which more
    examples would remove. Bags are decomposed under the training prior. A table's rows have no
    `bag_sampling`, and are decomposed under the model's own target.
    Vector labels get columns (part, label).

    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_gamma_bags(100, sizes=5, random_state=0)
    >>> decompose(bp.BLR(n_landmarks=5, random_state=0).fit(X, y), X).columns.tolist()
    ['label_noise', 'weights', 'bag_sampling', 'total']
    """
    fit, (X, index) = fitted(model), model.inputs(X)
    table = fit.variance_parts(X, index, model.target, model.device)
    parts = {name: table[name] for name in table.columns.unique(level=0)}
    total: Any = sum(parts.values())
    # Each label's variance is in its own units, so shares are taken label by label.
    shares = {name: float(np.mean(part.mean() / total.mean())) for name, part in parts.items()}
    remedies, notes = _remedies(model)
    verdict, table = _advice(shares, remedies), pd.concat(parts | {"total": total}, axis=1)
    return Findings.of(table, [*notes, verdict], shares=shares, verdict=verdict)


def _remedies(model: Any) -> tuple[dict[str, str], list[str]]:
    """What would shrink each part that the model can see, and notes on what it cannot."""
    fit = fitted(model)
    bags = fit.takes_bags
    remedies, notes = {}, []
    if fit.n_draws > 1:
        remedies["weights"] = "more bags" if bags else "more rows"
    else:
        notes.append("A point estimate cannot say what more data would do: use refit('laplace').")
    if bags and fit.models_bag_sampling:
        remedies["bag_sampling"] = "bigger bags"
    elif isinstance(model, EmbeddingModel):
        notes.append(
            "This model takes embeddings as exact, so it counts bag sampling as label noise and "
            "cannot say what bigger bags would do: use BDR or BagRegressor."
        )
    elif bags:
        notes.append("Chance in the outcomes of a bag's few samples counts as label noise.")
    if fit.has_first_stage:
        notes.append(
            "The weights include a rough estimate of the first stage's own error. With a few "
            "dozen examples it is too low, and more of them help more than is said."
        )
    return remedies, notes


def _advice(shares: dict[str, float], remedies: dict[str, str]) -> str:
    parts = (f"{share:.0%} {name.replace('_', ' ')}" for name, share in shares.items() if share)
    effects = [
        f"{remedies[name]} would change little"
        if shares[name] < _WORTHWHILE
        else f"{remedies[name]} could cut the predictive sd by about "
        f"{1 - np.sqrt(max(1 - shares[name], 0)):.0%}"
        for name in sorted(remedies, key=shares.__getitem__, reverse=True)
    ]
    advice = f" By this model, {', and '.join(effects)}." if effects else ""
    return f"The variance is {', '.join(parts)}.{advice}"


def sample_function(
    model: Any, X: Any, *, features: Names | None = None, points: int = 21, level: float = 0.9
) -> pd.DataFrame:
    """The partial dependence of the learned f on each feature, with a pointwise credible band.

        effect_j(v) = mean over samples x of  f(x with feature j set to v),  less its mean over v

    For a bag model, f is the function whose mean over a bag's samples gives its label. For a
    table model it is the prediction itself. Effects are in the label's units. A numeric feature is
    set to `points` quantiles of `X`, from 1% to 99%, or to each of its values if it has no more
    than that. A category is set to its commonest levels.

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
    tables = []
    names = (
        schema.columns
        if features is None
        else find_columns(as_list(features), schema.columns, "feature")
    )
    for name in names:
        (column,) = find_columns([name], frame.columns, "feature")
        numeric = schema.kinds[schema.columns.index(name)] == NUMERIC
        known = (typed[name] if numeric else frame[column]).dropna()
        if known.empty:
            continue
        values, shares = _quantiles(known, points) if numeric else _levels(known, points)
        grid = background.iloc[np.tile(np.arange(len(background)), len(values))].copy()
        grid[column] = np.repeat(values, len(background))
        f = fit.sample_function(grid.reset_index(drop=True), model.target, model.device)
        curves = f.reshape(len(f), len(values), len(background), -1).mean(axis=2)
        effects = curves - (shares @ curves)[:, None]
        tables.append(_bands(name, values if numeric else values.astype(str), effects, level))
    if not tables:
        raise ValueError("X holds no value of these features, so there is nothing to vary")
    table = pd.concat(tables, ignore_index=True)
    if np.ndim(fit.labels.scale) == 0:
        return table.drop(columns="label")
    return table.assign(label=table["label"].map(dict(enumerate(label_names(fit)))))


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


def _quantiles(column: pd.Series, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Values of a number, and weights that average a curve through them over the column."""
    x = column.to_numpy(float)
    if len(values := np.unique(x)) > points:
        values = np.unique(np.quantile(x, np.linspace(0.01, 0.99, points), method="nearest"))
    return values, np.array([np.interp(x, values, unit).mean() for unit in np.eye(len(values))])


def _levels(column: pd.Series, points: int) -> tuple[np.ndarray, np.ndarray]:
    """The commonest levels of a category, and their shares."""
    counts = column.value_counts()
    counts = counts[counts > 0].iloc[:points]
    return counts.index.to_numpy(), counts.to_numpy(float) / counts.sum()


def _bands(name: Any, values: np.ndarray, effects: np.ndarray, level: float) -> pd.DataFrame:
    """From effects [draws, values, D]."""
    lower, upper = np.quantile(effects, [(1 - level) / 2, (1 + level) / 2], axis=0)
    bands = {"mean": effects.mean(axis=0), "lower": lower, "upper": upper}
    keys = {"label": np.arange(effects.shape[2]).repeat(len(values)), "feature": name}
    keys["value"] = np.tile(values, effects.shape[2])
    return pd.DataFrame(keys | {column: band.T.ravel() for column, band in bands.items()})
