"""A section of a model file: objects stored as a list of nodes, in one folder of the archive.

    nodes.json       the nodes, of which the last is the section's object
    arrays/N.npy     the array of node N
    foreign.skops    a list of third-party objects, if there are any

A node is [kind, *parts], and a part is a JSON scalar or {"node": N} for an earlier node. So shared
objects are stored once, and one pass restores them all.
"""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import numpy as np

from bpd_prob.archive import records
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.kernels import is_kernel, kernel_parts
from bpd_prob.archive.values import CODECS, Codec

NODES, ARRAY, FOREIGN = "nodes.json", "arrays/{}.npy", "foreign.skops"

Builders = Mapping[str, Callable[..., Any]]
"""For each kind of node, the function that makes its object from its parts."""

_JSON_TYPES = frozenset({str, int, bool, type(None)})
_RECORD = Codec(records.is_ours, records.take_apart, records.build)


def _holds_ours(value: Any) -> bool:
    is_pipeline = (type(value).__module__, type(value).__name__) == ("sklearn.pipeline", "Pipeline")
    return is_pipeline and any(records.is_ours(step) for _, step in value.steps)


# Our own steps are records, which later versions can upgrade, and would not be under skops.
_PIPELINE = Codec(
    _holds_ours,
    lambda value: [value.steps],
    lambda steps: resolve_name("sklearn.pipeline:Pipeline")(steps),
)


class Section:
    """An object taken apart into nodes, each after its parts. The `special` codecs come first."""

    def __init__(self, root: Any, special: Mapping[str, Codec] | None = None) -> None:
        self._codecs = {**(special or {}), "record": _RECORD, "pipeline": _PIPELINE, **CODECS}
        self._nodes: list[list[Any]] = []
        self._arrays: dict[int, np.ndarray] = {}
        self._foreign: list[Any] = []
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._add(root)
        self._skops = b""
        self.libraries: list[str] = []
        if self._foreign:
            from bpd_prob.archive.foreign import dump_foreign

            self._skops, self.libraries = dump_foreign(self._foreign)

    def write(self, archive: zipfile.ZipFile, folder: str) -> None:
        write_json(archive, folder + NODES, self._nodes)
        for number, array in self._arrays.items():
            entry = _entry(folder + ARRAY.format(number))
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        if self._skops:
            archive.writestr(_entry(folder + FOREIGN), self._skops, compresslevel=1)

    def _add(self, value: Any) -> Any:
        """The part that stands for a value."""
        if type(value) in _JSON_TYPES or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) not in self._seen:
            kind, parts = self._take_apart(value)
            self._nodes.append([kind, *map(self._add, parts)])
            self._seen[id(value)] = len(self._nodes) - 1, value
        return {"node": self._seen[id(value)][0]}

    def _take_apart(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._arrays[len(self._nodes)] = value
            return "array", ()
        if is_kernel(value):
            return "kernel", kernel_parts(value)
        for kind, codec in self._codecs.items():
            if codec.matches(value):
                return kind, codec.parts(value)
        self._foreign.append(value)
        return "foreign", [len(self._foreign) - 1]


def write_json(archive: zipfile.ZipFile, name: str, content: Any) -> None:
    archive.writestr(_entry(name), json.dumps(content, allow_nan=False, separators=(",", ":")))


def _entry(name: str) -> zipfile.ZipInfo:
    """A compressed member without a time, so that the same model always gives the same bytes."""
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    return entry


def restore(archive: zipfile.ZipFile, folder: str, nodes: list[Any], special: Builders) -> Any:
    """The object of the last node. The `special` builders take precedence over the usual."""
    objects: list[Any] = []

    def read_array() -> np.ndarray:
        with archive.open(folder + ARRAY.format(len(objects))) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    usual = {kind: codec.build for kind, codec in (CODECS | {"pipeline": _PIPELINE}).items()}
    builders = {**usual, "record": _RECORD.build, "array": read_array, **special}
    for kind, *parts in nodes:
        if kind not in builders:
            raise ModelFileError(
                f"it holds a {kind!r}, which this version does not know: upgrade bpd-prob"
            )
        values = (objects[part["node"]] if type(part) is dict else part for part in parts)
        objects.append(builders[kind](*values))
    return objects[-1]
