"""Several models, or one model under several engines, side by side."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.analysis.cross_validation import Splits
from bpd_prob.analysis.leave_one_out import FEWEST_DRAWS, loo
from bpd_prob.analysis.sensitivity import posterior_distance, prediction_distance
from bpd_prob.analysis.shared_fits import (
    CrossValidatedModel,
    engine_groups,
    fit_group,
    named_models,
)
from bpd_prob.estimators.base import as_seed
from bpd_prob.summary import Findings

Compared = dict[Any, CrossValidatedModel]

_METRICS = ("nll", "crps", "rmse", "balanced_mae", "coverage")
_LOO_DRAWS, _LOO_ROWS = 600, 1000
# Two NLLs are on one scale if, for all but this share of the labels, both are of a probability or
# both of a density.
_UNLIKE_SHARE = 0.01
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
_UNLIKE_SCALES = (
    "Some of these models give a label a probability where others give it a density, so their "
    "NLLs cannot be compared."
)


def compare(
    models: Any,
    X: Any,
    y: Any,
    *,
    engines: Any = None,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    label_std: Any = None,
    level: float = 0.9,
    random_state: Any = 0,
) -> Findings:
    """Cross-validate models on the same folds. One row each, ranked by held-out NLL.

    `models` is a dict or a list of estimators, or one of them. With `engines`, each is run under
    each engine. Models that differ only in `inference` share their landmarks and first stage, and
    are measured against the one that uses NUTS. The other arguments are those of
    `analysis.cross_predict`. The result prints its split and verdict, which are also in `attrs`.
    If some models give labels a probability and others a density, the ranking is by CRPS.

    Columns
    -------
    nll, crps, rmse, balanced_mae, coverage : held out. Each `_se` is the standard error of the
        paired difference from the first row. Censored labels have only nll and coverage.
    loo_nll, loo_nll_se, pareto_k_high, loo_given : PSIS-LOO of the fit to all the data, its paired
        standard error against the least, the count of unreliable rows, and what it is given.
    fit_seconds : of one fold's fit.
    r_hat, ess, divergences : of the fit to all the data, for NUTS.
    mean_shift, sd_ratio : of the parameters that are farthest from NUTS's, in its posterior sds.
    prediction_shift, prediction_sd_ratio : of the held-out predictions, in NUTS's predictive sds.

    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_gamma_bags(60, sizes=200, random_state=0)
    >>> models = {"one landmark": bp.BLR(n_landmarks=1), "ten": bp.BLR(n_landmarks=10)}
    >>> sorted(bp.compare(models, X, y, cv=3).index)
    ['one landmark', 'ten']
    """
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    seed = as_seed(random_state)
    named = named_models(models, engines, seed)
    examples = next(iter(named.values())).examples(X, y, groups, sample_weight, label_std)
    splits = Splits.of(examples, cv, seed)
    compared: Compared = {}
    distances: dict[Any, dict[str, float]] = {}
    for group in engine_groups(named):
        fitted = fit_group(group, examples, splits)
        compared |= fitted
        distances |= _distances_from_nuts(fitted)
    has_mass = np.array([each.held_out.has_mass for each in compared.values()])
    are_unlike = np.mean(has_mass.any(axis=0) != has_mass.all(axis=0)) > _UNLIKE_SHARE
    score = "crps" if are_unlike and examples.censored is None else "nll"
    order = sorted(named, key=lambda name: compared[name].held_out.value(score))
    ranked, best = {name: compared[name] for name in order}, compared[order[0]]
    loos = _leave_one_out(ranked)
    rows = [
        _scores(each, best, level) | loos[name] | _fit_columns(each) | distances.get(name, {})
        for name, each in ranked.items()
    ]
    table = pd.DataFrame(rows, pd.Index(ranked, name="model", tupleize_cols=False))
    table["verdict"], verdict = _verdicts(table, ranked, score)
    notes = [
        *best.held_out.notes(level, "train"),
        "Each _se is that of the paired difference from the best row.",
        *_loo_notes(table, len(examples.y), bool(has_mass.any())),
        *[_UNLIKE_SCALES + " The ranking is by CRPS." * (score == "crps")] * bool(are_unlike),
        verdict,
    ]
    return Findings.of(table, notes, split=splits.name, verdict=verdict, ranked_by=score)


def _scores(ours: CrossValidatedModel, best: CrossValidatedModel, level: float) -> dict[str, Any]:
    row: dict[str, Any] = {}
    held = ours.held_out
    for name in (name for name in _METRICS if name in held.metric_names):
        paired = None if ours is best else held.estimate(name, level, baseline=best.held_out)
        row |= {name: held.value(name, level), f"{name}_se": paired.std_error if paired else 0.0}
    return row


def _fit_columns(model: CrossValidatedModel) -> dict[str, Any]:
    row = {"fit_seconds": model.seconds} | dict.fromkeys(("r_hat", "ess", "divergences"), np.nan)
    if model.whole is not None:
        found = model.whole.posterior_.diagnostics
        measured = {"r_hat": found.r_hat, "ess": found.ess, "divergences": found.divergences}
        row |= {name: value for name, value in measured.items() if value is not None}
    return row


def _leave_one_out(compared: Compared) -> dict[Any, dict[str, Any]]:
    found = {
        name: loo(each.whole, draws=_LOO_DRAWS, max_rows=_LOO_ROWS)
        for name, each in compared.items()
        if each.whole is not None and each.whole.fitted_.n_draws >= FEWEST_DRAWS
    }
    blank = dict.fromkeys(("loo_nll", "loo_nll_se", "pareto_k_high"), np.nan) | {"loo_given": ""}
    rows = dict.fromkeys(compared, blank)
    for name, ours in found.items():
        best = max(found.values(), key=lambda each: each["log_density"].mean())
        paired = ours.index.equals(best.index)
        gaps = ours["log_density"] - best["log_density"] if paired else None
        rows[name] = {
            "loo_nll": -ours["log_density"].mean(),
            "loo_nll_se": np.nan if gaps is None else gaps.sem(),
            "pareto_k_high": int(np.sum(ours["pareto_k"] > ours.attrs["good_k"])),
            "loo_given": ours.attrs["given"],
        }
    return rows


def _distances_from_nuts(group: Compared) -> dict[Any, dict[str, float]]:
    samplers = [each for each in group.values() if each.engine == "nuts"]
    if not samplers:
        return {}
    nuts, rows = max(samplers, key=lambda each: each.whole.fitted_.n_draws), {}
    for name, each in group.items():
        if each is not nuts:
            found = posterior_distance(each.whole, nuts.whole)
            ratios = found["sd_ratio"].min(), found["sd_ratio"].max()
            rows[name] = {
                "mean_shift": found["mean_shift"].abs().max(),
                "sd_ratio": ratios[0] if ratios[0] * ratios[1] <= 1 else ratios[1],
                **prediction_distance(each.held_out.dist("train"), nuts.held_out.dist("train")),
            }
    return rows


def _loo_notes(table: pd.DataFrame, count: int, has_atoms: bool) -> list[str]:
    if table["loo_nll"].isna().all():
        return []
    some = f", on {_LOO_ROWS:,} of the {count:,} examples," if count > _LOO_ROWS else ""
    notes = [
        f"loo_nll is PSIS-LOO{some} conditional on what was learned from all labels (loo_given), "
        "which flatters it. The ranking is by refitted cross-validation."
    ]
    if has_atoms:
        notes.append(
            "These labels have atoms, where a Gaussian likelihood is still a density: compare "
            "loo_nll only among models of one kind."
        )
    if len(high := table.index[table["pareto_k_high"] > 0]):
        notes.append(
            f"High Pareto k makes LOO unreliable on some rows for {', '.join(map(str, high))}."
        )
    return notes


def _verdicts(table: pd.DataFrame, ranked: Compared, score: str) -> tuple[list[str], str]:
    """A few words for each row, and the conclusion on the best model and the cheaper engines."""
    close = table[score] - table[score].iloc[0] <= 2 * table[f"{score}_se"]
    standings = ["best", *np.where(close, "as good", "worse")[1:].tolist()]
    (best, *others), words, sentences = map(str, table.index), [], []
    if others:
        ties = ", ".join(map(str, table.index[1:][close.iloc[1:]]))
        rest = f"{ties} cannot be told from it" if ties else "the rest are clearly worse"
        sentences.append(f"The least held-out {score.upper()} is that of {best}; {rest}.")
    rows = zip(ranked.items(), standings, table.to_dict("records"), strict=True)
    for (name, model), standing, row in rows:
        likeness, failure = _likeness_to_nuts(row), "" if model.converged else "not converged"
        words.append("; ".join(filter(None, [standing, likeness, failure])))
        if likeness:
            title = _TITLES.get(name, name) if name == model.engine else name
            sentences.append(f"{title} {_CLAIMS[likeness]}.")
    if failed := [str(name) for name, model in ranked.items() if not model.converged]:
        sentences.append(
            f"But some fits of {', '.join(failed)} did not converge, so treat all that rests on "
            "them with caution."
        )
    return words, " ".join(sentences) or f"Only {best} was given, so there is nothing to rank."


def _likeness_to_nuts(row: dict[Any, Any]) -> str:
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
