"""Loading a model."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from sklearn.base import BaseEstimator

from bpd_prob.archive import manifest
from bpd_prob.archive.classes import INSTANCE
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.foreign import load_foreign
from bpd_prob.archive.kernels import build_kernel
from bpd_prob.archive.values import CODECS

_ZIP_MAGIC = b"PK\x03\x04"
_NOT_A_MODEL = "it is not a bpd-prob model file, such as `model.save` and `bpd fit` write"
_DAMAGED = "it is truncated or damaged: copy or save it again"


def load(
    path: str | PathLike[str], *, trusted: Iterable[str | type] = (), kernel: Any = None
) -> Any:
    """The estimator saved at `path`. No code is run from the file.

    `trusted` allows third-party types that are refused by default, as classes or by the names that
    the refusal gives. `kernel` is your own GPyTorch kernel, if the model was fitted with one.
    """
    if isinstance(trusted, str | type | bool):
        raise TypeError(f"trusted must be a list of types or their names, not {trusted!r}")
    with Path(path).expanduser().open("rb") as file:
        try:
            return _read(file, trusted, kernel)
        except ModelFileError as error:
            raise ModelFileError(f"cannot load {path}: {error}") from error.__cause__


def _read(file: BinaryIO, trusted: Iterable[str | type], kernel: Any) -> Any:
    if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))):
        raise ModelFileError(_NOT_A_MODEL)
    libraries: dict[str, str] = {}
    try:
        with zipfile.ZipFile(file) as archive:
            header = _read_manifest(archive)
            libraries = dict(header["libraries"])
            return _restore(archive, header["nodes"], trusted, kernel)
    except ModelFileError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ModelFileError(_DAMAGED) from error
    # Restoring goes through other libraries, which may fail in any way on state they do not know.
    except Exception as error:
        changes = manifest.version_changes(libraries)
        remedy = (
            f"It was saved with {changes}: install those versions, or fit the model again"
            if changes
            else "Either it is damaged, or a class that it needs is not defined here"
        )
        raise ModelFileError(
            f"an object in it cannot be restored ({type(error).__name__}: {error}). {remedy}"
        ) from error


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    try:
        header = json.loads(archive.read(manifest.MANIFEST))
    except (KeyError, ValueError):
        header = None
    if not isinstance(header, dict) or header.get("format") != manifest.FORMAT:
        raise ModelFileError(_NOT_A_MODEL)
    if header["version"] > manifest.VERSION:
        raise ModelFileError(
            f"it has format {header['version']}, from bpd-prob {header['libraries']['bpd-prob']}, "
            f"and this version reads up to format {manifest.VERSION}: upgrade bpd-prob"
        )
    return header


def _restore(
    archive: zipfile.ZipFile, nodes: list[list[Any]], trusted: Iterable[str | type], kernel: Any
) -> Any:
    objects: list[Any] = []
    has_foreign = manifest.FOREIGN in archive.namelist()
    foreign = load_foreign(archive.read(manifest.FOREIGN), trusted) if has_foreign else []

    def read_array() -> np.ndarray:
        with archive.open(manifest.ARRAY.format(len(objects))) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    builders: dict[str, Callable[..., Any]] = {
        **{kind: codec.build for kind, codec in CODECS.items()},
        "array": read_array,
        "instance": INSTANCE.build,
        "kernel": partial(build_kernel, kernel),
        "foreign": foreign.__getitem__,
    }
    for kind, *parts in nodes:
        objects.append(
            builders[kind](*(objects[p["node"]] if type(p) is dict else p for p in parts))
        )
    if not isinstance(objects[-1], BaseEstimator):
        raise ModelFileError(_NOT_A_MODEL)
    return objects[-1]
