"""The entry point, and how a function becomes a command with shared flags and one-line errors."""

import atexit
import gc
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from bpd_prob import __version__
from bpd_prob.cli.demo import demo
from bpd_prob.cli.fitting import compare, evaluate, fit
from bpd_prob.cli.output import explain, plain_warnings, tell
from bpd_prob.cli.prediction import predict, report, subgroups

_TRACEBACK = inspect.Parameter(
    "traceback",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--traceback", help="Show where an error arose.")],
)


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` for typer. A parameter whose type is a dataclass becomes a flag for each field."""
    flat = [each.replace(kind=each.KEYWORD_ONLY) for each in [*_flags(function), _TRACEBACK]]

    def command(traceback: bool, **values: Any) -> None:
        try:
            with plain_warnings():
                _call(function, values)
        except Exception as error:
            # Typer ends quietly when the reader of a pipe, such as `head`, has had enough.
            if traceback or isinstance(error, BrokenPipeError):
                raise
            tell(f"Error: {explain(error)}")
            if isinstance(error, OSError):
                # On a full disk, a library's unfinished writers fail again as they are collected.
                sys.unraisablehook = lambda _: None
            raise typer.Exit(1) from error

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return command


def _flags(function: Any) -> list[inspect.Parameter]:
    """The plain parameters of a function or dataclass, and then those of each of its groups."""
    given = inspect.signature(function).parameters.values()
    groups = [each for each in given if is_dataclass(each.annotation)]
    plain = [each for each in given if each not in groups]
    return plain + [each for group in groups for each in _flags(group.annotation)]


def _call(function: Any, values: dict[str, Any]) -> Any:
    """Call a function or dataclass on the `values` of its `_flags`."""
    arguments = {
        name: _call(each.annotation, values) if is_dataclass(each.annotation) else values[name]
        for name, each in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (demo, fit, predict, subgroups, evaluate, compare, report):
    app.command()(as_command(function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"bpd-prob {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Bayesian regression for bags of samples and for imbalanced labels."""


def main(args: Sequence[str] | None = None) -> None:
    """Run `bpd` on `args`, by default the process's own. It always ends in `SystemExit`."""
    _configure_jax()
    # Collecting the libraries' objects as Python exits takes a tenth of a small command's time.
    atexit.register(gc.freeze)
    # A pipe's default encoding may lack the summary's Greek letters, or the user's own.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    app(args, prog_name="bpd")


def _configure_jax() -> None:
    """Keep compiled samplers between runs. JAX reads these variables if it is ever imported."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    folder = os.path.expanduser(Path(user_cache, "bpd-prob", "jax"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    # JAX would take most of a GPU's memory, which torch needs too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
