"""The models of a comparison: naming them, and fitting them without doing any work twice."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from bpd_inference import resolve_engine
from bpd_prob.analysis.cross_validation import Splits, fit_copy, seeded
from bpd_prob.analysis.holdout import HeldOut
from bpd_prob.estimators.base import BayesianRegressor
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.fitted_embedding import CLOSED_FORM

Models = dict[Any, BayesianRegressor]

_QUICKEST_FIRST = (CLOSED_FORM, "map", "laplace", "svi")


@dataclass(frozen=True, eq=False)
class CrossValidatedModel:
    """A model's held-out predictions, the `seconds` of one fold's fit, and its fit to all the data.

    `whole` is None where nothing reads it.
    """

    held_out: HeldOut
    seconds: float
    whole: Any

    @property
    def engine(self) -> str:
        return engine_name(self.held_out.models[0].inference)

    @property
    def converged(self) -> bool:
        fits = (fit for fit in (self.whole, *self.held_out.models) if fit is not None)
        return all(fit.posterior_.diagnostics.converged for fit in fits)


def named_models(models: Any, engines: Any, seed: int) -> Models:
    """Unfitted, seeded copies by name: each model, or each under each engine."""
    if isinstance(models, BaseEstimator):
        models = [models]
    if not isinstance(models, Mapping):
        models = list(models)
        models = dict(zip(_distinct(type(model).__name__ for model in models), models, strict=True))
    named = {name: seeded(model, seed) for name, model in models.items()}
    if engines is not None:
        if not isinstance(engines, Mapping):
            engines = list(engines) if isinstance(engines, list | tuple) else [engines]
            engines = dict(zip(_distinct(map(engine_name, engines)), engines, strict=True))
        named = {
            label if len(named) == 1 else f"{name} ({label})": clone(model).set_params(
                inference=engine
            )
            for name, model in named.items()
            for label, engine in engines.items()
        }
    if not named:
        raise ValueError("there is nothing to compare: pass at least one model and one engine")
    return named


def engine_name(inference: Any) -> str:
    return CLOSED_FORM if inference == CLOSED_FORM else resolve_engine(inference).name


def engine_groups(models: Models) -> list[Models]:
    """The models, grouped so that those in a group differ only in `inference`."""
    groups: list[Models] = []
    for name, model in sorted(models.items(), key=lambda item: _slowness(item[1])):
        alike = (g for g in groups if _differ_only_in_engine(model, next(iter(g.values()))))
        if (group := next(alike, None)) is None:
            groups.append(group := {})
        group[name] = model
    return groups


def fit_group(group: Models, examples: Examples, splits: Splits) -> dict[Any, CrossValidatedModel]:
    """Fit the first model of an engine group, and for the others repeat only the inference.

    Each is charged for the work that they share, as if it had been fitted alone.
    """
    (first, leader), *rest = group.items()
    runs = {first: [_timed(fit_copy, leader, examples.subset(train)) for train, _ in splits.folds]}
    for name, model in rest:
        runs[name] = [_timed(fitted.refit, model.inference) for fitted, _ in runs[first]]
    seconds = {name: float(np.median([s for _, s in each])) for name, each in runs.items()}
    if rest:
        shared = max(seconds[first] - _timed(runs[first][0][0].refit, leader.inference)[1], 0.0)
        seconds |= {name: seconds[name] + shared for name, _ in rest}
    held = {name: splits.held_out(examples, [m for m, _ in each]) for name, each in runs.items()}
    # A fit to all the data serves LOO and the distances from NUTS, which need posterior draws.
    whole: dict[Any, Any] = dict.fromkeys(group)
    if any(each.models[0].fitted_.n_draws > 1 for each in held.values()):
        whole[first] = fit_copy(leader, examples)
        whole |= {name: whole[first].refit(model.inference) for name, model in rest}
    return {name: CrossValidatedModel(held[name], seconds[name], whole[name]) for name in group}


def _timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    start = perf_counter()
    return function(*arguments), perf_counter() - start


def _distinct(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return distinct


def _slowness(model: BayesianRegressor) -> int:
    name = engine_name(model.inference)
    return _QUICKEST_FIRST.index(name) if name in _QUICKEST_FIRST else len(_QUICKEST_FIRST)


def _differ_only_in_engine(a: BayesianRegressor, b: BayesianRegressor) -> bool:
    return type(a) is type(b) and _same(*(vars(model) | {"inference": None} for model in (a, b)))


def _same(a: Any, b: Any) -> bool:
    """Equality of constructor arguments. In doubt it is False, which only costs a fit."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | np.generic | str | int | float):
        return np.array_equal(a, b)
    if isinstance(a, BaseEstimator) or is_dataclass(a):
        return _same(vars(a), vars(b))
    return False
