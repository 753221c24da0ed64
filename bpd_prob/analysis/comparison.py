"""Several models, or one model under several engines, side by side."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.analysis import verdicts
from bpd_prob.analysis.contenders import Contender, engine_name, families, fit_family, named_models
from bpd_prob.analysis.distance import posterior_distance, prediction_distance
from bpd_prob.analysis.findings import Findings
from bpd_prob.analysis.holdout import SCORING, named_folds
from bpd_prob.analysis.leave_one_out import FEWEST_DRAWS, loo
from bpd_prob.estimators.base import as_seed

_METRICS = ("nll", "crps", "rmse", "balanced_mae", "coverage")
_LOO_DRAWS, _LOO_ROWS = 600, 1000


def compare(
    models: Any,
    X: Any,
    y: Any,
    *,
    engines: Any = None,
    cv: Any = 5,
    groups: Any = None,
    level: float = 0.9,
    random_state: Any = 0,
) -> Findings:
    """Cross-validate models on the same folds. One row each, ranked by held-out NLL.

    `models` is a dict or a list of estimators, or one of them. With `engines`, each is run under
    each engine. Models that differ only in `inference` share their landmarks and first stage, and
    are measured against the one that uses NUTS. `cv`, `groups` and `random_state` are those of
    `analysis.cross_predict`. The result prints its split and verdict, which are also in `attrs`.

    Columns
    -------
    nll, crps, rmse, balanced_mae, coverage : held out. Each `_se` is the standard error of the
        paired difference from the first row.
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
    examples = next(iter(named.values())).examples(X, y, groups)
    folds, split = named_folds(examples, cv, seed)
    contenders: dict[Any, Contender] = {}
    distances: dict[Any, dict[str, float]] = {}
    for family in families(named):
        fitted = fit_family(family, examples, folds, split)
        contenders |= fitted
        distances |= _distances_from_nuts(fitted)
    scores = {name: each.held_out.value("nll", level) for name, each in contenders.items()}
    ranked = {name: contenders[name] for name in sorted(named, key=scores.__getitem__)}
    best = next(iter(ranked.values()))
    loos = _leave_one_out(ranked)
    rows = [
        _held_out(each, best, level) | loos[name] | _fit(each) | distances.get(name, {})
        for name, each in ranked.items()
    ]
    table = pd.DataFrame(rows, pd.Index(ranked, name="model", tupleize_cols=False))
    table["verdict"] = verdicts.by_row(table, ranked)
    verdict = verdicts.overall(table, ranked)
    notes = [
        f"Split: {split}.",
        SCORING.format(level=level, prior="the training prior")
        + " Each _se is that of the paired difference from the best row.",
        *verdicts.loo_caveats(table, len(examples.y), _LOO_ROWS),
        verdict,
    ]
    return Findings.of(table, notes, split=split, verdict=verdict)


def _held_out(ours: Contender, best: Contender, level: float) -> dict[str, Any]:
    row = {}
    for name in _METRICS:
        row[name] = ours.held_out.value(name, level)
        paired = (
            None if ours is best else ours.held_out.estimate(name, level, baseline=best.held_out)
        )
        row[f"{name}_se"] = paired.std_error if paired else 0.0
    return row


def _fit(contender: Contender) -> dict[str, Any]:
    diagnostics = contender.model.posterior_.diagnostics
    measured = {name: getattr(diagnostics, name) for name in ("r_hat", "ess", "divergences")}
    return {"fit_seconds": contender.seconds} | {
        name: np.nan if value is None else value for name, value in measured.items()
    }


def _leave_one_out(contenders: dict[Any, Contender]) -> dict[Any, dict[str, Any]]:
    found = {
        name: loo(each.model, draws=_LOO_DRAWS, max_rows=_LOO_ROWS)
        for name, each in contenders.items()
        if each.model.fitted_.n_draws >= FEWEST_DRAWS
    }
    blank = dict.fromkeys(("loo_nll", "loo_nll_se", "pareto_k_high"), np.nan) | {"loo_given": ""}
    rows = dict.fromkeys(contenders, blank)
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


def _distances_from_nuts(family: dict[Any, Contender]) -> dict[Any, dict[str, float]]:
    samplers = [each for each in family.values() if engine_name(each.model.inference) == "nuts"]
    if not samplers:
        return {}
    nuts, rows = max(samplers, key=lambda each: each.model.fitted_.n_draws), {}
    for name, each in family.items():
        if each is not nuts:
            found = posterior_distance(each.model, nuts.model)
            ratios = found["sd_ratio"].min(), found["sd_ratio"].max()
            rows[name] = {
                "mean_shift": found["mean_shift"].abs().max(),
                "sd_ratio": ratios[0] if ratios[0] * ratios[1] <= 1 else ratios[1],
                **prediction_distance(each.held_out.dist("train"), nuts.held_out.dist("train")),
            }
    return rows
