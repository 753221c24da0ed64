"""Several labels, each with its own copy of a scalar program."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from bpd_models.backend import Backend, Data, Ops, Parameters, Program
from bpd_models.likelihoods.joint import Joint, Shares

T = TypeVar("T")


def merge(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    """One mapping, in which the d-th part's names end in `_d`."""
    return {f"{name}_{d}": value for d, part in enumerate(parts) for name, value in part.items()}


def part(merged: Mapping[str, T], d: int) -> dict[str, T]:
    """The d-th part of what `merge` made."""
    ending = f"_{d}"
    return {k.removesuffix(ending): value for k, value in merged.items() if k.endswith(ending)}


@cache
def product(program: Program, count: int) -> Program:
    """`count` copies of a program, on merged data with labels [n, count] under "y".

    The data may also hold a `correlation` between the labels, which only NumPy can apply, and a
    `simplex`, in which case the labels have one more column: the share that is left over.
    """

    def prior(backend: Backend, data: Data) -> Parameters:
        return merge(program.prior(_numbered(backend, d), part(data, d)) for d in range(count))

    def likelihood(ops: Ops, parameters: Parameters, data: Data) -> Joint | Shares:
        parts = (program.likelihood(ops, part(parameters, d), part(data, d)) for d in range(count))
        joint = Joint(ops, tuple(parts), data.get("correlation"))
        return Shares(ops, joint, data["simplex"]) if "simplex" in data else joint

    dims = merge(
        {name: tuple(f"{axis}_{d}" for axis in axes) for name, axes in program.dims.items()}
        for d in range(count)
    )
    return Program(prior, likelihood, dims, tuple(merge([dict.fromkeys(program.scales)] * count)))


def _numbered(backend: Backend, d: int) -> Backend:
    def rename(primitive: Any) -> Any:
        return lambda name, value: primitive(f"{name}_{d}", value)

    return replace(
        backend, sample=rename(backend.sample), deterministic=rename(backend.deterministic)
    )
