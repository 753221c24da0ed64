"""The manifest of a model file, which gives its format and the library versions that wrote it."""

import json
import platform
import sys
import zipfile
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from bpd_prob import __version__
from bpd_prob.archive.errors import ModelFileError

FORMAT = "bpd-prob model"
VERSION = 2
MEMBER = "manifest.json"
NOT_A_MODEL = "it is not a bpd-prob model file, such as `model.save` and `bpd fit` write"

LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "skops", "torch", "gpytorch", "jax")
_MODULES = {"scikit-learn": "sklearn", "pyro-ppl": "pyro"}


def versions(libraries: Iterable[str]) -> dict[str, str]:
    """The versions of Python, this package, and those of `libraries` that have been imported."""
    modules = {name: sys.modules.get(_MODULES.get(name, name)) for name in libraries}
    found = {name: getattr(module, "__version__", None) for name, module in modules.items()}
    imported = {name: str(version) for name, version in found.items() if version}
    return {**imported, "python": platform.python_version(), "bpd-prob": __version__}


def version_changes(recorded: dict[str, str]) -> str:
    """How the libraries here differ from those that wrote a file. Empty if they do not."""
    imported = versions(recorded)
    here = {name: imported.get(name) or _installed(name) for name in recorded}
    return ", ".join(
        f"{name} {version} (installed: {here[name]})"
        for name, version in recorded.items()
        if here[name] != version
    )


def _installed(name: str) -> str:
    return next((each.version for each in metadata.distributions(name=name)), "none")


def header(libraries: Iterable[str]) -> dict[str, Any]:
    """The manifest of a new file, whose objects come from these further libraries."""
    return {"format": FORMAT, "version": VERSION, "libraries": versions([*LIBRARIES, *libraries])}


def read(archive: zipfile.ZipFile) -> dict[str, Any]:
    """The manifest of a file that this version can open."""
    try:
        found = json.loads(archive.read(MEMBER))
    except (KeyError, ValueError):
        found = None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ModelFileError(NOT_A_MODEL)
    if found["version"] > VERSION:
        raise ModelFileError(
            f"it has format {found['version']}, from bpd-prob {found['libraries']['bpd-prob']}, "
            f"and this version reads up to format {VERSION}: upgrade bpd-prob"
        )
    return found
