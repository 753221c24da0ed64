"""Handing a posterior to ArviZ."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bpd_inference.posterior import Posterior

if TYPE_CHECKING:
    from xarray import DataTree


def to_datatree(
    posterior: Posterior,
    dims: Mapping[str, Sequence[str]],
    *,
    coords: Mapping[str, Any] | None = None,
    observed: np.ndarray | None = None,
    log_likelihood: np.ndarray | None = None,
    posterior_predictive: np.ndarray | None = None,
) -> "DataTree":
    """The posterior as ArviZ's tree, with the parameters' axes named by `dims`.

    `observed` [row, ...], `log_likelihood` [chain, draw, row] and `posterior_predictive`
    [chain, draw, row, ...] become the variable "y" of their groups. Its axes are `dims["y"]`, by
    default "row" and, for vector labels, "label".
    """
    from arviz_base import dict_to_dataset
    from xarray import DataTree

    dims = {"y": ("row", "label"), **dims}

    def dataset(variables: Mapping[str, np.ndarray], leading: list[str]) -> Any:
        named: dict[Any, Any] = {
            name: list(dims.get(name, ()))[: values.ndim - len(leading)]
            for name, values in variables.items()
        }
        return dict_to_dataset(
            variables,
            dims=named,
            coords=dict(coords or {}),
            sample_dims=leading,
            attrs={"engine": posterior.diagnostics.engine},
            check_conventions=False,
        )

    by_draw = ["chain", "draw"]
    groups = {"posterior": dataset(posterior.draws, by_draw)}
    if posterior.sample_stats:
        groups["sample_stats"] = dataset(posterior.sample_stats, by_draw)
    for group, values, leading in (
        ("log_likelihood", log_likelihood, by_draw),
        ("posterior_predictive", posterior_predictive, by_draw),
        ("observed_data", observed, []),
    ):
        if values is not None:
            groups[group] = dataset({"y": np.asarray(values)}, leading)
    return DataTree.from_dict(groups)
