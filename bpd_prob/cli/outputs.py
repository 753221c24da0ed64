"""Checking an output path before the work that fills it."""

import os
from pathlib import Path


def check_output(path: Path, *inputs: Path | None) -> None:
    """Refuse a path that cannot be written, or that is one of the command's own `inputs`."""
    target = path.expanduser().resolve()
    sources = [source.expanduser() for source in inputs if source]
    if target.exists():
        if not target.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file; give a file's name")
        if any(source.exists() and target.samefile(source) for source in sources):
            raise ValueError(f"{path} is an input of this command: give -o another name")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not all(os.access(part, os.W_OK) for part in (target, target.parent) if part.exists()):
        raise ValueError(f"cannot write {path}: it or its folder is read-only")
