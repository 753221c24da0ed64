"""A table of a posterior's parameters."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from bpd_inference.mixing import bulk_ess, r_hat
from bpd_inference.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd


def summarise(
    posterior: Posterior, names: Iterable[str] | None = None, level: float = 0.9
) -> "pd.DataFrame":
    """One row for each number in the named parameters, or in all of them.

    The columns are `mean`, `sd` and the central interval's `lower` and `upper`, with `ess` and
    `r_hat` for Markov chains. A point estimate has only `mean`.

    >>> from bpd_inference import Diagnostics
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
