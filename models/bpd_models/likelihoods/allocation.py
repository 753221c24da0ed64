"""Joint draws of the outcomes of the parts of each area, given the area's total or not.

The parts' rates have the means and covariance that the aggregate program gives them, and margins
that respect their range: normal, lognormal, or normal on the probit scale. A known total moves each
draw along the regression of the parts on that total until it is met, which for normal outcomes is
exact conditioning. Counts are then drawn around the rates, and brought to the total in turn.

Arrays are [draws, parts], with each area's parts side by side, or [draws, areas].
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import special

# Newton's steps end when all but this share of them are shorter than this much of their reach. What
# they leave is small, and `draw_outcomes` takes it up.
_NEWTON_STEPS, _UNSOLVED, _SOLVED = 12, 0.005, 0.05
_SINGLE_MOVES = 6
_TINY = 1e-300
# The grid on which the latent correlation of a probit-normal rate is tabulated.
_MOST_PROBIT, _PROBITS, _CORRELATIONS = 6.0, 61, 201


@dataclass(frozen=True, eq=False)
class Parts:
    """The parts of area i begin at `starts[i]`, and `shares` are their weights in its total.

    If outcomes are counted, `trials` holds each part's people, or its exposure.
    """

    starts: np.ndarray
    shares: np.ndarray
    trials: np.ndarray | None = None

    @cached_property
    def area(self) -> np.ndarray:
        sizes = np.diff(self.starts, append=self.shares.shape[-1])
        return np.repeat(np.arange(len(sizes)), sizes)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each area's weighted sum."""
        return np.add.reduceat(self.shares * values, self.starts, axis=1)

    def of(self, fraction: np.ndarray) -> "Parts":
        """Only the given fraction of each part's people."""
        trials = None if self.trials is None else np.rint(self.trials * fraction)
        return Parts(self.starts, self.shares * fraction, trials)


