"""The list of commands, and the entry point."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from bpd_prob import __version__
from bpd_prob.cli.command import as_command
from bpd_prob.cli.demo import demo
from bpd_prob.cli.fitting import fit
from bpd_prob.cli.prediction import predict
from bpd_prob.cli.scoring import compare, evaluate, report

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (demo, fit, predict, evaluate, compare, report):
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
