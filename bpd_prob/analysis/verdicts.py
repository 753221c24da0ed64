"""A comparison's numbers in plain words."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.analysis.contenders import Contender, engine_name

# Predictions that agree this well lose about 0.02 nats, and 2 or 3 points of 90% coverage.
_PREDICTION_SHIFT, _PREDICTION_RATIO = 0.2, 1.08
# For the worst of all the parameters, which leaves room for NUTS's own Monte Carlo error.
_MEAN_SHIFT, _SD_RATIO = 0.5, 1.5
_TITLES = {"map": "MAP", "laplace": "Laplace", "svi": "SVI", "closed_form": "The closed form"}
_ENOUGH, _FOR_PREDICTIONS, _NOT_ENOUGH = "enough", "enough for predictions", "not enough"
_CLAIMS = {
    _ENOUGH: "is enough here",
    _FOR_PREDICTIONS: "is enough for predictions here, but its parameters differ from NUTS's",
    _NOT_ENOUGH: "is not enough here: its predictions differ from NUTS's",
}


def by_row(table: pd.DataFrame, contenders: dict[Any, Contender]) -> list[str]:
    """A few words for each row: its standing, its likeness to NUTS, and any failure to converge."""
    rows = zip(_standings(table), table.to_dict("records"), contenders.values(), strict=True)
    return [
        "; ".join(filter(None, [standing, _likeness(row), _failure(contender)]))
        for standing, row, contender in rows
    ]


def overall(table: pd.DataFrame, contenders: dict[Any, Contender]) -> str:
    """The conclusion: which model predicts best, and which engines can stand in for NUTS."""
    best, *others = map(str, table.index)
    standings = zip(others, _standings(table)[1:], strict=True)
    ties = [name for name, standing in standings if standing != "worse"]
    sentences = []
    if others:
        rest = f"{', '.join(ties)} cannot be told from it" if ties else "the rest are clearly worse"
        sentences.append(f"The least held-out NLL is that of {best}; {rest}.")
    for (name, contender), row in zip(contenders.items(), table.to_dict("records"), strict=True):
        if likeness := _likeness(row):
            plain = name == engine_name(contender.model.inference)
            sentences.append(f"{_TITLES.get(name, name) if plain else name} {_CLAIMS[likeness]}.")
    if failed := [str(name) for name, contender in contenders.items() if _failure(contender)]:
        sentences.append(
            f"But some fits of {', '.join(failed)} did not converge, so treat all that rests on "
            "them with caution."
        )
    return " ".join(sentences) or f"Only {best} was given, so there is nothing to rank."


def loo_caveats(table: pd.DataFrame, count: int, most_rows: int) -> list[str]:
    if table["loo_nll"].isna().all():
        return []
    some = f", on {most_rows:,} of the {count:,} examples," if count > most_rows else ""
    notes = [
        f"loo_nll is PSIS-LOO{some} conditional on what was learned from all labels (loo_given), "
        "which flatters it. The ranking is by refitted cross-validation."
    ]
    if len(high := table.index[table["pareto_k_high"] > 0]):
        notes.append(
            f"High Pareto k makes LOO unreliable on some rows for {', '.join(map(str, high))}."
        )
    return notes


def _standings(table: pd.DataFrame) -> list[str]:
    close = table["nll"] - table["nll"].iloc[0] <= 2 * table["nll_se"]
    return ["best", *np.where(close, "as good", "worse")[1:].tolist()]


def _likeness(row: dict[str, Any]) -> str:
    if np.isnan(row.get("prediction_shift", np.nan)):
        return ""
    if row["prediction_shift"] > _PREDICTION_SHIFT or _off(
        row["prediction_sd_ratio"], _PREDICTION_RATIO
    ):
        return _NOT_ENOUGH
    return (
        _FOR_PREDICTIONS
        if row["mean_shift"] > _MEAN_SHIFT or _off(row["sd_ratio"], _SD_RATIO)
        else _ENOUGH
    )


def _off(ratio: float, most: float) -> bool:
    return not 1 / most <= ratio <= most


def _failure(contender: Contender) -> str:
    fits = contender.model, *contender.held_out.models
    return "" if all(fit.posterior_.diagnostics.converged for fit in fits) else "not converged"
