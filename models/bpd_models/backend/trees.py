"""Moving nested data (mappings, tuples and dataclasses of arrays) between array libraries."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from bpd_models.backend.arrays import Array, Ops

T = TypeVar("T")


def flatten(tree: Any) -> tuple[list[Array], Hashable]:
    """Split into the arrays and a hashable structure holding everything else.

    NumPy scalars count as arrays. Python numbers, text and None belong to the structure, so a
    value that varies from fit to fit should be an array, or compiled programs are not reused.
    """
    leaves: list[Array] = []

    def describe(node: Any) -> Hashable:
        if hasattr(node, "shape") and hasattr(node, "dtype"):
            leaves.append(node)
            return ("array", None)
        if isinstance(node, Mapping):
            return (dict, tuple((key, describe(value)) for key, value in node.items()))
        if isinstance(node, tuple):
            return (tuple, tuple(map(describe, node)))
        if is_dataclass(node) and not isinstance(node, Ops | type):
            named = ((f.name, describe(getattr(node, f.name))) for f in fields(node))
            return (type(node), tuple(named))
        return ("static", node)

    return leaves, describe(tree)


def unflatten(structure: Any, leaves: Iterable[Array]) -> Any:
    """The inverse of `flatten`. Dataclasses are rebuilt without running their validation."""
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Array]) -> Any:
    kind, content = structure
    if kind == "array":
        return next(leaves)
    if kind == "static":
        return content
    if kind is tuple:
        return tuple(_build(child, leaves) for child in content)
    named = {name: _build(child, leaves) for name, child in content}
    if kind is dict:
        return named
    node = object.__new__(kind)
    node.__dict__.update(named)
    return node


def map_arrays(function: Callable[[Array], Array], tree: T) -> T:
    """Apply `function` to every array: `map_arrays(torch.as_tensor, prior)`."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
