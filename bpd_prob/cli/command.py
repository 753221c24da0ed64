"""Turning a function into a command: shared groups of flags, plain warnings, one-line errors."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import typer

from bpd_prob.cli.messages import explain, plain_warnings, tell

_TRACEBACK = inspect.Parameter(
    "traceback",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--traceback", help="Show where an error arose.")],
)


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` for typer. A parameter whose type is a dataclass becomes a flag for each field."""
    given = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in given.items() if is_dataclass(p.annotation)
    }
    flat = [parameter for name, parameter in given.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in [*flat, _TRACEBACK]]

    def command(traceback: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        try:
            with plain_warnings():
                function(**values)
        except Exception as error:
            # Typer ends quietly when the reader of a pipe, such as `head`, has had enough.
            if traceback or isinstance(error, BrokenPipeError):
                raise
            tell(f"Error: {explain(error)}")
            raise typer.Exit(1) from error

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return command
