"""Inverting many distribution functions at once, in few evaluations."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bpd_models.priors import Atoms

TOLERANCE = 1e-7
_MOST_STEPS = 200
_RESOLUTION = 1e-13


def invert(
    cdf: Callable[[np.ndarray], np.ndarray],
    levels: np.ndarray,
    moments: np.ndarray,
    tolerance: float = TOLERANCE,
    brackets: np.ndarray | None = None,
) -> np.ndarray:
    """Quantiles [levels, ...] of distributions with the given means and variances [2, ...].

    Secant steps run on the probit scale, where a near-normal cdf is nearly a straight line, until
    it is within `tolerance` of the level's. Each level starts from the line that the last one ended
    on. A step that leaves the bracket, or follows one that did not halve the gap, bisects instead.
    `brackets` [2, levels, ...] are limits that the quantiles are known to lie within.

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
        if brackets is not None:
            low, high = np.clip([low, high], *brackets[:, at])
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


def invert_with_atoms(
    cdf: Callable[[np.ndarray], np.ndarray],
    levels: np.ndarray,
    moments: np.ndarray,
    atoms: Atoms | None,
    tolerance: float = TOLERANCE,
) -> np.ndarray:
    """`invert` for scalar labels: the least label whose cdf reaches the level, atom or not."""
    if atoms is None:
        return invert(cdf, levels, moments, tolerance)
    shape = moments.shape[1:]
    if not atoms.rest:
        return np.stack([_search(cdf, q, atoms.points, shape) for q in levels])
    if atoms.lattice is not None:

        def joined(x: np.ndarray) -> np.ndarray:
            """The cdf at the lattice points, with straight lines in between."""
            index = atoms.index(x)
            top = np.ceil(index)
            return (top - index) * cdf(atoms.at(top - 1)) + (1 + index - top) * cdf(atoms.at(top))

        shifted = np.stack([moments[0] - atoms.spacing / 2, moments[1] + atoms.spacing**2 / 12])
        return atoms.at(np.ceil(atoms.index(invert(joined, levels, shifted, tolerance)) - 1e-7))
    # Between two atoms the cdf is continuous, and a level inside a jump has a bracket of no width.
    low, high = np.full((2, len(levels), *shape), np.inf)
    low, q = -low, levels.reshape(-1, *[1] * len(shape))
    for point in atoms.points:
        at = np.full(shape, point)
        low = np.where(cdf(atoms.just_below(at)) < q, point, low)
        high = np.where(cdf(at) >= q, np.minimum(high, point), high)
    return invert(cdf, levels, moments, tolerance, np.stack([np.minimum(low, high), high]))


def _search(
    cdf: Callable[[np.ndarray], np.ndarray], q: float, points: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Bisection for the first of the `points` at which the cdf reaches q."""
    low, high = np.zeros(shape, dtype=int), np.full(shape, len(points) - 1)
    while np.any(low < high):
        middle = (low + high) // 2
        reached = cdf(points[middle]) >= q
        low, high = (
            np.where(reached, low, np.minimum(middle + 1, high)),
            np.where(reached, middle, high),
        )
    return points[high]
