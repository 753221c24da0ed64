"""What `BagRegressor` needs for several labels: shares, their correlation, and one posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bpd_inference import Diagnostics, Posterior
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.joint import Simplex
from bpd_models.priors import Independent
from bpd_models.programs.product import merge

# Published shares are rounded, so their sums miss the total by about this much of it.
_ROUNDING = 0.0151


def find_simplex(y: np.ndarray, labels: LabelSummary, shares: bool | None) -> Simplex | None:
    """The simplex of labels that are fractions or percentages of a whole, if they are."""
    if shares is False:
        return None
    if y.ndim == 2 and y.shape[1] > 1 and y.min() >= 0:
        for total in (1.0, 100.0):
            if np.abs(y.sum(axis=1) / total - 1).max() <= _ROUNDING:
                # The largest share is the least likely to be overdrawn by the others.
                return Simplex(labels.shift, labels.scale, total, int(np.argmax(labels.shift)))
    if shares:
        raise ValueError(
            "shares=True needs two or more label columns, none negative, that sum to 1 or to 100 "
            "in every bag: add a column for the remainder, or divide by each bag's total"
        )
    return None


def marginal_target(target: Any, d: int, dim: int) -> Any:
    """The d-th label's part of a `target=` argument."""
    if isinstance(target, str) or dim == 1:
        return target
    if not isinstance(target, Independent) or target.dim != dim:
        raise ValueError(
            f"for {dim} labels, target must be 'train', 'balanced' or bp.priors.Independent with "
            f"a prior for each, not {target!r}"
        )
    return target.marginals[d]


def copula_correlation(normal_scores: np.ndarray) -> np.ndarray:
    """Their correlation [D, D], pulled toward none as by one more example."""
    count, dim = normal_scores.shape
    scores = np.clip(normal_scores - normal_scores.mean(axis=0), -4, 4)
    unit = scores / (np.linalg.norm(scores, axis=0) + 1e-12)
    off_diagonal = (unit.T @ unit) * (1 - np.eye(dim))
    return np.eye(dim) + off_diagonal * count / (count + 1)


def side_by_side(posteriors: Sequence[Posterior]) -> Posterior:
    """The posterior of the product of independent programs, with the worst of their diagnostics."""

    def combined(name: str, combine: Any) -> Any:
        values = [getattr(posterior.diagnostics, name) for posterior in posteriors]
        return None if None in values else combine(values)

    problems = tuple(dict.fromkeys(combined("problems", lambda values: sum(values, ()))))
    diagnostics = Diagnostics(
        posteriors[0].diagnostics.engine,
        problems,
        r_hat=combined("r_hat", max),
        ess=combined("ess", min),
        ess_tail=combined("ess_tail", min),
        divergences=combined("divergences", sum),
    )
    stats = merge(posterior.sample_stats for posterior in posteriors)
    if stats:
        stats["diverging"] = np.any([p.sample_stats["diverging"] for p in posteriors], axis=0)
    return Posterior(merge(posterior.draws for posterior in posteriors), diagnostics, stats)
