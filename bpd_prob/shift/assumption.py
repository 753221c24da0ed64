"""A test of label shift: does any reweighting of the training rows by label give the new inputs?

Under label shift the mean m of the new inputs' statistics is Mᵀq, up to sampling error, where M
holds their training means in cells of the label and q is the cells' new shares. So the distance

    Q = min over q ≥ 0, Σq = 1, of (m − Mᵀq)ᵀ Σ⁻¹ (m − Mᵀq)

is at most χ² with a degree of freedom for each statistic. That finds many small moves. One column's
move is found sooner by how far Q falls without that column, which also names it.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy import linalg, optimize, stats

from bpd_prob.data import listing, notify
from bpd_prob.data.repeats import effective_count, find_copies
from bpd_prob.estimators.input_profile import InputProfile
from bpd_prob.estimators.input_statistics import Inputs

Assumption = Literal["passed", "failed", "untested"]

# The share of true label shifts that may be rejected.
_LEVEL = 0.01
# Labels that move outward in an end cell take its mean where no mixture of cells reaches, by about
# this much of the step from the next cell.
_DRIFT = 0.6
_PASSES, _MOST_ROUNDS = 4, 6
# Columns whose removal lowers Q to within this of the best are equally to blame.
_TIE = 4.0


def check_assumption(profile: InputProfile | None, X: Inputs) -> tuple[Assumption, tuple[str, ...]]:
    """The outcome for new inputs, and the columns that do not fit. Only a pass gives no notice."""
    if profile is None:
        return _untested(
            "the model has no summary of its inputs by label. It was saved by an earlier version "
            "(fit it again), had too few training examples, or reads inputs without columns"
        )
    try:
        values = profile.statistics(X)[:, profile.kept]
    except (TypeError, ValueError, LookupError) as error:
        # The model has accepted these inputs, so this is a column that a user's learner ignores.
        return _untested(str(error))
    if not (found := misfits(profile, values)):
        return "passed", ()
    notify(
        f"No reweighting of the training examples by label gives these inputs: {listing(found)} "
        f"{'does' if len(found) == 1 else 'do'} not fit. So no shift is claimed, and the training "
        "prior is kept. Either a feature has moved (check how it was measured, or fit again "
        "without it), or the labels lie beyond those in training."
    )
    return "failed", found


def _untested(reason: str) -> tuple[Assumption, tuple[str, ...]]:
    notify(f"Label shift is assumed, and the assumption could not be tested: {reason}.")
    return "untested", ()


def misfits(profile: InputProfile, values: np.ndarray) -> tuple[str, ...]:
    """The columns that no reweighting by label explains, the worst first. Empty if all fit.

    `values` [n, d] are the new examples' statistics, with NaN where one is not known.
    """
    comparison, found = _Comparison.of(profile, values), []
    for _ in range(_MOST_ROUNDS):
        if not (worst := comparison.worst_columns()):
            break
        found += worst
        comparison = comparison.without(worst)
    return tuple(found)


@dataclass(frozen=True)
class _Comparison:
    """`gaps` [G, d] is M − m, and `names` [d] has each statistic's column.

    `spread` [d, d] is the statistics' covariance among the new examples, which are worth `count`
    independent ones, and `known` [d] is the share of those in which each is known. `variances`,
    `counts` and `varied` describe the training cells.
    """

    names: np.ndarray
    gaps: np.ndarray
    spread: np.ndarray
    count: float
    known: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    varied: np.ndarray

    @classmethod
    def of(cls, profile: InputProfile, values: np.ndarray) -> Self:
        copies = np.bincount(find_copies(pd.DataFrame(values)))
        used = ~np.isnan(values).all(axis=0)
        values = values[:, used].astype(float)
        mean, known = np.nanmean(values, axis=0), np.mean(~np.isnan(values), axis=0)
        offsets = np.nan_to_num(values - mean) / known
        return cls(
            names=np.array(profile.statistics.names)[profile.kept[used]],
            gaps=profile.means[:, used] - mean,
            spread=offsets.T @ offsets / max(len(values) - 1, 1),
            count=max(effective_count(copies) / profile.input_effect, 1.0),
            known=known,
            variances=profile.variances[:, used],
            counts=profile.counts / profile.input_effect,
            varied=profile.varied,
        )

    def without(self, columns: list[str]) -> Self:
        at = ~np.isin(self.names, columns)
        return replace(
            self,
            names=self.names[at],
            gaps=self.gaps[:, at],
            spread=self.spread[np.ix_(at, at)],
            known=self.known[at],
            variances=self.variances[:, at],
        )

    def covariance(self, shares: np.ndarray) -> np.ndarray:
        """Σ, the covariance of m − Mᵀq at q = `shares`."""
        training, d = shares**2 / self.counts, len(self.names)
        sampled = (1 / self.count + training.sum()) * self.spread
        # The variances that the training cells imply are a floor, and a ridge. At d / (n + d) of
        # them, the inverse of a covariance from n examples has the right trace.
        implied = (shares / self.count) @ self.variances / self.known + training @ self.variances
        diagonal = np.maximum(implied - np.diag(sampled), 0.0) + implied * d / (self.count + d)
        # Half an example is the continuity correction, for statistics that are rarely other than 0.
        diagonal += (0.5 / (self.count * self.known)) ** 2
        ends = [0, -1]
        steps = self.gaps[ends] - self.gaps[[1, -2]]
        drift = steps.T * _DRIFT * (shares * self.varied)[ends]
        return sampled + np.diag(diagonal) + drift @ drift.T

    def worst_columns(self) -> list[str]:
        """The column that fits worst, with any that tie with it, or none if the test passes."""
        if not len(self.names):
            return []
        shares = self.counts / self.counts.sum()
        for _ in range(_PASSES):
            lower = np.linalg.cholesky(self.covariance(shares))
            whitening = linalg.solve_triangular(lower, np.eye(len(lower)), lower=True)
            gaps = whitening @ self.gaps.T
            shares, distance = _nearest_mixture(gaps)
        columns, freedom = np.unique(self.names, return_counts=True)
        falls = np.empty(len(columns))
        for i, column in enumerate(columns):
            free = np.linalg.qr(whitening[:, self.names == column])[0]
            falls[i] = distance - _nearest_mixture(gaps - free @ (free.T @ gaps))[1]
        # Bonferroni's rule gives half of the level to Q, and half to the columns.
        excess = falls - stats.chi2.isf(_LEVEL / 2 / len(columns), freedom)
        if excess.max() < 0 and distance < stats.chi2.isf(_LEVEL / 2, len(self.names)):
            return []
        return [str(columns[i]) for i in np.argsort(-excess) if excess[i] > excess.max() - _TIE]


def _nearest_mixture(points: np.ndarray) -> tuple[np.ndarray, float]:
    """The shares [G] of the shortest mixture of `points` [d, G], and its squared length."""
    # A last equation asks that the shares sum to one. Missing it changes only their scale.
    system, wanted = np.vstack([points, np.ones(points.shape[1])]), np.r_[np.zeros(len(points)), 1]
    shares = optimize.nnls(system, wanted, maxiter=100 * points.shape[1])[0]
    shares /= shares.sum()
    return shares, float(np.sum((points @ shares) ** 2))
