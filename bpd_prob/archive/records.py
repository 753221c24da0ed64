"""The package's own objects as records: a tag from the registry, and a value for every field.

Each is a dataclass, a named tuple or an estimator.
"""

from collections.abc import Collection, Iterable
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from inspect import signature
from pkgutil import resolve_name
from typing import Any

from bpd_prob.archive import registry
from bpd_prob.archive.errors import ModelFileError

_PACKAGES = ("bpd_prob", "bpd_models", "bpd_inference")
# An estimator's fields are its arguments and these two.
ATTRIBUTES, _REQUESTS = "attributes", "metadata_requests"
_FITTED = frozenset(
    {"fitted_", "design_", "input_profile_", "n_features_in_", "feature_names_in_", "reading_"}
)
_ROUTED_METHODS = ("fit", "predict", "score")


def is_ours(value: Any) -> bool:
    """Whether its class belongs to this distribution, and so has to be in the registry."""
    return type(value).__module__.partition(".")[0] in _PACKAGES


def as_our_estimator(model: Any) -> Any:
    """The estimator itself, or one of ours with all that a user's subclass of it holds."""
    ours = [kind for kind in type(model).__mro__ if kind.__module__.partition(".")[0] in _PACKAGES]
    if not (ours and _is_estimator(ours[0]) and hasattr(model, "predict_dist")):
        raise ModelFileError(
            f"only bpd-prob's own estimators can be saved, and {type(model).__name__} is not one"
        )
    if is_ours(model):
        return model
    known = {*_field_names(ours[0]), *_FITTED, "_metadata_request"}
    if added := sorted(vars(model).keys() - known):
        raise ModelFileError(
            f"a subclass is saved as the {ours[0].__name__} that it extends, which would lose "
            f"{', '.join(added)}: keep them outside the {type(model).__name__}"
        )
    plain: Any = object.__new__(ours[0])
    vars(plain).update(vars(model))
    return plain


def tag_of(kind: type) -> str:
    """The tag of a class. Only the registry's classes of the same name are imported."""
    for tag, name in registry.CLASSES.items():
        if name.endswith(f":{kind.__name__}") and resolve_name(name) is kind:
            return tag
    raise ModelFileError(
        f"the model holds a {kind.__module__}.{kind.__name__}, which has no tag in "
        "bpd_prob.archive.registry"
    )


def class_of(tag: str) -> Any:
    """The class that a tag stands for today, whatever the tag's version."""
    return resolve_name(registry.CLASSES[_versions(tag)[-1]])


def take_apart(value: Any) -> tuple[str, dict[str, Any]]:
    """The tag and the fields, from which `build` makes an equal object."""
    kind: Any = type(value)
    tag = tag_of(kind)
    if isinstance(value, tuple):
        return tag, dict(zip(_field_names(kind), value, strict=True))
    if _is_estimator(kind):
        return tag, _estimator_fields(value)
    state = [k for k in vars(value) if not isinstance(getattr(kind, k, None), cached_property)]
    require_fields(tag, {*state, *_field_names(kind)}, _field_names(kind))
    return tag, {name: getattr(value, name) for name in _field_names(kind)}


def upgrade(tag: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The record in its tag's newest version."""
    *older, newest = _versions(tag)
    for version in older:
        values = registry.UPGRADES[version](dict(values))
    return newest, values


def build(tag: str, values: dict[str, Any]) -> Any:
    """The object for a record, upgraded to its tag's newest version.

    Fields are set directly, because a constructor that normalises them could change them.
    """
    newest, values = upgrade(tag, values)
    kind = class_of(newest)
    names = _field_names(kind)
    require_fields(tag, values, names)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [values[name] for name in names])
    if _is_estimator(kind):
        return _estimator(tag, kind, values)
    instance = object.__new__(kind)
    vars(instance).update({name: values[name] for name in names})
    return instance


def require_fields(
    tag: str, found: Collection[str], expected: Collection[str], optional: Iterable[str] = ()
) -> None:
    """Refuse a record unless it has the `expected` fields, and no others but `optional` ones."""
    missing, extra = set(expected) - set(found), set(found) - {*expected, *optional}
    faults = [f"lacks the field {name!r}" for name in sorted(missing)]
    faults += [f"has the unknown field {name!r}" for name in sorted(extra)]
    if faults:
        raise ModelFileError(f"its record {tag!r} {' and '.join(faults)}")


def _is_estimator(kind: type) -> bool:
    return hasattr(kind, "get_params")


def _versions(tag: str) -> list[str]:
    """The tag, and each later version of it up to the registry's."""
    found = [tag]
    while found[-1] in registry.UPGRADES:
        name, _, version = found[-1].rpartition("/")
        found.append(f"{name}/{int(version) + 1}")
    if found[-1] not in registry.CLASSES:
        raise ModelFileError(
            f"it holds a record {tag!r}, which this version does not know: upgrade bpd-prob"
        )
    return found


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    if is_dataclass(kind):
        return tuple(field.name for field in fields(kind))
    if issubclass(kind, tuple):
        return kind._fields
    return (*signature(kind).parameters, ATTRIBUTES, _REQUESTS)


def _estimator_fields(estimator: Any) -> dict[str, Any]:
    """The arguments, what `fit` has set, and what methods like `set_fit_request` have set."""
    routing = estimator.get_metadata_routing()
    requests = {
        method: {k: v for k, v in getattr(routing, method).requests.items() if v is not None}
        for method in _ROUTED_METHODS
    }
    attributes = {k: v for k, v in vars(estimator).items() if k.endswith("_") and k[0] != "_"}
    require_fields(tag_of(type(estimator)), attributes, (), _FITTED)
    return estimator.get_params(deep=False) | {
        ATTRIBUTES: attributes,
        _REQUESTS: {method: asked for method, asked in requests.items() if asked},
    }


def _estimator(tag: str, kind: Any, values: dict[str, Any]) -> Any:
    from sklearn import config_context

    arguments = dict(values)
    attributes, requests = arguments.pop(ATTRIBUTES), arguments.pop(_REQUESTS)
    require_fields(tag, attributes, (), _FITTED)
    require_fields(tag, requests, (), _ROUTED_METHODS)
    # A GPU belongs to the machine that fitted the model. "auto" uses one where there is one.
    if arguments["device"] != "cpu":
        arguments["device"] = "auto"
    estimator = kind(**arguments)
    vars(estimator).update(attributes)
    with config_context(enable_metadata_routing=True):
        for method, asked in requests.items():
            getattr(estimator, f"set_{method}_request")(**asked)
    return estimator
