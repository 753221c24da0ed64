"""The models of a comparison: naming them, and fitting them without doing any work twice."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from bpd_inference import resolve_engine
from bpd_prob.analysis.holdout import HeldOut, fit_copy, seeded
from bpd_prob.data.folds import Fold
from bpd_prob.estimators.base import BayesianRegressor, Examples
from bpd_prob.estimators.embedding_model import CLOSED_FORM

Models = dict[Any, BayesianRegressor]

_QUICKEST_FIRST = (CLOSED_FORM, "map", "laplace", "svi")


@dataclass(frozen=True, eq=False)
class Contender:
    """A model fitted to all the data and in each fold, and the seconds that a fold's fit takes."""

    model: BayesianRegressor
    held_out: HeldOut
    seconds: float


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


def families(models: Models) -> list[Models]:
    """The models, grouped so that those in a group differ only in `inference`."""
    groups: list[Models] = []
    for name, model in sorted(models.items(), key=lambda item: _slowness(item[1])):
        twins = (group for group in groups if _twins(model, next(iter(group.values()))))
        if (group := next(twins, None)) is None:
            groups.append(group := {})
        group[name] = model
    return groups


def fit_family(
    family: Models, examples: Examples, folds: list[Fold], split: str
) -> dict[Any, Contender]:
    """Fit the first model in each fold and to everything, and only rerun inference for the rest.

    Each is charged for the work that they share, as if it had been fitted alone.
    """
    (first, leader), *rest = family.items()
    subsets = [*(train for train, _ in folds), None]
    runs = {first: [_timed(fit_copy, leader, examples, at) for at in subsets]}
    for name, model in rest:
        runs[name] = [_timed(fitted.refit, model.inference) for fitted, _ in runs[first]]
    seconds = {name: float(np.median([s for _, s in each[:-1]])) for name, each in runs.items()}
    if rest:
        shared = max(seconds[first] - _timed(runs[first][0][0].refit, leader.inference)[1], 0.0)
        seconds |= {name: seconds[name] + shared for name, _ in rest}
    tests, contenders = [test for _, test in folds], {}
    for name, each in runs.items():
        *models, whole = (fitted for fitted, _ in each)
        contenders[name] = Contender(whole, HeldOut(examples, models, tests, split), seconds[name])
    return contenders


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


def _twins(a: BayesianRegressor, b: BayesianRegressor) -> bool:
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
