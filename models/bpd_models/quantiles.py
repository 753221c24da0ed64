"""Inverting many distribution functions at once, in few evaluations."""

from collections.abc import Callable

import numpy as np
from scipy import special

TOLERANCE = 1e-7
_MOST_STEPS = 200
_RESOLUTION = 1e-13


def invert(
    cdf: Callable[[np.ndarray], np.ndarray],
    levels: np.ndarray,
    moments: np.ndarray,
    tolerance: float = TOLERANCE,
) -> np.ndarray:
    """Quantiles [levels, ...] of distributions with the given means and variances [2, ...].

    Secant steps run on the probit scale, where a near-normal cdf is nearly a straight line, until
    it is within `tolerance` of the level's. Each level starts from the line that the last one ended
    on. A step that leaves the bracket, or follows one that did not halve the gap, bisects instead.

    >>> invert(special.expit, np.array([0.75, 0.5]), np.array([[0.0], [3.3]])).round(4)
    array([[1.0986],
           [0.    ]])
    """
    mean, sd = moments[0], np.sqrt(moments[1])
    found = np.empty((len(levels), *mean.shape))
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
            going = (np.abs(probit - z) > tolerance) & (high - low > _RESOLUTION * (1 + np.abs(x)))
            if not going.any():
                break
        found[at] = np.clip(x + slope * (z - probit), low, high)
    return found
