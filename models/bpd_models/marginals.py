"""The distribution of one label in each of many rows, averaged over the posterior's draws.

All that a `Predictive` says of a single label comes from a `Marginal`. Evidence times a label prior
is the one in `likelihoods/cells.py`, and these are the others. All of this is NumPy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bpd_models.priors import Atoms

TOLERANCE = 1e-7
_MOST_STEPS = 200
# Labels this close differ only by rounding.
_SAME = 1e-12


class Marginal(ABC):
    """Labels and results are [n]."""

    @property
    def atoms(self) -> Atoms | None:
        """The labels that have a probability of their own, if they are the same in every row."""
        return None

    @abstractmethod
    def cdf(self, y: np.ndarray) -> np.ndarray:
        """P(label ≤ y)."""

    @abstractmethod
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance."""

    def mass(self, y: np.ndarray) -> np.ndarray:
        """P(label = y)."""
        if self.atoms is None:
            return np.zeros(y.shape)
        jump = self.cdf(y) - self.cdf(self.atoms.just_below(y))
        return np.maximum(jump, 0.0) * self.atoms.contains(y)

    def levels(self, y: np.ndarray) -> np.ndarray:
        """P(label < y) and P(label ≤ y), along a new first axis."""
        up_to = self.cdf(y)
        return np.array([up_to - self.mass(y), up_to])

    def quantiles(self, levels: np.ndarray, tolerance: float) -> np.ndarray:
        """[levels, n]. Without a closed form they are searched for, to within `tolerance`."""
        found = invert(self.cdf, levels, *self.moments(), tolerance)
        if (atoms := self.atoms) is None or atoms.lattice is not None:
            return found if atoms is None else atoms.rounded(found)
        # The search has closed in on a jump, unless it stopped where the cdf is flat.
        nearest = atoms.points[atoms.find(found)[0]]
        return np.where(np.isclose(found, nearest, 1e-9, 1e-9) | (not atoms.rest), nearest, found)


@dataclass(frozen=True, eq=False)
class NormalMixture(Marginal):
    """Components along the first axis of `loc` and `scale` [K, n], of equal or given `weights`."""

    loc: np.ndarray
    scale: np.ndarray
    weights: np.ndarray | None = None

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.average(special.ndtr((y - self.loc) / self.scale), 0, self.weights)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return mixed_moments(self.loc, self.scale**2, self.weights)


@dataclass(frozen=True, eq=False)
class Simulated(Marginal):
    """The distribution of simulated `values` [draws, n]."""

    values: np.ndarray

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.mean(self.values <= y + _SAME * (1 + np.abs(y)), axis=0)

    def mass(self, y: np.ndarray) -> np.ndarray:
        return np.isclose(self.values, y, _SAME, _SAME).mean(axis=0)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values.mean(axis=0), self.values.var(axis=0)

    def quantiles(self, levels: np.ndarray, tolerance: float) -> np.ndarray:
        return self._ordered[(levels * len(self.values)).astype(int)]

    @cached_property
    def _ordered(self) -> np.ndarray:
        return np.sort(self.values, axis=0)


@dataclass(frozen=True, eq=False)
class Average(Marginal):
    """An equal mixture of `parts` that have the same atoms."""

    parts: tuple[Marginal, ...]

    @property
    def atoms(self) -> Atoms | None:
        return self.parts[0].atoms

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.mean([part.cdf(y) for part in self.parts], axis=0)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return mixed_moments(*np.stack([part.moments() for part in self.parts], axis=1))


def mixed_moments(
    means: np.ndarray, variances: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The law of total variance, over the first axis."""
    mean = np.average(means, 0, weights)
    return mean, np.average(variances + (means - mean) ** 2, 0, weights)


def invert(
    cdf: Callable[[np.ndarray], np.ndarray],
    levels: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    tolerance: float = TOLERANCE,
    spacing: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Quantiles [levels, n] of distributions with the given moments [n], in few evaluations.

    Secant steps run on the probit scale, where a near-normal cdf is nearly a straight line, until
    it is within `tolerance` of the level's. Each level starts from the line that the last one ended
    on. A step that leaves the bracket, or follows one that did not halve the gap, bisects instead.
    Labels on a lattice are found to within half of its `spacing`.

    >>> invert(special.expit, np.array([0.75, 0.5]), np.zeros(1), np.array([3.3])).round(4)
    array([[1.0986],
           [0.    ]])
    """
    sd, found = np.sqrt(variance), np.empty((len(levels), *mean.shape))
    x, probit, slope, measured = mean, np.zeros_like(mean), sd, False
    reach = 1.01 * sd + 1e-12 * (1 + np.abs(mean))
    for at in np.argsort(levels):
        q, z = levels[at], special.ndtri(levels[at])
        # Cantelli's inequality brackets any distribution's quantile.
        low, high = mean - reach * np.sqrt((1 - q) / q), mean + reach * np.sqrt(q / (1 - q))
        going, trusted = np.ones((2, *mean.shape), dtype=bool)
        for step in range(_MOST_STEPS):
            guess = x + slope * (z - probit)
            guess = np.where(trusted & (low < guess) & (guess < high), guess, (low + high) / 2)
            guess = np.where(going, guess, x)
            reached = special.ndtri(np.clip(cdf(guess), 1e-300, 1 - 1e-16))
            rise, run = reached - probit, guess - x
            slope = np.divide(run, rise, out=slope.copy(), where=measured & (run * rise > 0))
            trusted = (np.abs(reached - z) <= np.abs(probit - z) / 2) | (step == 0) | ~trusted
            x, probit, measured = guess, reached, True
            low, high = np.where(probit <= z, x, low), np.where(probit >= z, x, high)
            least = spacing / 2 + _SAME * (1 + np.abs(x))
            going = (np.abs(probit - z) > tolerance) & (high - low > least)
            if not going.any():
                break
        found[at] = np.clip(x + slope * (z - probit), low, high)
    return found
