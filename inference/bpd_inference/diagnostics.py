"""Whether a fit can be trusted, and what to do if not."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np


class ConvergenceWarning(UserWarning):
    """An engine stopped without reaching the posterior."""


@dataclass(frozen=True)
class Diagnostics:
    """What an engine knows about the quality of its own answer.

    Each of `problems` names a failure and its remedy; `notes` are facts that need no action.
    `r_hat` is the largest over the sampled sites, and `ess` (bulk) and `ess_tail` the least.
    `log_evidence` is Laplace's approximation of the log marginal likelihood, given the chosen
    scales and with their prior density.

    >>> Diagnostics("nuts", r_hat=1.002, ess=3120.4, divergences=0).describe()["least ESS"]
    '3,120'
    """

    engine: str
    problems: tuple[str, ...] = ()
    r_hat: float | None = None
    ess: float | None = None
    divergences: int | None = None
    ess_tail: float | None = None
    log_evidence: float | None = None
    elbo: float | None = None
    iterations: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def converged(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def describe(self) -> dict[str, str]:
        """Labelled lines for a summary, leaving out what the engine does not measure."""
        lines = (
            ("engine", self.engine, ""),
            ("converged", "yes" if self.converged else "no", ""),
            ("largest R-hat", self.r_hat, ".3f"),
            ("least ESS", self.ess, ",.0f"),
            ("least tail ESS", self.ess_tail, ",.0f"),
            ("divergences", self.divergences, ","),
            ("log marginal likelihood", self.log_evidence, ",.1f"),
            ("ELBO", self.elbo, ",.1f"),
            ("iterations", self.iterations, ","),
            ("problems", " ".join(self.problems) or None, ""),
            ("notes", " ".join(self.notes) or None, ""),
        )
        return {label: format(value, spec) for label, value, spec in lines if value is not None}

    def warn(self) -> None:
        """Raise a `ConvergenceWarning` at the engine's caller if there are problems."""
        if self.problems:
            message = f"The {self.engine} fit has not converged. {' '.join(self.problems)}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)


def r_hat(draws: np.ndarray) -> np.ndarray:
    """The rank-normalised split R-hat [k] of draws [chain, draw, k] (Vehtari et al., 2021)."""
    # ArviZ compares at least two chains. One chain's halves serve, where they can be split again.
    if len(draws) == 1:
        draws = draws[0, : draws.shape[1] // 2 * 2].reshape(2, -1, draws.shape[2])
    return _from_arviz("rhat", draws)


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """The bulk effective sample size [k] of draws [chain, draw, k]."""
    return _from_arviz("ess", draws, method="bulk")


def tail_ess(draws: np.ndarray) -> np.ndarray:
    """The lesser effective sample size [k] of the 5% and 95% quantiles."""
    return _from_arviz("ess", draws, method="tail", prob=(0.05, 0.95))


def _from_arviz(statistic: str, draws: np.ndarray, **options: Any) -> np.ndarray:
    """One of ArviZ's statistics for each column of draws, and NaN for a column that is constant."""
    from arviz_stats.base import array_stats

    values, varies = np.full(draws.shape[2], np.nan), np.ptp(draws, axis=(0, 1)) > 0
    if varies.any():
        # Chains that are stuck at different points have no variance within them.
        with np.errstate(divide="ignore", invalid="ignore"):
            values[varies] = getattr(array_stats, statistic)(
                draws[..., varies], chain_axis=0, draw_axis=1, **options
            )
    return values
