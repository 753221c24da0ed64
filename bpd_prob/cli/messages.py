"""What goes to standard error. It is printed as it is, so users' text is never markup."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from bpd_prob.cli.flags import Columns, Engine, Reading, Settings, flag

_NAMES = [f.name for group in (Columns, Reading, Settings, Engine) for f in fields(group)]
_NAMES += ["inference", "cv", "groups"]
_ARGUMENT = re.compile(rf"(?:(?<!\S)|(?<= \())({'|'.join(_NAMES)})=('[^'\s]*'|\w+(?![\w(]))?")
_ENGINE = re.compile(r"(?:inference=)?(?:bp\.)?\b(?:NUTS|SVI|MAP|Laplace)\(([^()]*=[^()]*)\)")
_KNOB = re.compile(rf"(?<=raise |lower )({'|'.join(f.name for f in fields(Engine))})\b")


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def with_flags(message: str) -> str:
    """A message from the library, with Python's arguments respelled as flags.

    >>> with_flags("name some in features=, or pass label_scale='log' or use_bag_size=False")
    'name some in --features, or pass --label-scale log or --no-use-bag-size'
    >>> with_flags("try NUTS(draws=2000, warmup=900)")
    'try --draws 2000 --warmup 900'
    """

    def respell(match: re.Match[str]) -> str:
        name, value = match[1], (match[2] or "").strip("'")
        if value in ("True", "False"):
            return flag(name if value == "True" else f"no_{name}")
        return f"{flag(name)} {value}".rstrip()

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
