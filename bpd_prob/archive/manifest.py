"""What a model file holds.

    manifest.json    the format, its version, library versions, and the model as a list of nodes
    arrays/N.npy     the array of node N
    foreign.skops    a list of third-party objects, if there are any

A node is [kind, *parts], and a part is a JSON scalar or {"node": N} for an earlier node. So shared
objects are stored once, and one pass restores them all. The last node is the model.
"""

import platform
from collections.abc import Iterable
from importlib import metadata

from bpd_prob import __version__

FORMAT = "bpd-prob model"
VERSION = 1

MANIFEST = "manifest.json"
ARRAY = "arrays/{}.npy"
FOREIGN = "foreign.skops"

LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "skops", "torch", "gpytorch", "jax")


def versions(libraries: Iterable[str]) -> dict[str, str]:
    """The versions of Python, this package, and those of `libraries` that are installed."""
    found = {name: dist.version for name in libraries for dist in metadata.distributions(name=name)}
    return {**found, "python": platform.python_version(), "bpd-prob": __version__}


def version_changes(recorded: dict[str, str]) -> str:
    """How the installed libraries differ from those that wrote a file. Empty if they do not."""
    installed = versions(recorded)
    return ", ".join(
        f"{name} {version} (installed: {installed.get(name, 'none')})"
        for name, version in recorded.items()
        if installed.get(name) != version
    )
