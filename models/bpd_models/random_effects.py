"""Ridge regression on dense features, together with a random effect for each of many levels.

    y_i ~ Normal(b + x_i·w + Σ_c s_ic·u_c, σ²/p_i),    u_c ~ Normal(0, t_c σ²),

where s_ic holds row i's shares in the levels of category c. The shares are sparse, so conjugate
gradients find the posterior mean in a time that is linear in the rows and in the levels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bpd_models.ridge import Ridge

# A category's effects are tried at this share of the noise variance, and then at multiples of it.
_FIRST_SHARE, _GROWTH, _MOST_STEPS = 1 / 64, 4.0, 8
_TOLERANCE, _MOST_ITERATIONS = 1e-4, 200


class HeldOut(NamedTuple):
    """Each row's `estimates` [n] by a fit without its fold, and the `variances` [n] of the level
    effects in them, in units of σ²."""

    estimates: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """The posterior mean: `intercept`, `weights` [d], and `effects` [L] of all categories' levels.

    `variances` [L] are those of the effects given everything else, in units of `noise`², and
    `root` [d, d] is likewise a square root of the weights' covariance.
    """

    intercept: float
    weights: np.ndarray
    root: np.ndarray
    effects: np.ndarray
    variances: np.ndarray
    noise: float

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        shares: tuple[sparse.csr_array, ...],
        y: np.ndarray,
        precision: np.ndarray,
        fold: np.ndarray,
    ) -> tuple[Self, HeldOut] | None:
        """From features [n, d], each category's shares [n, L_c], and each row's fold number.

        Each prior variance in turn is raised for as long as that predicts the folds better.
        The result is None if no category helps.
        """
        ridge = Ridge.fit(features, y, precision)
        dense = np.column_stack([np.ones(len(y)), ridge.basis.rotate(features)])
        system = _Folds.of(dense, sparse.hstack(shares, format="csr"), y, precision, fold)
        widths = [1, features.shape[1], *(each.shape[1] for each in shares)]
        ratios = np.r_[np.inf, (ridge.weight_scale / ridge.noise) ** 2, np.zeros(len(shares))]
        firsts = [0.0, 0.0, *(_FIRST_SHARE / _total_variance(each) for each in shares)]
        best = system.solve(np.repeat(ratios, widths), np.zeros_like(system.information))
        # The features come last, since their variance was set against noise that held the effects.
        for block in (*range(2, len(widths)), 1):
            for _ in range(_MOST_STEPS if block > 1 or ratios[2:].any() else 0):
                raised = ratios.copy()
                raised[block] = _GROWTH * ratios[block] or firsts[block]
                trial = system.solve(np.repeat(raised, widths), best.coefficients)
                if trial.error >= best.error:
                    break
                ratios, best = raised, trial
        if not ratios[2:].any():
            return None

        (intercept,), rotated, effects = np.split(best.coefficients[:, -1], np.cumsum(widths[:2]))
        weights, variances = ridge.basis.vectors @ rotated, best.variances[dense.shape[1] :]
        own = (system.shares**2 @ variances)[np.arange(len(y)), system.fold]
        noise = np.sqrt(np.mean((y - best.estimates) ** 2 / (1 / precision + own)))
        root = noise * ridge.basis.vectors * np.sqrt(best.variances[1 : dense.shape[1], -1])
        intercept -= ridge.basis.centre @ weights
        found = cls(intercept, weights, root, effects.copy(), variances[:, -1].copy(), float(noise))
        return found, HeldOut(best.estimates, own)


class _Solution(NamedTuple):
    """`coefficients` and their conditional `variances`, and the held-out `estimates` [n]."""

    coefficients: np.ndarray
    variances: np.ndarray
    estimates: np.ndarray
    error: float


@dataclass(frozen=True, eq=False)
class _Folds:
    """The normal equations without each of K folds, and last with all rows, solved side by side.

    `seen` [n, K + 1] holds each row's precision in each. `moments` and `information` are the
    right-hand sides and the diagonals, for the `dense` columns and then the `shares`.
    """

    dense: np.ndarray
    shares: sparse.csr_array
    y: np.ndarray
    fold: np.ndarray
    seen: np.ndarray
    moments: np.ndarray
    information: np.ndarray

    @classmethod
    def of(
        cls,
        dense: np.ndarray,
        shares: sparse.csr_array,
        y: np.ndarray,
        precision: np.ndarray,
        fold: np.ndarray,
    ) -> Self:
        fold = np.unique(fold, return_inverse=True)[1]
        seen = precision[:, None] * (fold[:, None] != np.arange(fold.max() + 2))
        moments = _transposed(dense, shares, seen * y[:, None])
        return cls(dense, shares, y, fold, seen, moments, _transposed(dense**2, shares**2, seen))

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        weights, effects = np.split(coefficients, [self.dense.shape[1]])
        return self.dense @ weights + self.shares @ effects

    def solve(self, ratios: np.ndarray, start: np.ndarray) -> _Solution:
        """For each coefficient's prior variance in units of σ², which may be zero or infinite."""
        from scipy.sparse.linalg import LinearOperator, cg

        with np.errstate(divide="ignore"):
            variances = 1 / (self.information + 1 / ratios[:, None])
        # In these units the equations have ones on their diagonal, and this much is the prior's.
        unit, prior = np.sqrt(variances), 1 - self.information * variances

        def multiply(flat: np.ndarray) -> np.ndarray:
            z = flat.reshape(unit.shape)
            fitted = self.seen * self.predict(unit * z)
            return np.ravel(unit * _transposed(self.dense, self.shares, fitted) + prior * z)

        flat, _ = cg(
            LinearOperator((unit.size, unit.size), multiply, dtype=float),
            np.ravel(unit * self.moments),
            np.divide(start, unit, out=np.zeros_like(unit), where=unit > 0).ravel(),
            rtol=_TOLERANCE,
            maxiter=_MOST_ITERATIONS,
        )
        coefficients = unit * flat.reshape(unit.shape)
        estimates = self.predict(coefficients)[np.arange(len(self.y)), self.fold]
        error = self.seen[:, -1] @ (self.y - estimates) ** 2
        return _Solution(coefficients, variances, estimates, error)


def _transposed(dense: np.ndarray, shares: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    """[dense, shares]ᵀ rows."""
    return np.vstack([dense.T @ rows, shares.T @ rows])


def _total_variance(shares: sparse.csr_array) -> float:
    """The sum of the columns' variances."""
    return max((shares**2).sum() / shares.shape[0] - np.sum(shares.mean(axis=0) ** 2), 1e-12)