def draw_rates(
    link: str,
    parts: Parts,
    moments: tuple[np.ndarray, np.ndarray, np.ndarray],
    totals: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each part's underlying rate. `link` is "identity", "log" or "probit".

    `moments` are the rates' means, their loadings [draws, parts, Q] on the area's effects, and the
    variances of their independent noise.
    """
    mean, loadings, noise = moments
    shared = rng.standard_normal((len(mean), len(parts.starts), loadings.shape[-1]))
    variance = np.einsum("spq,spq->sp", loadings, loadings) + noise + _TINY
    latent = np.einsum("spq,spq->sp", loadings, shared[:, parts.area])
    latent = (latent + np.sqrt(noise) * rng.standard_normal(mean.shape)) / np.sqrt(variance)
    margin = _Margin.matching(link, mean, variance)
    if totals is None:
        return margin.rates(latent)[0]

    def regression(slopes: np.ndarray) -> np.ndarray:
        """The latent normals' covariance with the total, if the rates rise with such slopes."""
        weights = parts.shares * slopes / np.sqrt(variance)
        pull = np.add.reduceat(weights[..., None] * loadings, parts.starts, axis=1)
        covariance = np.einsum("spq,spq->sp", loadings, pull[:, parts.area]) + weights * noise
        covariance /= np.sqrt(variance)
        return covariance if link == "identity" else np.maximum(covariance, 1e-3 * weights * noise)

    counting = np.zeros((len(mean), len(parts.starts)))
    if parts.trials is not None:
        each = mean * (1 - mean) if link == "probit" else mean
        counting = parts.total(parts.shares * each / np.maximum(parts.trials, _TINY))
    direction = regression(np.sqrt(variance))
    if link != "identity":
        # The regression is taken again where the parts most probably lie, given their total.
        likely = _meet(margin, parts, np.zeros_like(latent), direction, counting, totals)
        direction = regression(margin.rates(likely)[1] + 1e-3 * np.sqrt(variance))
    goal = totals - np.sqrt(counting) * rng.standard_normal(counting.shape)
    return margin.rates(_meet(margin, parts, latent, direction, counting, goal))[0]


def draw_outcomes(
    parts: Parts,
    rates: np.ndarray,
    limits: tuple[float, float],
    totals: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each part's realised mean outcome within `limits`, and its expectation given the rates.

    Both add up to the `totals`. Counts are binomial below a finite limit, and Poisson without one.
    """
    rates = np.clip(rates, *limits)
    if totals is not None:
        rates = _match(parts, rates, rates, limits, totals)
    if parts.trials is None:
        return rates, rates
    bounded = np.isfinite(limits[1])
    trials = np.maximum(np.rint(parts.trials), 1) if bounded else parts.trials
    if bounded:
        counts = rng.binomial(trials.astype(np.int64), np.clip(rates, 0, 1))
    else:
        counts = rng.poisson(np.clip(trials * rates, 0, 1e18))
    if totals is None:
        return counts / trials, rates
    matched = _match(parts, counts / trials, rates, limits, totals)
    whole = np.clip(_round(parts, matched * trials, rng) / trials, *limits)
    # What remains comes from survey weights, or from a total that was published rounded. It goes to
    # one part at a time, so that nearly all the counts stay whole.
    for _ in range(_SINGLE_MOVES):
        if not (miss := _miss(parts, whole, totals)[:, parts.area]).any():
            return whole, rates
        room = np.where(miss > 0, _room(whole, limits[1]), _room(whole, limits[0])) * parts.shares
        claim = room * rng.random(room.shape)
        chosen = (claim == np.maximum.reduceat(claim, parts.starts, axis=1)[:, parts.area]) & (
            room > 0
        )
        whole = np.clip(whole + chosen * miss / np.maximum(parts.shares, 1e-150), *limits)
    return _match(parts, whole, rates, limits, totals), rates


@dataclass(frozen=True, eq=False)
class _Margin:
    """rate = link⁻¹(loc + scale · z) for a standard normal z."""

    link: str
    loc: np.ndarray
    scale: np.ndarray

    @classmethod
    def matching(cls, link: str, mean: np.ndarray, variance: np.ndarray) -> "_Margin":
        """With the mean and variance of the program's normal, gamma or beta rate."""
        if link == "identity":
            return cls(link, mean, np.sqrt(variance))
        if link == "log":
            square = np.log1p(variance / mean**2)
            return cls(link, np.log(mean) - square / 2, np.sqrt(square))
        probit, spread = special.ndtri(mean), mean * (1 - mean)
        position = [
            np.abs(probit) * (_PROBITS - 1) / _MOST_PROBIT,
            np.sqrt(variance / (variance + spread)) * (_CORRELATIONS - 1),
        ]
        from scipy import ndimage

        root = ndimage.map_coordinates(_latent_correlations(), position, order=1, mode="nearest")
        stretch = 1 / np.sqrt(1 - root**2)
        return cls(link, probit * stretch, root * stretch)

    def rates(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rates, and their derivatives in z."""
        score = self.loc + self.scale * latent
        if self.link == "identity":
            return score, self.scale
        if self.link == "log":
            rates = np.exp(np.minimum(score, 200.0))
            return rates, self.scale * rates
        return special.ndtr(score), self.scale * np.exp(-(score**2) / 2) / np.sqrt(2 * np.pi)


@cache
def _latent_correlations() -> np.ndarray:
    """√c by |h| and √ρ, where Φ((h + √c z) / √(1 − c)) has the variance ρ Φ(h) Φ(−h)."""
    roots, wanted = np.linspace(0, 0.9999, 1000), np.linspace(0, 1, _CORRELATIONS)
    h = np.linspace(0, _MOST_PROBIT, _PROBITS)[:, None]
    owen = special.owens_t(h, np.sqrt((1 - roots**2) / (1 + roots**2)))
    reached = np.sqrt(np.maximum(1 - owen / owen[:, :1], 0))
    return np.array([np.interp(wanted, row, roots) for row in reached])


def _meet(
    margin: _Margin,
    parts: Parts,
    latent: np.ndarray,
    direction: np.ndarray,
    counting: np.ndarray,
    goal: np.ndarray,
) -> np.ndarray:
    """latent + t · direction, where the rates' total and t times the `counting` variance meet."""
    t = np.zeros_like(counting)
    low, high = np.full_like(t, -np.inf), np.full_like(t, np.inf)
    # One step moves no latent normal by more than two, since the links are flat far out.
    reach = 2 / (np.maximum.reduceat(np.abs(direction), parts.starts, axis=1) + 1e-150)
    for _ in range(_NEWTON_STEPS):
        rates, slopes = margin.rates(latent + t[:, parts.area] * direction)
        miss = goal - parts.total(rates) - t * counting
        step = miss / (parts.total(slopes * direction) + counting + 1e-150)
        if margin.link == "identity":
            return latent + step[:, parts.area] * direction
        low, high = np.where(miss > 0, t, low), np.where(miss < 0, t, high)
        t = t + np.clip(step, -reach, reach)
        outside = (t < low) | (t > high)
        t[outside] = (low[outside] + high[outside]) / 2
        if np.mean(np.abs(step) > _SOLVED * reach) <= _UNSOLVED:
            break
    return latent + t[:, parts.area] * direction


def _match(
    parts: Parts,
    values: np.ndarray,
    rates: np.ndarray,
    limits: tuple[float, float],
    totals: np.ndarray,
) -> np.ndarray:
    """Move values within their limits until they add up to the totals.

    An excess is taken from the events that were least probable at `rates`, and a shortfall is given
    to the most probable ones. What that leaves is shared in proportion to each part's room.
    """
    low, high = limits
    for up, down in ((_room(rates, low), _room(rates, high)), (1.0, 1.0)):
        if not (miss := _miss(parts, values, totals)).any():
            break
        rising = miss[:, parts.area] > 0
        free = np.where(rising, _room(values, high) * up, _room(values, low) * down)
        step = miss / (parts.total(free) + 1e-150)
        values = np.clip(values + step[:, parts.area] * free, low, high)
    return values


def _miss(parts: Parts, values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    miss = totals - parts.total(values)
    return np.where(np.abs(miss) > 1e-13 * np.abs(totals), miss, 0.0)


def _room(values: np.ndarray, limit: float) -> np.ndarray | float:
    return np.abs(limit - values) if np.isfinite(limit) else 1.0


def _round(parts: Parts, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic rounding, which is unbiased and keeps each area's total if that is whole."""
    whole = np.floor(counts + 1e-9)
    fractions = np.maximum(counts - whole, 0.0)
    running = np.cumsum(fractions, axis=1)
    start = rng.uniform(1e-3, 1 - 1e-3, (len(counts), len(parts.starts)))
    running += (start - (running - fractions)[:, parts.starts])[:, parts.area]
    return whole + np.floor(running) - np.floor(running - fractions)
