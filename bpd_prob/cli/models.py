"""From flags to estimators."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import bpd_prob as bp
from bpd_prob.cli.flags import EngineFlags, ModelFlags, flag, given, items

# The first of each is the default.
BAG_MODELS = {
    "bag-regressor": "BagRegressor",
    "bdr": "BDR",
    "shrinkage": "Shrinkage",
    "blr": "BLR",
    "rbf-network": "RBFNetwork",
    "aggregate": "AggregateRegressor",
}
TABLE_MODELS = {"debiased": "DebiasedRegressor", "bayesian-pd": "BayesianPD"}
MODEL_HELP = f"With --bag: {', '.join(BAG_MODELS)}. Without: {', '.join(TABLE_MODELS)}."
ENGINE_HELP = "map, laplace, svi or nuts."


def model_names(for_bags: bool) -> list[str]:
    """The models that suit any labels. Only the user knows whether a label is an aggregate."""
    return [name for name in (BAG_MODELS if for_bags else TABLE_MODELS) if name != "aggregate"]


def build_models(
    names: Sequence[str],
    engines: Sequence[str],
    for_bags: bool,
    settings: ModelFlags,
    engine: EngineFlags,
) -> dict[str, Any]:
    """Each model under each engine, by title. A flag goes to all that have it, and one has to."""
    arguments = {name: _parse(name, value) for name, value in given(settings).items()}
    arguments["random_state"] = arguments.pop("seed")
    defaults = {kind: kind() for kind in (_find(name, for_bags) for name in names)}
    known = {name for model in defaults.values() for name in model.get_params(deep=False)}
    _require_known(arguments, known, " or ".join(kind.__name__ for kind in defaults))

    models, tuned = {}, set()
    for kind, default in defaults.items():
        own = {name: arguments[name] for name in arguments.keys() & default.get_params(deep=False)}
        for inference in engines or [default.inference]:
            title = f"{kind.__name__} ({inference})" if len(engines) > 1 else kind.__name__
            configured, used = _configure(inference, given(engine))
            models[title] = kind(**own, inference=configured)
            tuned |= used
    in_use = dict.fromkeys(engines or (model.inference for model in defaults.values()))
    _require_known(given(engine), tuned, f"--inference {' or '.join(in_use)}")
    return models


def _find(name: str, for_bags: bool) -> type:
    """The class that a short name or a class name means, whatever its case and punctuation."""
    for short, kind in (BAG_MODELS | TABLE_MODELS).items():
        if _letters(name) not in (_letters(short), _letters(kind)):
            continue
        if short in BAG_MODELS and not for_bags:
            raise ValueError(f"{kind} is a model of bags: name the column of their key with --bag")
        if short in TABLE_MODELS and for_bags:
            raise ValueError(f"{kind} is a model of rows, not bags: leave out --bag")
        return getattr(bp, kind)
    raise ValueError(f"there is no model {name!r}. {MODEL_HELP}")


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


def _configure(inference: str, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """The engine with those of the options that it has, and their names."""
    from bpd_inference import resolve_engine
    from bpd_prob.estimators.fitted_embedding import CLOSED_FORM

    if inference.replace("-", "_") == CLOSED_FORM:
        return CLOSED_FORM, set()
    engine: Any = resolve_engine(inference)
    own = {field.name: options[field.name] for field in fields(engine) if field.name in options}
    return replace(engine, **own) if own else engine.name, set(own)


def _require_known(asked: Collection[str], known: Collection[str], owner: str) -> None:
    if unknown := [flag(name) for name in asked if name not in known]:
        raise ValueError(f"{owner} has no {', '.join(unknown)}: leave that out, or choose another")


def _numbers(text: str) -> float | list[float]:
    numbers = [float(part) for part in text.split(",")]
    return numbers[0] if len(numbers) == 1 else numbers


def _count(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "n_landmarks": (_count, "a whole number or 'none'"),
    "length_scale": (_numbers, "numbers with commas between them"),
    "noise": (_numbers, "numbers with commas between them"),
    "embedding": (items, "names"),
    "learn": (items, "names"),
}


def _parse(name: str, value: Any) -> Any:
    if name not in _PARSERS:
        return value
    parser, expected = _PARSERS[name]
    try:
        return parser(value)
    except ValueError:
        raise ValueError(f"{flag(name)} takes {expected}, not {value!r}") from None


def is_balanced_by_default(target: object, reading: Mapping[str, object]) -> bool:
    """Whether a model's target is "balanced" although `bpd fit` was given no --target."""
    return isinstance(target, str) and target == "balanced" and not reading.get("target_stated")
