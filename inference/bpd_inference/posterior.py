"""The result of every engine, as draws, as a table and as ArviZ's tree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bpd_inference.diagnostics import Diagnostics, bulk_ess, r_hat

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree


@dataclass(frozen=True, eq=False)
class Posterior:
    """Draws [chain, draw, ...] of every sampled site and every parameter derived from them.

    Only Markov chains have `sample_stats` [chain, draw], which carry ArviZ's names.
    """

    draws: dict[str, np.ndarray]
    diagnostics: Diagnostics
    sample_stats: dict[str, np.ndarray] = field(default_factory=dict)

    def thinned(self, n: int) -> dict[str, np.ndarray]:
        """At most `n` draws [n, ...], the same ones on every call.

        Markov chains are thinned evenly. Other draws are cut short, which keeps antithetic pairs.

        >>> Posterior({"a": np.arange(6)[None]}, Diagnostics("laplace")).thinned(4)
        {'a': array([0, 1, 2, 3])}
        """
        thinned = {}
        for name, values in self.draws.items():
            total = values.shape[0] * values.shape[1]
            kept = np.arange(min(n, total))
            if self.sample_stats:
                kept = kept * total // len(kept)
            thinned[name] = values[np.divmod(kept, values.shape[1])]
        return thinned


def summarise(
    posterior: Posterior, names: Iterable[str] | None = None, level: float = 0.9
) -> "pd.DataFrame":
    """One row for each number in the named parameters, or in all of them.

    The columns are `mean`, `sd` and the central interval's `lower` and `upper`, with `ess` and
    `r_hat` for Markov chains. A point estimate has only `mean`.

    >>> summarise(Posterior({"w": np.array([[[1.0, 2.0]]])}, Diagnostics("map")))
          mean
    w[0]   1.0
    w[1]   2.0
    """
    import pandas as pd

    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}")
    labels, parts = [], []
    for name in posterior.draws if names is None else names:
        values = posterior.draws[name]
        labels += [f"{name}{list(at) if at else ''}" for at in np.ndindex(values.shape[2:])]
        parts.append(values.reshape(*values.shape[:2], -1))
    if not labels:
        return pd.DataFrame({"mean": []})
    draws = np.ascontiguousarray(np.concatenate(parts, axis=-1), dtype=float)
    pooled = draws.reshape(-1, len(labels))
    columns = {"mean": pooled.mean(axis=0)}
    if len(pooled) > 1:
        lower, upper = np.quantile(pooled, [(1 - level) / 2, (1 + level) / 2], axis=0)
        # Measured from one of the draws, a constant's spread is exactly zero.
        sd = (pooled - pooled[0]).std(axis=0, ddof=1)
        columns |= {"sd": sd, "lower": lower, "upper": upper}
    if posterior.sample_stats:
        columns |= {"ess": bulk_ess(draws), "r_hat": r_hat(draws)}
    return pd.DataFrame(columns, index=labels)


def to_datatree(
    posterior: Posterior,
    dims: Mapping[str, Sequence[str]],
    *,
    coords: Mapping[str, Any] | None = None,
    observed: np.ndarray | None = None,
    log_likelihood: np.ndarray | None = None,
    posterior_predictive: np.ndarray | None = None,
    log_prior: Mapping[str, np.ndarray] | None = None,
) -> "DataTree":
    """The posterior as ArviZ's tree, with the parameters' axes named by `dims`.

    `observed` [row, ...], `log_likelihood` [chain, draw, row] and `posterior_predictive`
    [chain, draw, row, ...] become the variable "y" of their groups. Its axes are `dims["y"]`, by
    default "row" and, for vector labels, "label". `log_prior` holds [chain, draw] for each site.

    The tree can be written to netCDF: coordinates of a type that it lacks become text.
    """
    from arviz_base import dict_to_dataset
    from xarray import DataTree

    dims = {"y": ("row", "label"), **dims}
    storable: dict[Any, Any] = {name: _storable(ids) for name, ids in (coords or {}).items()}

    def dataset(variables: Mapping[str, np.ndarray], leading: list[str]) -> Any:
        named: dict[Any, Any] = {
            name: list(dims.get(name, ()))[: values.ndim - len(leading)]
            for name, values in variables.items()
        }
        return dict_to_dataset(
            variables,
            dims=named,
            coords=storable,
            sample_dims=leading,
            attrs={"engine": posterior.diagnostics.engine},
            check_conventions=False,
        )

    by_draw = ["chain", "draw"]
    groups = {"posterior": dataset(posterior.draws, by_draw)}
    if posterior.sample_stats:
        groups["sample_stats"] = dataset(posterior.sample_stats, by_draw)
    if log_prior:
        groups["log_prior"] = dataset(log_prior, by_draw)
    for group, values, leading in (
        ("log_likelihood", log_likelihood, by_draw),
        ("posterior_predictive", posterior_predictive, by_draw),
        ("observed_data", observed, []),
    ):
        if values is not None:
            groups[group] = dataset({"y": np.asarray(values)}, leading)
    return DataTree.from_dict(groups)


def _storable(ids: Iterable[Any]) -> np.ndarray:
    """Numbers, truth values and times without a zone as they are, and any other ids as text."""
    import pandas as pd

    index = pd.Index(list(ids), tupleize_cols=False)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufmM":
        return index.to_numpy()
    return np.array([str(value) for value in index], dtype=object)
