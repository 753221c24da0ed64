"""What commands print and write. Text is printed as it is, so users' text is never markup."""

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

from bpd_prob.cli.flags import (
    ColumnFlags,
    EngineFlags,
    ExampleFlags,
    ModelFlags,
    ReadingFlags,
    flag,
)

_NAMES = [
    f.name
    for group in (ColumnFlags, ReadingFlags, ExampleFlags, ModelFlags, EngineFlags)
    for f in fields(group)
]
_NAMES += ["inference", "cv", "by"]
_ARGUMENT = re.compile(rf"(?:(?<!\S)|(?<= \())({'|'.join(_NAMES)})=('[^'\s]*'|\w+(?![\w(]))?")
_ENGINE = re.compile(r"(?:inference=)?(?:bp\.)?\b(?:NUTS|SVI|MAP|Laplace)\(([^()]*=[^()]*)\)")
_MISSING = re.compile(r"missing=\{'([^']*)': \[([^]]*)\]\}")
_KNOB = re.compile(rf"(?<=raise |lower )({'|'.join(f.name for f in fields(EngineFlags))})\b")
if TYPE_CHECKING:
    import pandas as pd


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def with_flags(message: str) -> str:
    """A message from the library, with Python's arguments respelled as flags.

    >>> with_flags("name some in features=, or pass label_scale='log' or use_bag_size=False")
    'name some in --features, or pass --label-scale log or --no-use-bag-size'
    >>> with_flags("pass missing={'age': [98, 99]}")
    'pass --missing age=98,99'
    >>> with_flags("try NUTS(draws=2000, warmup=900)")
    'try --draws 2000 --warmup 900'
    """

    def respell(match: re.Match[str]) -> str:
        name, value = match[1], (match[2] or "").strip("'")
        if value in ("True", "False"):
            return flag(name if value == "True" else f"no_{name}")
        return f"{flag(name)} {value}".rstrip()

    message = _MISSING.sub(lambda m: f"--missing {m[1]}={m[2].replace(' ', '')}", message)
    message = _KNOB.sub(lambda name: flag(name[1]), message)
    return _ARGUMENT.sub(respell, _ENGINE.sub(lambda call: call[1].replace(",", ""), message))


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError):
        return with_flags(str(error))
    return f"{type(error).__name__}: {error} (--traceback shows where it arose)"


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, as a sentence without Python's file name and source line."""
    from bpd_prob.data import DataNotice

    seen: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        kind = "Notice" if issubclass(category, DataNotice) else "Warning"
        line = f"{kind}: {with_flags(str(message))}"
        if line not in seen:
            seen.add(line)
            tell(line)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield


def print_tables(tables: Mapping[str, "pd.DataFrame"], closing: Sequence[str] = ()) -> None:
    """Each table under its heading and over its own notes, with no note said twice."""
    from bpd_prob.summary import section_text

    said: set[str] = set()
    for heading, table in tables.items():
        notes = [note for note in getattr(table, "notes", []) if note not in said]
        said.update(notes)
        known = table.notna() & table.ne("")
        filled = table.loc[known.any(axis=1), known.any()]
        if filled.shape[1]:
            compact = filled.rename_axis(index=None, columns=table.index.name)
            parts = filter(len, [compact, list(map(with_flags, notes))])
            print(heading, *(indent(section_text(part), "  ") for part in parts), "", sep="\n")
    if closing:
        print(section_text(list(map(with_flags, closing))))


def as_json(table: "pd.DataFrame") -> dict[str, Any]:
    """Rows by name, and the table's notes. Numbers that are not finite become null."""
    rows = json.loads(table.to_json(orient="index", double_precision=15))
    return {
        "rows": rows,
        **{key: table.attrs[key] for key in ("verdict", "notes") if key in table.attrs},
    }


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def check_output(path: Path, *inputs: Path | None) -> None:
    """Refuse a path that cannot be written, or that is one of the command's own `inputs`."""
    target = path.expanduser().resolve()
    sources = [source.expanduser() for source in inputs if source]
    if target.exists():
        if not target.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file; give a file's name")
        if any(source.exists() and target.samefile(source) for source in sources):
            raise ValueError(f"{path} is an input of this command: give -o another name")
    if any(source.is_dir() and target.is_relative_to(source.resolve()) for source in sources):
        raise ValueError(
            f"{path} would become a part of this command's input: give -o another folder"
        )
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not all(os.access(part, os.W_OK) for part in (target, target.parent) if part.exists()):
        raise ValueError(f"cannot write {path}: it or its folder is read-only")
