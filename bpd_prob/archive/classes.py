"""Instances of this distribution's own records and estimators, restored by setting attributes."""

from dataclasses import is_dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from sklearn.base import BaseEstimator

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.values import Codec

_PACKAGES = ("bpd_prob", "bpd_models", "bpd_inference")


def _is_our_module(name: str) -> bool:
    # Importing a __main__ would run it.
    return name.partition(".")[0] in _PACKAGES and "__" not in name


def _is_ours(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and _is_our_module(kind.__module__)
        and (is_dataclass(kind) or hasattr(kind, "_fields") or issubclass(kind, BaseEstimator))
    )


def _parts(instance: Any) -> tuple[str, str, dict[str, Any]]:
    kind = type(instance)
    state = instance._asdict() if hasattr(kind, "_fields") else vars(instance)
    kept = {k: v for k, v in state.items() if not isinstance(getattr(kind, k, 0), cached_property)}
    return kind.__module__, kind.__name__, kept


def _build(module: str, name: str, state: dict[str, Any]) -> Any:
    kind: Any = vars(import_module(module)).get(name) if _is_our_module(module) else None
    if not _is_ours(kind):
        raise ModelFileError(f"it names {module}.{name}, which is not a model class of bpd-prob")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [state[field] for field in kind._fields])
    instance = object.__new__(kind)
    vars(instance).update(state)
    return instance


INSTANCE = Codec(lambda value: _is_ours(type(value)), _parts, _build)
