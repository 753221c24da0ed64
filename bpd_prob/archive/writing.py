"""Saving a model."""

import json
import math
import zipfile
from os import PathLike
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from bpd_prob.archive import manifest
from bpd_prob.archive.atomic import atomic_write
from bpd_prob.archive.classes import INSTANCE
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.foreign import dump_foreign
from bpd_prob.archive.kernels import is_kernel, kernel_parts
from bpd_prob.archive.values import CODECS

_JSON_TYPES = frozenset({str, int, bool, type(None)})


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write an estimator to `path`. If writing fails, any file already there is left whole."""
    if not (isinstance(model, BaseEstimator) and INSTANCE.matches(model)):
        raise ModelFileError(
            f"only bpd-prob's own estimators can be saved, and {type(model).__name__} is not one"
        )
    graph = _Graph()
    graph.add(model)
    foreign, needs = dump_foreign(graph.foreign) if graph.foreign else (b"", [])
    header = {
        "format": manifest.FORMAT,
        "version": manifest.VERSION,
        "libraries": manifest.versions([*manifest.LIBRARIES, *needs]),
        "nodes": graph.nodes,
    }
    # A bare ZipInfo carries no time, so the same model always gives the same members.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(header, allow_nan=False)
        archive.writestr(zipfile.ZipInfo(manifest.MANIFEST), text, zipfile.ZIP_DEFLATED)
        for number, array in graph.arrays.items():
            entry = zipfile.ZipInfo(manifest.ARRAY.format(number))
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        if foreign:
            # Compressed as a whole: an ensemble is thousands of small, similar members.
            archive.writestr(zipfile.ZipInfo(manifest.FOREIGN), foreign, zipfile.ZIP_DEFLATED, 1)


class _Graph:
    """Objects as nodes, each after its parts."""

    def __init__(self) -> None:
        self.nodes: list[list[Any]] = []
        self.arrays: dict[int, np.ndarray] = {}
        self.foreign: list[Any] = []
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> Any:
        """The part that stands for a value."""
        if type(value) in _JSON_TYPES or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) not in self._seen:
            kind, parts = self._take_apart(value)
            self.nodes.append([kind, *map(self.add, parts)])
            self._seen[id(value)] = len(self.nodes) - 1, value
        return {"node": self._seen[id(value)][0]}

    def _take_apart(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.arrays[len(self.nodes)] = value
            return "array", ()
        for kind, codec in (("instance", INSTANCE), *CODECS.items()):
            if codec.matches(value):
                return kind, codec.parts(value)
        if is_kernel(value):
            return "kernel", kernel_parts(value)
        self.foreign.append(value)
        return "foreign", [len(self.foreign) - 1]
